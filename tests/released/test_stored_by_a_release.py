"""What each released commit stores, today's code opens whole, with equal ids and streams.

Recipes hold absolute paths and file stamps, so the fixture cannot be a committed file. The released
commit is taken from git history, and writes it afresh.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import ROOT, SUPPORT, Project

RELEASES = {
    1: "8174e10df842b2dd12f5c97ae9f64a082ec03ec5",
    2: "2fb6729d12594081f355ec730b6790fe42caa830",
}
"""By the newest format that each stores."""
PROGRAM = Path(__file__).parent / "programs" / "pinned.py"
# Format 1's safeloader::eval averaged its batches' means, so it and later steps have new ids.
CORRECTED_IDS = {
    f"{config}/{step}" for config in ("quickstart", "own_file") for step in ("evaluate", "report")
}

pytestmark = [pytest.mark.slow]


@pytest.fixture(scope="module", params=RELEASES)
def seen(request, tmp_path_factory):
    release = tmp_path_factory.mktemp("release")
    command = ["git", "archive", RELEASES[request.param], "tango_safeloader", "configs"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    assert not archive.returncode, f"This test needs the whole git history: {archive.stderr}"
    subprocess.run(["tar", "-x"], cwd=release, input=archive.stdout, check=True)
    project, found = Project(tmp_path_factory.mktemp("project")), {}
    for action, package in (("store", release), ("load", ROOT)):
        env = {
            "PYTHONPATH": os.pathsep.join(map(str, (package, SUPPORT))),
            "XDG_CACHE_HOME": str(project.folder / "cache"),
        }
        arguments = action, release / "configs", str(request.param)
        project.run(sys.executable, PROGRAM, *arguments, env=env)
        found[action] = json.loads((project.folder / f"{action}.json").read_text())
    project.assert_nothing_left()
    assert found["store"]["package"].startswith(str(release))
    assert found["load"]["package"].startswith(str(ROOT))
    return SimpleNamespace(then=found["store"], now=found["load"], format=request.param)


def test_results_ids_and_streams_are_as_released(seen):
    assert [name for name, right in seen.now["results"]["handles"].items() if not right] == []
    assert seen.now["results"] == seen.then["results"]
    changed = {name for name, id in seen.then["ids"].items() if seen.now["ids"][name] != id}
    assert changed == (CORRECTED_IDS if seen.format == 1 else set())
    assert seen.now["streams"] == seen.then["streams"]
