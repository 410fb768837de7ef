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
        stock=step("stock", "rows", {"num_workers": 1}),
        stock_good=step("stock", "plain", {"num_workers": 1}),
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
          model: {type: "tango_safeloader.demo.Classifier", classes: 2}, training_engine: {},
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


def test_profile_a_config_and_a_file(project, rows_file):
    config = project.write("config.jsonnet", CONFIG)
    quick = ("--workers", "0,1", "--seconds", "0.1")
    report = json.loads(
        command(project, "profile", config, "-Dpath=rows.h5", "--json", *quick, stderr=None)
    )
    assert [result["num_workers"] for result in report["results"]] == [0, 1]
    assert all(result["samples_per_second"] > 0 for result in report["results"])
    assert report["recommended"] in (0, 1)
    table = command(project, "profile", rows_file, *quick)
    assert all(part in table for part in ("samples/s", "first batch", "memory", "█", "Recommended"))
    assert "There is no file" in command(project, "profile", "missing.h5", fails=True)
