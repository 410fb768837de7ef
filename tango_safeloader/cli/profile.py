"""``tango-safeloader profile``."""

import collections
import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import click
import h5py
from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text

from tango_safeloader.cli.common import config_options, read_steps, users_output_aside
from tango_safeloader.cli.measure import Measurement, measure
from tango_safeloader.datasets import HDF5Dataset
from tango_safeloader.datasets.paths import expand_paths
from tango_safeloader.errors import InputError, SafeLoaderError
from tango_safeloader.inputs import integer
from tango_safeloader.machine import usable_cpus
from tango_safeloader.steps.arguments import is_lazy_loader, is_pending, leaves, loader_config
from tango_safeloader.steps.graph import ConfigStep
from tango_safeloader.steps.validation import plan_step

_CONFIG_ENDINGS = (".jsonnet", ".json", ".yml", ".yaml")
_CLOSE_ENOUGH = 0.9  # The fewest workers that reach this share of the best speed are recommended.
_BAR_WIDTH = 24


@click.command()
@click.argument("source")
@click.option(
    "-f",
    "--field",
    "fields",
    multiple=True,
    help="A dataset to read from the file. Default: the largest, and all as long as it.",
)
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
    source: str,
    fields: Sequence[str],
    step: str | None,
    batch_size: int | None,
    workers: str | None,
    seconds: float,
    as_json: bool,
    **config: Any,
) -> None:
    """Try worker counts on SOURCE: an HDF5 file, a quoted glob of them, or a config."""
    try:
        with users_output_aside():
            counts = _counts(workers)
            if source.lower().endswith(_CONFIG_ENDINGS):
                title, options = _from_config(read_steps(source, **config), step)
            elif step is not None:
                raise InputError("--step needs a config, not a data file.")
            else:
                dataset = HDF5Dataset(source, list(fields) or _main_fields(expand_paths(source)[0]))
                title = repr(dataset)
                options = {"dataset": dataset, "batch_size": 64, "shuffle": True}
            options |= {"batch_size": batch_size} if batch_size else {}
            results = _run(options, counts, seconds)
    except (SafeLoaderError, OSError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    fastest = max(result.samples_per_second for result in results)
    best = next(r for r in results if r.samples_per_second >= _CLOSE_ENOUGH * fastest)
    if as_json:
        report = {"source": title, "results": list(map(asdict, results))}
        click.echo(json.dumps({**report, "recommended": best.num_workers}, indent=2))
        return
    click.echo(title)
    Console().print(_table(results, fastest))
    click.echo(f"Recommended: num_workers: {best.num_workers}")
    if not best.num_workers:
        click.echo(
            "This times loading alone. If a GPU waits for batches, 1 worker loads while it trains."
        )


def _counts(given: str | None) -> list[int]:
    if given is not None:
        return sorted({integer("--workers", count) for count in given.split(",")})
    cpus = usable_cpus()
    return sorted({0, cpus, *(2**power for power in range(cpus.bit_length()))})


def _run(options: dict[str, Any], counts: list[int], seconds: float) -> list[Measurement]:
    console = Console(stderr=True)
    try:
        # Or the first count would pay for the fork server's imports and for cold caches.
        with console.status("Warming up"):
            measure(options, min(counts[-1], 1), seconds / 2)
        trials = track(counts, "Trying worker counts", console=console)
        return [measure(options, count, seconds) for count in trials]
    except StopIteration:
        raise InputError("The loader gives no batches.") from None


def _main_fields(path: str) -> list[str]:
    by_length = collections.defaultdict(list)

    def note(name: str, obj: Any) -> None:
        if isinstance(obj, h5py.Dataset) and obj.shape:
            by_length[len(obj)].append((name, obj.nbytes))

    try:
        with h5py.File(path) as file:
            file.visititems(note)
    except OSError as error:
        raise InputError(f"Cannot open {path} as an HDF5 file: {error}") from None
    if not by_length:
        raise InputError(f"{path} has no dataset with rows.")
    return [name for name, _ in max(by_length.values(), key=lambda g: sum(size for _, size in g))]


def _from_config(steps: list[ConfigStep], wanted: str | None) -> tuple[str, dict[str, Any]]:
    if wanted is not None and wanted not in (names := [step.name for step in steps]):
        raise InputError(f"There is no step {wanted!r}. The steps are {', '.join(names)}.")
    for step in steps:
        if step.error is not None:
            raise InputError(step.error)
        lazy = [(path, value) for path, value in leaves(step.arguments) if is_lazy_loader(value)]
        if wanted not in (None, step.name) or not lazy or is_pending(lazy[0][1]):
            continue
        datasets = plan_step(step.arguments, step.keys).datasets()
        split = step.arguments.get("train_split") or step.arguments.get("test_split")
        if datasets:
            path = max(datasets, key=lambda path: path.endswith(f"[{split!r}]"))
            defaults = step.keys.worker_options if step.keys else {}
            options = {**defaults, **loader_config(lazy[0][1], True)[1], "dataset": datasets[path]}
            return f'step "{step.name}": {lazy[0][0]} over {path}', options
    raise InputError(
        "No step has a loader whose dataset exists before the run. "
        "Give profile the HDF5 file instead, once it has been made."
    )


def _table(results: list[Measurement], fastest: float) -> Table:
    table = Table()
    for heading in ("workers", "samples/s", "", "first batch", "memory"):
        table.add_column(heading, justify="right" if heading else "left")
    for result in results:
        table.add_row(
            str(result.num_workers),
            f"{result.samples_per_second:,.0f}",
            Text(
                "█" * max(1, round(_BAR_WIDTH * result.samples_per_second / fastest)), style="green"
            ),
            f"{result.first_batch_seconds * 1000:,.0f} ms",
            f"{result.memory_bytes / 1e6:,.0f} MB" if result.memory_bytes else "unknown",
        )
    return table
