"""The tests that are installed with h5py pass with its classes patched, as they do without."""

import re
import sys

import pytest

FLAGS = ("-m", "pytest", "--pyargs", "h5py", "-q", "-rfE", "--tb=no", "-p", "no:cacheprovider")


@pytest.mark.slow
def test_the_patch_fails_none_of_them(project):
    def failures(*more):
        process = project.start(sys.executable, *FLAGS, *more)
        output = process.communicate(timeout=500)[0]
        assert "-k" in more or int(re.search(r"(\d+) passed", output)[1]) > 500, output
        return set(re.findall(r"^(?:FAILED|ERROR) (\S+)", output, re.M))

    # The package is imported in both runs, since h5py tests that a file cannot be pickled.
    project.add("patched_h5py.py")
    if failed := failures("-p", "patched_h5py"):
        names = " or ".join(name.split("::")[-1].partition("[")[0] for name in failed)
        assert failed <= failures("-p", "tango_safeloader", "-k", names)
    assert int((project.folder / "openings.txt").read_text()) > 20
