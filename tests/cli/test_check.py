import json

from harness import ref


def step(type, kind, loader=(), **keys):
    dataset = {"kind": kind} if isinstance(kind, str) else kind
    return {"type": type, "dataset": dataset, "loader": dict(loader), **keys}


def command(project, *arguments, **options):
    return project.run("tango-safeloader", *arguments, **options)


def test_check_reports_every_step_and_exits_with_1(project, rows_file):
    project.add("steps.py")
    config = project.config(
        good=step("safe", "rows", num_workers=2),
        bad=step("safe", "bad", {"num_workers": 3}),
        typo=step("safe", "rows", {"shufle": True}),
        stock=step("stock", "rows", {"num_workers": 1, "multiprocessing_context": "spawn"}),
        stock_good=step("stock", "rows", {"num_workers": 1}),
        unknown=step("safe", "rows", num_worker=1),
        lost=step("safe", "lost"),
        later=step("safe", ref("unknown")),
        differs=step("safe", "pid", num_workers=1),
    )
    environment = {"TANGO_SAFELOADER_NUM_WORKERS": "5"}
    arguments = ("check", config, "-i", "steps")
    output = command(
        project, *arguments, "--json", "--workers", fails=True, env=environment, stderr=None
    )
    steps = {found["name"]: found for found in json.loads(output)["steps"]}
    assert {name for name, found in steps.items() if found["ok"]} == {"good", "stock_good", "later"}
    counts = [steps[name]["loaders"][0] for name in ("good", "bad", "later")]
    assert [(loader["num_workers"], loader["source"]) for loader in counts] == [
        (2, "the step"),
        (3, "the loader"),
        (5, "TANGO_SAFELOADER_NUM_WORKERS"),
    ]
    assert "equals" in steps["good"]["workers"]["dataset"]
    assert "differs" in steps["differs"]["workers"]["dataset"]
    assert "Did you mean 'shuffle'" in steps["typo"]["errors"][0]
    assert [problem["path"] for problem in steps["stock"]["problems"]] == ["dataset.function"]
    assert steps["later"]["run_time"] == ["dataset"]

    text = command(project, *arguments, fails=True)
    assert "dataset.parts['[red]key[/]']    h5py.Dataset" in text
    assert "dataset.parts['[/]']    generator" in text
    assert "KeyError: 'lost'" in text
    assert text.splitlines()[-2:] == [
        "Only a run can finish checking: later",
        "Problems in: bad, lost, stock, typo, unknown",
    ]


CONFIG = """{steps: {
  data: {type: "safeloader::hdf5", path: std.extVar("path"), fields: ["x", "y"]},
  train: {type: "safeloader::train", dataset_dict: {type: "ref", ref: "data"}, train_steps: 1,
          model: {type: "tango_safeloader.demo.Classifier", classes: 2},
          training_engine: {optimizer: {type: "torch::SGD"}},
          train_dataloader: {batch_size: 8}},
}}"""


def test_check_takes_variables_and_overrides(project, rows_file):
    config = project.write("config.jsonnet", CONFIG)
    output = command(
        project,
        "check",
        config,
        "-Dpath=rows.h5",
        "-o",
        '{"steps.train.train_dataloader": {"num_workers": 2}}',
    )
    assert "num_workers 2 (from the loader)" in output
    assert str(rows_file) in output
    config = project.write(
        "typo.jsonnet", CONFIG.replace("train_steps", 'train_split: "trian", train_steps')
    )
    output = command(project, "check", config, "-Dpath=rows.h5", "--workers", fails=True)
    assert "Did you mean 'train'" in output
    assert "No worker was started" in output
    output = command(project, "check", config, fails=True)
    assert "Cannot read" in output
    assert "Traceback" not in output


def train(data="data", loader=(), **keys):
    return {
        "type": "safeloader::train",
        "dataset_dict": ref(data) if isinstance(data, str) else data,
        "train_dataloader": {"batch_size": 4, **dict(loader)},
        "model": {"type": "net"},
        "training_engine": {"optimizer": {"type": "torch::SGD"}},
        "train_steps": 1,
        **keys,
    }


def predict(**keys):
    step = {"type": "safeloader::predict", "model": ref("plain"), "dataset_dict": ref("data")}
    return {**step, "split": "train", "dataloader": {}, **keys}


def optimizer(**keys):
    return train(training_engine={"optimizer": {"type": "torch::SGD", **keys}})


