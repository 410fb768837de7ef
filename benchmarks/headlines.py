"""The few results that the manual shows, with their chart. The README repeats some."""

import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.results import Row

ROOT = Path(__file__).parents[1]
MANUAL = ROOT / "docs" / "performance.md"

_SAME, _OWN = "The same class in torch's forked workers", "A class written for it, in 2 workers"


class Headline(NamedTuple):
    work: str
    against: str = _SAME
    in_readme: bool = False


HEADLINES = {
    "Rows, file held": Headline("Your h5py class: rows", in_readme=True),
    "Episode windows, opened for each item": Headline(
        "Your class: windows, with the file opened for each"
    ),
    "gzip patches": Headline("Your class: patches of a gzip volume", in_readme=True),
    "gzip patches of a volume ten times the cache": Headline("The same, ten times the cache"),
    "A group with a 3 KB gzip image for each sample, first epoch": Headline(
        "Your class: a first epoch over small gzip datasets", in_readme=True
    ),
    "2 ms mount: rows, unchanged class": Headline("Your class: cold rows on a mount", _SAME, True),
    "2 ms mount: episode windows, unchanged class": Headline(
        "Your class: cold windows on a mount", in_readme=True
    ),
    "2 ms mount: 150 KB images, HDF5Dataset": Headline("A config: cold images on a mount", _OWN),
    "HTTP with 20 ms: rows, HDF5Dataset": Headline("A config: cold rows over HTTP", _OWN, True),
    "Windows of 16 steps from 200 episodes, 5 fields": Headline(
        "A config: windows of episodes", _OWN, True
    ),
    "64³ crops from gzip volumes, 1 of each: first epoch": Headline(
        "A config: one crop of each gzip volume, first epoch", _OWN
    ),
    "CSR rows": Headline("A config: single cells", "Backed AnnData, in 2 workers"),
    "A later 20-batch epoch under `tango run`": Headline(
        "A short epoch under `tango run`", "Its spawned workers", True
    ),
    "A loader's first batch, with a 1 GB array and 4 workers": Headline(
        "The first batch, with a 1 GB array", "torch's forked workers"
    ),
    "Training a one-layer model": Headline("Training a one-layer model", "`torch::train`", True),
    "Mapping in 2 processes": Headline("`safeloader::map`", "Hugging Face's `datasets.map`"),
}
"""By the name of a row, or its beginning."""


def chosen(rows: Sequence[Row]) -> dict[Headline, Row]:
    """Of the rows that begin alike, the one with the shortest name."""
    return {
        headline: min((row for row in rows if row.work.startswith(name)), key=lambda r: len(r.work))
        for name, headline in HEADLINES.items()
    }


def write(rows: Sequence[Row], source: str) -> None:
    ratios = {headline: row.ratio(row.ours) or 1 for headline, row in chosen(rows).items()}
    _draw(ratios, chart := MANUAL.with_suffix(".png"))
    _fill(MANUAL, f"{_table(ratios)}\n\n![The table as a chart]({chart.name})\n\n{source}")
    _fill(ROOT / "README.md", _table({each: ratios[each] for each in ratios if each.in_readme}))


def _fill(page: Path, text: str) -> None:
    marked = r"(?s)(?<=<!-- results: start -->\n).*(?=<!-- results: end -->)"
    page.write_text(re.sub(marked, lambda _: f"{text}\n", page.read_text("utf-8")), "utf-8")


def _times(ratio: float) -> str:
    return f"{float(f'{ratio:.2g}'):g}\N{MULTIPLICATION SIGN}"


def _table(ratios: dict[Headline, float]) -> str:
    rows = [f"| {each.work} | {each.against} | {_times(ratio)} |" for each, ratio in ratios.items()]
    return "\n".join(["| Work | Against | Speed |", "|---|---|---|", *rows])


def _draw(ratios: dict[Headline, float], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1 + 0.36 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    for place, ratio in enumerate(ratios.values()):
        axes.barh(place, ratio - 1, 0.7, left=1, color="#1f6fb2" if ratio >= 1 else "#d1495b")
        axes.text(max(ratio, 1) * 1.06, place, _times(ratio), va="center")
    labels = [textwrap.fill(each.work.replace("`", ""), 55) for each in ratios]
    axes.set_yticks(range(len(ratios)), labels)
    axes.set(xscale="log", xlabel="Times as fast as the baseline", ylim=(len(ratios) - 0.4, -0.6))
    axes.set_xlim(right=axes.get_xlim()[1] * 1.4)
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
