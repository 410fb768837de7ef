"""``tango-safeloader profile``."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import click
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text
from tango.common.params import parse_overrides
from torch.utils.data import IterableDataset

from tango_safeloader._cli import subjects
from tango_safeloader._cli.common import (
    CONFIG_ENDINGS,
    config_options,
    errors_reported,
    load_config,
    users_output_aside,
)
from tango_safeloader._cli.measure import Measurement, measure, seconds_per_sample
from tango_safeloader._util.errors import InputError, printable
from tango_safeloader._util.inputs import integer
from tango_safeloader._util.machine import usable_cpus

_CLOSE_ENOUGH = 0.9  # The fewest workers that reach this share of the best speed are recommended.
_BAR_WIDTH = 24


@click.command()
@click.argument("source")
@click.option(
    "-f",
    "--field",
    "fields",
    multiple=True,
    help="A dataset's name, or a field as an object. Default: the largest, and all as long as it.",
)
@click.option("--groups", multiple=True, help="A glob of the file's groups, as in 'data/demo_*'.")
@click.option("--window", help="The rows in one sample, or 'all'.")
@click.option("--stride", help="The rows from one sample to the next.")
@click.option("--crop", help="A random crop's shape, as in 64,64,64. Or a crop as an object.")
@click.option("-s", "--step", help="The step whose loader to try. Default: the first with one.")
@click.option("-b", "--batch-size", type=click.IntRange(1), help="Default: the config's, or 64.")
@click.option("--workers", help="The counts to try, as in 0,2,4. Default: 0 up to the CPUs.")
@click.option(
    "--seconds",
    type=click.FloatRange(0, min_open=True),
    default=2.0,
    show_default=True,
    help="For each count.",
)
@config_options
def profile(
    batch_size: int | None, workers: str | None, seconds: float, as_json: bool, **given: Any
) -> None:
    """Time the loading of SOURCE: an HDF5 file, a quoted glob of them, or a config."""
    with users_output_aside(), errors_reported():
        counts = _counts(workers)
        title, options = _subject(**given)
        if batch_size:
            options["batch_size"] = batch_size
        if isinstance(options["dataset"], IterableDataset):
            options.pop("shuffle", None)
        results, costs = _run(options, counts, seconds)
    fastest = max(result.samples_per_second for result in results)
    best = next(r for r in results if r.samples_per_second >= _CLOSE_ENOUGH * fastest)
    if as_json:
        report: dict[str, Any] = {"source": title, "results": list(map(asdict, results))}
        report |= {"seconds_per_sample": costs, "recommended": best.num_workers}
        click.echo(json.dumps(report, indent=2))
        return
    click.echo(printable(title, one_line=True))
    Console().print(_costs_table(costs), _speeds_table(results, fastest))
    click.echo(f"Recommended: num_workers: {best.num_workers}")
    if not best.num_workers:
        click.echo(
            "This times loading alone. If a GPU waits for batches, 1 worker loads while it trains."
        )


def _subject(
    source: str, fields: Sequence[str], step: str | None, **given: Any
) -> subjects.Subject:
    layout = {key: v for key in ("groups", "window", "stride", "crop") if (v := given.pop(key))}
    if not source.lower().endswith(CONFIG_ENDINGS):
        if step or given["workspace"]:
            raise InputError("--step and --workspace need a config, not a data file.")
        if crop := layout.get("crop"):
            random_crop = {"shape": crop.split(","), "at": "random"}
            layout["crop"] = _object("--crop", crop) or random_crop
        return subjects.from_file(source, [_object("--field", f) or f for f in fields], layout)
    if layout:
        raise InputError(f"--{next(iter(layout))} is for a data file. A config has its own layout.")
    return subjects.from_config(load_config(source, needs_data=True, **given), step)


def _object(option: str, text: str) -> dict[str, Any] | None:
    """An option's value, if it is written as a config's object is."""
    if not text.lstrip().startswith("{"):
        return None
    try:
        return parse_overrides(text)
    except RuntimeError as error:
        raise InputError(f"{option} {text} is not valid jsonnet: {error}") from None


def _counts(given: str | None) -> list[int]:
    if given is not None:
        return sorted({integer("--workers", count) for count in given.split(",")})
    cpus = usable_cpus()
    return sorted({0, cpus, *(2**power for power in range(cpus.bit_length()))})


def _run(
    options: dict[str, Any], counts: list[int], seconds: float
) -> tuple[list[Measurement], dict[str, float]]:
    with Progress(console=Console(stderr=True), refresh_per_second=2) as progress:
        task = progress.add_task("Warming up", total=len(counts) + 2)
        # Warm the caches, which the first count would otherwise pay for.
        measure(options, min(counts[-1], 1), seconds / 2)
        results = []
        for count in counts:
            progress.update(task, advance=1, description=f"Trying num_workers: {count}")
            results.append(measure(options, count, seconds))
        progress.update(task, advance=1, description="Timing each stage")
        costs = seconds_per_sample(options, seconds / 2, transfer=counts[-1] > 0)
        progress.update(task, advance=1, description="Done")
    return results, costs


def _costs_table(costs: dict[str, float]) -> Table:
    table, total = _table("stage", "per sample", "", "share"), sum(costs.values())
    for stage, seconds in costs.items():
        share = seconds / total
        table.add_row(stage, f"{seconds * 1e6:,.1f} µs", _bar(share), f"{share:.0%}")
    return table


def _speeds_table(results: list[Measurement], fastest: float) -> Table:
    table = _table("workers", "samples/s", "", "first batch", "memory")
    for result in results:
        table.add_row(
            str(result.num_workers),
            f"{result.samples_per_second:,.0f}",
            _bar(result.samples_per_second / fastest),
            f"{result.first_batch_seconds * 1000:,.0f} ms",
            f"{result.memory_bytes / 1e6:,.0f} MB" if result.memory_bytes else "unknown",
        )
    return table


def _table(*headings: str) -> Table:
    table = Table()
    for heading in headings:
        table.add_column(heading, justify="right" if heading else "left")
    return table


def _bar(share: float) -> Text:
    return Text("█" * max(1, round(_BAR_WIDTH * share)), style="green")
