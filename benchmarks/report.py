"""The table, the chart, and the part of the docs that holds them."""

import platform
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import h5py
import psutil

from benchmarks.results import Row, Score
from tango_safeloader._util.machine import usable_cpus

DOCS = Path(__file__).parents[1] / "docs" / "performance.md"
_START, _END = "<!-- results: start -->", "<!-- results: end -->"
_PACKAGES = ("ai2-tango", "torch", "numpy", "h5py", "deflate", "h5pickle", "torchdata", "spdl")


def answer(question: str, rows: Sequence[Row]) -> str:
    """A heading, and the tables of the rows that answer it."""
    ratios = [
        (row.work, _score(row.ours, row), _score(row.against, row), _ratio(row), _goal(row))
        for row in rows
        if row.against
    ]
    amounts = [(row.work, _score(row.ours, row), _goal(row)) for row in rows if not row.against]
    tables = (
        _table(("Work", "Ours", "Against", "Ratio", "Goal"), ratios),
        _table(("Work", "Ours", "Goal"), amounts),
    )
    return "\n\n".join([f"### {question}", *filter(None, tables)])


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
    return [f"### {question}\n\n{table}" for question, table in tables.items() if table]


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
    before, rest = DOCS.read_text().split(_START)
    rows, chart = [row for rows in answers.values() for row in rows], DOCS.with_suffix(".png")
    _draw([row for row in rows if row.against and row.contest and row.goal], chart)
    parts = (
        f"From `{command}` on {machine()}",
        summary(rows),
        *(answer(question, rows) for question, rows in answers.items()),
        *comparisons(rows),
        f"![The ratios above, beside their goals]({chart.name})",
    )
    body = "\n\n".join(parts)
    DOCS.write_text(f"{before}{_START}\n{body}\n{_END}{rest.split(_END)[1]}")


def _draw(rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.2 + 0.42 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        bars = [(place - 0.19, row.ours, "#1f6fb2", "tango_safeloader")]
        if row.peers:
            bars.append((place + 0.19, row.best(row.peers), "#b4b4b4", "best peer"))
        for height, score, color, label in bars:
            ratio = row.ratio(score) or 1
            axes.barh(height, ratio - 1, 0.36, left=1, color=color, label=label)
            text = _times(_number(ratio)) + ("" if score is row.ours else f" {score.name}")
            end = max(ratio, 1, (score is row.ours and row.goal) or 1)
            axes.text(end * 1.08, height, text, va="center", fontsize=8)
        if row.goal:
            axes.plot(row.goal, place - 0.19, "|", color="#d1495b", ms=12, mew=2, label="goal")
    labels = [textwrap.fill(row.work.replace("`", ""), 48) for row in rows]
    axes.set_yticks(range(len(rows)), labels, fontsize=9)
    axes.set(
        xscale="log", xlabel="Times better than the row's baseline", ylim=(len(rows) - 0.4, -0.6)
    )
    axes.set_xlim(right=axes.get_xlim()[1] * 3)
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    handles, names = axes.get_legend_handles_labels()
    legend = dict(zip(names, handles, strict=True))
    figure.legend(legend.values(), legend.keys(), loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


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
    return wanted if row.met else f"**{wanted}, missed**"


def _number(value: float) -> str:
    """Three digits: no more are steady from one run to the next."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{rounded:g}"


def _times(number: str) -> str:
    return f"{number}\N{MULTIPLICATION SIGN}"
