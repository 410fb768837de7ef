"""Libraries are imported once, in a fork server that stays fit to be forked."""

import json
import sys
from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs the fork server")


def test_each_library_is_imported_once_unless_it_leaves_a_thread_or_a_file(project):
    project.add("uses_libraries.py")
    (installed := project.folder / "site-packages").mkdir()
    for kind in ("plain", "thread", "file"):
        project.add("library.py").rename(installed / f"{kind}_library.py")
    for name in ("named", "broken"):
        project.add("library.py").rename(project.folder / f"{name}.py")
    log = project.folder / "imports.txt"
    env = {"IMPORT_LOG": str(log), "TANGO_SAFELOADER_PRELOAD": "named, broken"}
    output = project.script("preloading.py", env=env)
    parent, server, threads, files = json.loads(output.splitlines()[-1])

    def importers(name):
        lines = map(str.split, log.read_text().splitlines())
        return {int(pid) for module, pid in lines if module == name}

    assert (threads, files) == (1, [])
    assert importers("plain_library") == {parent, server}
    assert importers("named") == {server}
    for name in ("thread_library", "file_library"):
        assert len(importers(name) - {parent, server}) == 4
    assert output.count("cannot import broken: RuntimeError('no licence')") == 1


def test_libraries_with_threads_do_not_hang(project):
    for name in ("fsspec", "pandas", "polars", "tensorstore"):
        if not find_spec(name):
            pytest.skip(f"needs {name}")
    assert "threads 1 True False" in project.script("threaded_libraries.py")