ROWS = {"type": "safeloader::hdf5", "path": "rows.h5"}
INLINE = {"type": "tango_safeloader.HDF5Dataset", "paths": "rows.h5", "fields": ["x", "y"]}
SOUND = {
    "data": {**ROWS, "fields": ["x", "y"]},
    "misnamed": {**ROWS, "fields": {"image": "x", "y": "y"}},
    "plain": train(),
    "stock": train(type="torch::train", loader={"type": "safeloader"}),
    "inline": train({"splits": {"train": INLINE}}),
    "by_key": train({"splits": {"train": {**ref("data"), "key": "train"}}}),
    "balanced": train(loader={"sampler": {"type": "safeloader::balanced", "field": "y"}}),
    "renamed": train("misnamed", callbacks=[{"type": "rename", "old": "image"}]),
    "needs_worker": train(
        {"splits": {"train": {"type": "parts.in_worker_only"}}},
        {"worker_init_fn": "toy.mark_worker"},
        num_workers=1,
    ),
    "predict": predict(keep=["y"]),
}
SCHEDULED = {"optimizer": {"type": "torch::SGD"}, "lr_scheduler": {"type": "torch::StepLR"}}
MISTAKES = {
    "nett": train(model={"type": "nett"}),
    "Did you mean 'width'": train(model={"type": "net", "widht": 3}),
    "model: ValueError: a negative width": train(model={"type": "net", "width": -1}),
    'Missing key "optimizer"': train(training_engine={}),
    "Invalid learning rate": optimizer(lr=-1),
    "momentun": optimizer(momentun=0.9),
    "step_size": train(training_engine=SCHEDULED),
    "patiance": train(callbacks=[{"type": "torch::stop_early", "patiance": 1}]),
    "either train_steps or train_epochs": train(train_epochs=1),
    "needs a validation_split": train(validate_every=1),
    "grad_accum must be": train(grad_accum=0),
    "train_epochs must be": train(train_steps=None, train_epochs=-1),
    "seed must be less": train(seed=2**32),
    "log_every must be": {
        **{key: predict()[key] for key in ("model", "dataset_dict", "dataloader")},
        "type": "safeloader::eval",
        "test_split": "train",
        "log_every": 0,
    },
    "gives no batch": train(loader={"batch_size": 41, "drop_last": True}),
    "keys ['image', 'y'], but Net.forward() takes ['x', 'y']": train("misnamed"),
    "'label'": train(loader={"sampler": {"type": "safeloader::balanced", "field": "label"}}),
    "'tokens'": train(loader={"collate_fn": {"type": "safeloader::pad", "fields": ["tokens"]}}),
    "'words'": train(
        train_dataloader={
            "batch_sampler": {"type": "safeloader::bucket", "field": "words", "batch_size": 2}
        }
    ),
    "will not be a dataset": train({"splits": {"train": INLINE}}, type="torch::train"),
    "Did you mean 'train'": train({"splits": {"train": {**ref("data"), "key": "trian"}}}),
    "unknown split 'test'": predict(split="test"),
    "keep: unknown key 'id'": predict(keep=["id"]),
    "missing a required argument: 'x'": predict(dataset_dict=ref("misnamed")),
}


def test_check_passes_what_runs_and_finds_what_a_run_would(project, rows_file):
    flags = ("-i", "tango_safeloader", "-i", project.add("parts.py").name)
    wrong = {f"wrong{number}": step for number, step in enumerate(MISTAKES.values())}
    config = project.config(**SOUND, **wrong)
    output = command(project, "check", config, *flags, "--json", fails=True, stderr=None)
    errors = {step["name"]: "".join(step["errors"]) for step in json.loads(output)["steps"]}
    assert {name: errors[name] for name in SOUND} == dict.fromkeys(SOUND, "")
    missed = {
        text: errors[name]
        for text, name in zip(MISTAKES, wrong, strict=True)
        if text not in errors[name]
    }
    assert not missed
    project.run("tango", "run", project.config(**SOUND), *flags)


def test_an_item_that_no_seed_fixes_is_not_a_problem(project):
    config = project.config(train=train({"splits": {"train": {"type": "parts.noisy"}}}))
    output = command(project, "check", config, "-i", project.add("parts.py").name, "--workers")
    assert "but for random parts" in output


def test_check_follows_tangos_settings_and_escapes_what_it_prints(project, rows_file):
    project.add("parts.py")
    environment = {"SCANS": "rows.h5", "TANGO_SAFELOADER_NUM_WORKERS": "3"}
    project.write(
        "tango.yml", json.dumps({"environment": environment, "include_package": ["parts"]})
    )
    title = "\x1b]0;title\x07"
    steps = {"data": {**SOUND["data"], "path": "PATH"}, title: train(), "bad": {"type": title}}
    text = json.dumps({"steps": steps}).replace('"PATH"', "std.extVar('SCANS')")
    config = project.write("config.jsonnet", text)
    output = command(project, "check", config, fails=True)
    assert "num_workers 3 (from TANGO_SAFELOADER_NUM_WORKERS)" in output
    assert output.splitlines()[-1] == "Problems in: bad"
    assert "\x1b" not in output
    assert "Hashing" not in output
    settings = project.write("other.yml", "workspace: {type: locl}")
    output = command(project, "check", project.config(), "--settings", settings, fails=True)
    assert "Did you mean 'local'" in output
