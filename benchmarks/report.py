"""The table, the chart, and the part of the docs that holds them."""

import platform
import re
import textwrap
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import h5py
import psutil

from benchmarks.results import Row, Score
from tango_safeloader.machine import usable_cpus

DOCS = Path(__file__).parents[1] / "docs" / "performance.md"
_START, _END = "<!-- results: start -->", "<!-- results: end -->"
_PACKAGES = ("ai2-tango", "torch", "numpy", "h5py", "deflate", "h5pickle", "torchdata", "spdl")
_COLUMNS = ("Work", "Ours", "Against", "Ratio", "Goal", "Peers", "Limit", "Best")

HEADING = f"| {' | '.join(_COLUMNS)} |\n|{'---|' * len(_COLUMNS)}"


def line(row: Row) -> str:
    ratio, winner = row.ratio(row.ours), row.winner
    goal = ""
    if row.goal is not None:
        wanted = f"at most {row.goal:,g}" if ratio is None else _times(f"{row.goal:,g}")
        goal = f"{wanted}: {'met' if row.met else '**missed**'}"
    cells = (
        f"{row.work} ({row.unit})",
        _score(row.ours).removeprefix("ours "),
        _score(row.against),
        "" if ratio is None else _times(_number(ratio)),
        goal,
        "<br>".join(map(_score, row.peers)),
        _score(row.limit),
        "" if winner is None else "ours" if winner is row.ours else f"**{winner.name}**",
    )
    return f"| {' | '.join(cells)} |"


def summary(rows: Sequence[Row]) -> str:
    goals = [row for row in rows if row.met is not None]
    contests = [row for row in rows if row.winner]
    return (
        f"{sum(bool(row.met) for row in goals)} of {len(goals)} goals are met. Another loader is "
        f"best in {sum(row.winner is not row.ours for row in contests)} of {len(contests)} rows."
    )


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = ", ".join(f"{name} {version(name)}" for name in _PACKAGES)
    return (
        f"{usable_cpus()} CPUs of {model[1] if model else platform.machine()}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB of memory, {platform.system()}. "
        f"Python {platform.python_version()}, HDF5 {h5py.version.hdf5_version}, {versions}."
    )


def write_docs(rows: Sequence[Row], command: str, page: Path = DOCS) -> None:
    before, rest = page.read_text().split(_START)
    chart = page.with_suffix(".png")
    _draw([row for row in rows if row.against and row.contest], chart)
    parts = (
        f"From `{command}` on {machine()}",
        summary(rows),
        f"![The ratios in the table below]({chart.name})",
        "\n".join([HEADING, *map(line, rows)]),
    )
    body = "\n\n".join(parts)
    page.write_text(f"{before}{_START}\n{body}\n{_END}{rest.split(_END)[1]}")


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


def _score(score: Score | None) -> str:
    if score is None:
        return ""
    return f"{score.name} {_number(score.value)}" + (f" ({score.setting})" if score.setting else "")


def _number(value: float) -> str:
    """Three digits: no more are steady from one run to the next."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{rounded:g}"


def _times(number: str) -> str:
    return f"{number}\N{MULTIPLICATION SIGN}"
