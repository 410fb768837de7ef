import os

import datasets
import h5py
import torch
import transformers
from probes import Rows, json_step, summary

from tango_safeloader import SafeDataLoader


@json_step
def arrow_table(path: str):
    """A table on disk, whose transform is a lambda that reads from an open HDF5 file."""
    x = h5py.File(path)["x"]
    datasets.Dataset.from_dict({"index": range(len(x))}).save_to_disk("saved")
    table = datasets.load_from_disk("saved").map(lambda r: {"twice": 2 * r["index"]}, num_proc=2)
    table = table.with_transform(
        lambda rows: {
            **rows,
            "x": [x[i] for i in rows["index"]],
            "pid": [os.getpid()] * len(rows["index"]),
        }
    )
    return summary(SafeDataLoader(table, 4, shuffle=True))


@json_step
def stream(path: str):
    x = h5py.File(path)["x"]
    rows = datasets.Dataset.from_dict({"index": range(len(x))}).to_iterable_dataset(num_shards=32)
    rows = rows.map(lambda row: {"x": x[row["index"]], "pid": os.getpid()})
    loader = SafeDataLoader(rows.shuffle(seed=0, buffer_size=8), 4, num_workers=2)
    first = summary(loader)
    loader.set_epoch(1)
    return [first, summary(loader)]


class Line(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 1)
        self.batches = []

    def forward(self, x, index, pid):
        self.batches.append({"x": x, "index": index, "pid": pid})
        return {"loss": super().forward(x).square().mean()}


@json_step
def train(path: str, workers: int):
    torch.manual_seed(0)
    model = Line()
    before = model.weight.tolist()
    arguments = transformers.TrainingArguments(
        output_dir=f"trainer-{workers}",
        per_device_train_batch_size=4,
        num_train_epochs=1,
        dataloader_num_workers=workers,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    transformers.Trainer(
        model,
        arguments,
        train_dataset=Rows(path),
        data_collator=lambda items: torch.utils.data.default_collate(items),
    ).train()
    return {**summary(model.batches), "before": before, "after": model.weight.tolist()}
