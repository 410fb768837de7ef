"""The benchmarks' verdicts. Nothing is timed here."""

import sys

import pytest

from benchmarks import __main__ as command
from benchmarks.results import Row, Score


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")
@pytest.mark.parametrize(
    ("unit", "ours", "keys", "fails"),
    [
        ("samples/s", 6, {"against": Score("theirs", 1)}, False),
        ("samples/s", 4, {"against": Score("theirs", 1)}, True),
        ("samples/s", 4, {"against": Score("theirs", 1), "floor": 3}, False),
        ("s", 1, {"against": Score("theirs", 4)}, True),
        ("s", 19, {}, False),
        ("s", 21, {}, True),
    ],
)
def test_a_run_fails_below_a_floor_but_not_at_a_missed_goal(monkeypatch, unit, ours, keys, fails):
    row = Row("Some work", unit, Score("ours", ours), goal=10, **keys)
    monkeypatch.setattr(command, "QUESTIONS", {"How fast?": {"rows": lambda *_: [row]}})
    monkeypatch.setattr(command.report, "machine", str)
    monkeypatch.setattr(sys, "argv", ["benchmarks"])
    monkeypatch.setitem(command.BENCHMARKS, "rows", None)
    try:
        command.main()
    except SystemExit as exit:
        assert fails and "Some work" in str(exit)
    else:
        assert not fails and row.met is False
