"""``tango-safeloader check``."""

import json
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

import click
from torch.utils.data import IterableDataset

from tango_safeloader._cli.common import (
    config_options,
    errors_reported,
    load_config,
    users_output_aside,
)
from tango_safeloader._loader.loader import SafeDataLoader
from tango_safeloader._loader.reading.comparison import difference
from tango_safeloader._pickling.check.checker import FORK_HAZARD, Handle, format_handles
from tango_safeloader._steps.config_graph import Config, ConfigStep
from tango_safeloader._steps.known_results import Results
from tango_safeloader._steps.model.held_out_split import check_held_out
from tango_safeloader._steps.model.model_step import ModelStep
from tango_safeloader._steps.trial import try_step
from tango_safeloader._steps.validation import LoaderPlan, plan_step
from tango_safeloader._util.errors import (
    Problem,
    SafeLoaderError,
    explain,
    format_problems,
    printable,
)
from tango_safeloader._util.machine import usable_cpus

_TIMEOUT = 120


@dataclass
class Finding:
    """What ``check`` reports of one step."""

    name: str
    type: str
    ok: bool = True
    loaders: list[LoaderPlan] = field(default_factory=list)
    handles: list[Handle] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)
    run_time: list[str] = field(default_factory=list)
    workers: dict[str, str] = field(default_factory=dict)


@click.command()
@click.argument("config", type=click.Path(exists=True, dir_okay=False))
@config_options
@click.option("--workers", is_flag=True, help="Start a real worker for each dataset.")
def check(config: str, as_json: bool, workers: bool, **options: Any) -> None:
    """Show each step's loaders, handles and problems. Exits with 1 if there is a problem."""
    try:
        with users_output_aside(), errors_reported():
            loaded = load_config(config, **options)
            findings = [_examine(step, loaded.results, workers) for step in loaded.steps]
    except click.ClickException as error:
        if as_json:
            click.echo(json.dumps({"ok": False, "error": error.message, "steps": []}))
        raise
    failed = [finding.name for finding in findings if not finding.ok]
    notes = list(_notes(loaded, findings, workers))
    if as_json:
        report = {"ok": not failed, "steps": list(map(asdict, findings)), "notes": notes}
        click.echo(json.dumps(report, indent=2))
    else:
        click.echo("\n".join(line for finding in findings for line in _lines(finding)))
        for line in (
            *notes,
            f"Problems in: {', '.join(failed)}" if failed else "No problems found.",
        ):
            click.echo(printable(line, one_line=True))
    sys.exit(1 if failed else 0)


def _notes(config: Config, findings: list[Finding], workers: bool) -> Iterator[str]:
    if not config.packages and any("safeloader::" in finding.type for finding in findings):
        yield "Give `tango run` the option -i tango_safeloader, which this command does not need."
    if workers and not any(finding.workers for finding in findings):
        yield "No worker was started: no dataset that can be sent exists before the run."
    if later := [finding.name for finding in findings if finding.run_time]:
        yield f"Only a run can finish checking: {', '.join(later)}"


def _examine(step: ConfigStep, results: Results, start_workers: bool) -> Finding:
    finding = Finding(step.name, step.type)
    try:
        if step.error is not None:
            raise SafeLoaderError(step.error)
        arguments = step.arguments(results)
        plan = plan_step(arguments, step.keys)
    except Exception as error:
        finding.ok, finding.errors = False, [explain(error)]
        return finding
    reports = plan.reports()
    finding.loaders, finding.run_time = plan.loaders or plan.implied, plan.pending
    finding.problems, finding.warnings = plan.problems(reports)
    forks = any(loader.start_method == "fork" for loader in plan.loaders)
    for path, report in reports.items():
        finding.handles += report.handles
        finding.warnings += [w for w in report.warnings if forks or w.reason != FORK_HAZARD]
        if start_workers and report.ok and path in plan.datasets():
            well, finding.workers[path] = _probe(plan.objects[path])
            finding.ok &= well
    if plan.implied and not plan.loaders:
        finding.run_time.append("any dataset that run() makes")
    if not finding.problems:
        try:
            try_step(step.step, arguments)
            if isinstance(step.step, ModelStep):
                check_held_out(step.step, results, {})
        except Exception as error:
            finding.errors.append(explain(error))
    finding.ok &= not (finding.problems or finding.errors)
    return finding


def _lines(finding: Finding) -> Iterator[str]:
    mark = click.style("ok", fg="green") if finding.ok else click.style("PROBLEM", fg="red")
    name, kind = (printable(text, one_line=True) for text in (finding.name, finding.type))
    yield f"{click.style(name, bold=True)} ({kind}): {mark}"
    sections = {
        "Loaders": "\n".join(map(_describe, finding.loaders)),
        "Reopened in each worker": format_handles(finding.handles),
        "Real workers": "\n".join(f"  {path}: {seen}" for path, seen in finding.workers.items()),
        "Checked only at run time": "\n".join(f"  {path}" for path in finding.run_time),
        "Warnings": format_problems(finding.warnings),
        "Problems": textwrap.indent("\n".join(finding.errors), "  ")
        + format_problems(finding.problems),
    }
    for title, text in sections.items():
        if text:
            yield textwrap.indent(f"{title}:\n{printable(text)}", "  ")


def _describe(loader: LoaderPlan) -> str:
    count = f"auto = {usable_cpus()}" if loader.num_workers == "auto" else loader.num_workers
    method = f", start method {loader.start_method}" if loader.start_method and count else ""
    kind = "safe" if loader.is_safe else "stock"
    return f"  {loader.path}: {kind} loader, num_workers {count} (from {loader.source}){method}"


def _probe(dataset: Any) -> tuple[bool, str]:
    """Compare a real worker's first item with ours. Gives whether all is well, and a sentence."""
    streams = isinstance(dataset, IterableDataset)
    options: Any = {"collate_fn": list, "seed": 0, "timeout": _TIMEOUT}
    items = []
    for where, workers in (("the main process", 0), ("a safe loader's worker", 1)):
        try:
            items.append(next(iter(SafeDataLoader(dataset, num_workers=workers, **options)))[0])
        except StopIteration:
            return True, "It has no items."
        except Exception as error:
            if not workers and isinstance(error, KeyError) and error.args == (0,):
                return True, "It was not tried, as 0 is not one of its keys."
            return False, f"Reading its first item in {where} fails: {error}"
    if (found := difference(*items)) is None:
        return True, "A safe loader's worker gives a first item that equals the main process's."
    if streams:
        return True, "A worker's first item differs, as an IterableDataset's may."
    with suppress(Exception):  # verify passes over what a seed does not fix, as with default_rng().
        next(iter(SafeDataLoader(dataset, num_workers=1, verify=True, **options)))
        return True, "A worker's first item equals the main process's, but for random parts."
    return False, f"A worker's first item differs from the main process's: {found}"
