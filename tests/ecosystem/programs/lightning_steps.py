import json
from pathlib import Path

import lightning
import torch
from probes import Rows, json_step, summary

from tango_safeloader import BlockShuffleSampler, SafeDataLoader, portable


class Recorder(lightning.LightningModule):
    """Trains a line, and writes down each epoch's batches for each rank."""

    def __init__(self, folder, loader_options=None):
        super().__init__()
        self.line = torch.nn.Linear(2, 1)
        self.folder, self.loader_options, self.epochs = folder, loader_options, {}

    def train_dataloader(self):
        return SafeDataLoader(**self.loader_options)

    def training_step(self, batch, _):
        self.epochs.setdefault(self.current_epoch, []).append(batch)
        return self.line(batch["x"]).square().mean()

    def predict_step(self, batch, _):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)

    def on_train_end(self):
        epochs = [summary(batches) for batches in self.epochs.values()]
        Path(self.folder, f"{self.global_rank}.json").write_text(json.dumps(epochs))


def trainer(**options):
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    return lightning.Trainer(accelerator="cpu", max_epochs=2, **quiet, **options)


def by_rank(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("?.json"))]


def folder_for(name):
    Path(name).mkdir()
    return Path(name).absolute()


@json_step
def fit(path: str, name: str, workers: int, plain: bool = False):
    cls = torch.utils.data.DataLoader if plain else SafeDataLoader
    folder = folder_for(name)
    trainer().fit(Recorder(folder), cls(Rows(path), 4, shuffle=True, num_workers=workers))
    return by_rank(folder)[0]


@json_step
def predict(path: str):
    loader = SafeDataLoader(Rows(path), 4, num_workers=2, seed=1)
    rebuilt = trainer().predict(Recorder(None), loader)
    return {"rebuilt": summary(rebuilt), "direct": summary(loader)}


@json_step
def fit_on_two_ranks(path: str, name: str, built_in_rank: bool, blocks: bool = False):
    # Lightning sends the model and the loader to its ranks with plain pickle.
    options = {"dataset": portable(Rows(path)), "batch_size": 4, "shuffle": True, "num_workers": 2}
    if blocks:
        options.update(shuffle=False, sampler=BlockShuffleSampler(options["dataset"], block_size=4))
    if built_in_rank:  # There, no step lends it a seed, and Lightning gives all ranks one stream.
        options["seed"] = 1
    folder = folder_for(name)
    loader = None if built_in_rank else SafeDataLoader(**options)
    trainer(devices=2, strategy="ddp_spawn").fit(Recorder(folder, options), loader)
    return by_rank(folder)


@json_step
def fit_from_checkpoints(path: str):
    """The batches of an unbroken run, and of runs resumed within an epoch and after one."""

    def fit(name, resume_from=None, callbacks=()):
        folder, loader = folder_for(name), SafeDataLoader(Rows(path), 4, shuffle=True, seed=1)
        run = trainer()
        run.callbacks += callbacks
        run.fit(Recorder(folder), loader, ckpt_path=resume_from)
        return [index for epoch in by_rank(folder)[0] for index in epoch["index"]]

    save = lightning.pytorch.callbacks.ModelCheckpoint
    callbacks = [
        save("saved", "{step}", save_top_k=-1, every_n_train_steps=1),
        save("saved", "{epoch}", save_top_k=-1, save_on_train_epoch_end=True),
    ]
    runs = {"unbroken": fit("unbroken", callbacks=callbacks)}
    for name in ("step=3", "step=8", "step=11", "epoch=0"):
        runs[name] = fit(name, f"saved/{name}.ckpt")
    return runs
