"""The scorecard: every result, beside its goal."""

import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import h5py
import psutil

from benchmarks import headlines
from benchmarks.results import Row, Score
from tango_safeloader._util.machine import usable_cpus

SCORECARD = Path(__file__).with_name("SCORECARD.md")
_PACKAGES = ("ai2-tango", "torch", "numpy", "h5py", "deflate")
_PACKAGES += ("h5pickle", "torchdata", "spdl", "kerchunk", "zarr")


def answer(question: str, rows: Sequence[Row], in_manual: Sequence[Row] = ()) -> str:
    """A heading, and the tables of the rows that answer it."""
    ratios = [
        (
            row.work,
            _score(row.ours, row),
            _score(row.against, row),
            "[In the manual](../docs/performance.md)" if row in in_manual else _ratio(row),
            _goal(row),
        )
        for row in rows
        if row.against
    ]
    amounts = [(row.work, _score(row.ours, row), _goal(row)) for row in rows if not row.against]
    tables = (
        _table(("Work", "Ours", "Against", "Ratio", "Goal"), ratios),
        _table(("Work", "Ours", "Goal"), amounts),
    )
    return "\n\n".join([f"## {question}", *filter(None, tables)])


def comparisons(rows: Sequence[Row]) -> list[str]:
    """Ours beside the best other loader, and beside what no loader can beat."""
    peers = [(row, row.best(row.peers)) for row in rows if row.peers]
    limits = [(row, row.limit) for row in rows if row.limit]
    tables = {
        "How does it compare with the best other loader?": _table(
            ("Work", "Best other", "Ratio to it"),
            [(row.work, _score(peer, row), _ratio(row, peer)) for row, peer in peers],
        ),
        "How near is it to the limit?": _table(
            ("Work", "Limit", "Ratio to it"),
            [(row.work, _score(limit, row), _ratio(row, limit)) for row, limit in limits],
        ),
    }
    return [f"## {question}\n\n{table}" for question, table in tables.items() if table]


def summary(rows: Sequence[Row]) -> str:
    goals = [row.met for row in rows if row.met is not None]
    return f"{sum(goals)} of {len(goals)} goals are met."


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = ", ".join(f"{name} {version(name)}" for name in _PACKAGES)
    return (
        f"{usable_cpus()} CPUs of {model[1] if model else platform.machine()}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB of memory, {platform.system()}. "
        f"Python {platform.python_version()}, HDF5 {h5py.version.hdf5_version}, {versions}."
    )


def write_docs(answers: Mapping[str, Sequence[Row]], command: str) -> None:
    rows, source = (
        [row for rows in answers.values() for row in rows],
        f"From `{command}` on {machine()}",
    )
    headlines.write(rows, source)
    in_manual = list(headlines.chosen(rows).values())
    parts = (
        "# Scorecard",
        source,
        f"{summary(rows)} [The method](README.md) says what is timed, and why goals are missed.",
        *(answer(question, rows, in_manual) for question, rows in answers.items()),
        *comparisons(rows),
    )
    SCORECARD.write_text("\n\n".join(parts) + "\n", "utf-8")


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = (f"| {' | '.join(cells)} |" for cells in (columns, ["---"] * len(columns), *rows))
    return "\n".join(lines) if rows else ""


def _score(score: Score, row: Row) -> str:
    name = "" if score is row.ours else score.name
    label = ", ".join(filter(None, (name, score.setting)))
    return f"{_number(score.value)} {row.unit}" + (f" ({label})" if label else "")


def _ratio(row: Row, other: Score | None = None) -> str:
    """How many times better ours is than ``other``, or than the row's baseline."""
    return _times(_number(replace(row, against=other or row.against).ratio(row.ours) or 1))


def _goal(row: Row) -> str:
    if row.goal is None:
        return ""
    wanted = _times(f"{row.goal:,.3g}" if row.goal < 100 else f"{row.goal:,g}")
    wanted = wanted if row.against else f"at most {row.goal:,g}"
    verdict = "below its floor" if row.is_below_floor else "missed"
    return wanted if row.met else f"**{wanted}, {verdict}**"


def _number(value: float) -> str:
    """Three digits: no more are steady from one run to the next."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{rounded:g}"


def _times(number: str) -> str:
    return f"{number}\N{MULTIPLICATION SIGN}"
