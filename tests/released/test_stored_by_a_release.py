"""What each released commit stores, today's code opens whole, with equal ids and streams.

Recipes hold absolute paths and file stamps, so the fixture cannot be a committed file. The released
commit is taken from git history, and writes it afresh.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT, SUPPORT

from tango_safeloader._stored_names import STORED_NAMES

RELEASES = {
    1: "8174e10df842b2dd12f5c97ae9f64a082ec03ec5",
    2: "d511114b9cec3b0b8ff167fb59cf681af10afed7",
}
"""By the newest format that each stores."""
PROGRAMS = Path(__file__).parent / "programs"
# Format 1's safeloader::eval averaged its batches' means, so it and later steps have new ids.
CORRECTED_IDS = {
    f"{config}/{step}" for config in ("quickstart", "own_file") for step in ("evaluate", "report")
}

NEW_NAMES = (
    "transforms:InTurn",
    "steps.map:MappedFormat",
    "steps.map:MapStep",
    "mapped:MappedDataset",
)

pytestmark = [pytest.mark.slow]


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    """The folder of each release, by its format."""
    folders = {number: tmp_path_factory.mktemp("release") for number in RELEASES}
    for number, folder in folders.items():
        command = ["git", "archive", RELEASES[number], "tango_safeloader", "configs"]
        archive = subprocess.run(command, cwd=ROOT, capture_output=True)
        assert not archive.returncode, f"This test needs the whole git history: {archive.stderr}"
        subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return folders


def run(project, package, program, *arguments, env=(), **options):
    env = {
        **dict(env),
        "PYTHONPATH": os.pathsep.join(map(str, (package, SUPPORT))),
        "XDG_CACHE_HOME": str(project.folder / "cache"),
    }
    return project.run(sys.executable, PROGRAMS / program, *arguments, env=env, **options)


def then_and_now(project, release, program, *arguments):
    for action, package in (("store", release), ("load", ROOT)):
        run(project, package, program, action, *arguments)
        yield json.loads((project.folder / f"{action}.json").read_text())


@pytest.mark.parametrize("format", RELEASES)
def test_results_ids_and_streams_are_as_released(project, releases, format):
    release = releases[format]
    then, now = then_and_now(project, release, "pinned.py", release / "configs", format)
    assert then["package"].startswith(str(release))
    assert now["package"].startswith(str(ROOT))
    assert [name for name, right in now["results"]["handles"].items() if not right] == []
    assert now["results"] == then["results"]
    changed = {name for name, id in then["ids"].items() if now["ids"][name] != id}
    # An id now follows the code of a transform, and training that validates has a new one.
    validated = {f"ragged/{step}" for step in ("train", "evaluate", "report")}
    assert changed == (CORRECTED_IDS if format == 1 else validated) | {"data/transform"}
    assert now["streams"] == then["streams"]


def test_every_stored_name_leads_to_what_it_did(project, releases):
    then, now = then_and_now(project, releases[2], "every_name.py")
    assert now == then
    assert {*now["names"], *(f"tango_safeloader.{name}" for name in NEW_NAMES)} == {
        f"tango_safeloader.{module}".rstrip(".") + f":{name}"
        for module, (_, names) in STORED_NAMES.items()
        for name in names.split()
    }
    assert now["objects"]["public"] and now["objects"]["errors"]
    assert now["objects"]["views"] == [[2, 3, 4, -1, 6, 7], [4, -1, 6, 7]]


@pytest.mark.parametrize("format", RELEASES)
def test_a_killed_run_goes_on_from_its_checkpoint(project, releases, format):
    def steps_and_weights(output):
        return re.findall(r"^step (\d+)", output, re.M), re.findall(r"^weights .*", output, re.M)

    quiet = {"stderr": subprocess.DEVNULL}
    unbroken = run(project, releases[format], "killed_run.py", "unbroken", **quiet)
    run(project, releases[format], "killed_run.py", "killed", 7, fails=True)
    resumed = run(project, ROOT, "killed_run.py", "killed", **quiet)
    steps, (weights,) = steps_and_weights(unbroken)
    assert steps_and_weights(resumed) == (steps[7:], [weights])


@pytest.mark.parametrize(
    "keys",
    [
        {"train_steps": None, "train_epochs": 3},
        {"grad_accum": 2, "validation_split": "validation"},
    ],
    ids=str,
)
def test_where_nothing_was_wrong_the_weights_are_as_released(project, releases, keys):
    options = {"env": {"KEYS": json.dumps(keys)}, "stderr": subprocess.DEVNULL}
    then = run(project, releases[2], "killed_run.py", "then", **options)
    now = run(project, ROOT, "killed_run.py", "now", **options)
    assert re.findall(r"^weights .*", now, re.M) == [re.search(r"^weights .*", then, re.M)[0]]
    ids = [[path.name for path in project.folder.glob(f"{w}/cache/Safe*")] for w in ("then", "now")]
    assert (ids[0] == ids[1]) == ("grad_accum" not in keys)
