"""Runs the examples in the docstrings of the public names, and prints how many fail of how many."""

import doctest

import h5py

import tango_safeloader

runner, names = doctest.DocTestRunner(), {**vars(tango_safeloader), "h5py": h5py}
for name in tango_safeloader.__all__:
    text = getattr(tango_safeloader, name).__doc__
    runner.run(
        doctest.DocTestParser().get_doctest(text, {**names, "__name__": "__main__"}, name, "", 0)
    )
print(runner.failures, runner.tries)
