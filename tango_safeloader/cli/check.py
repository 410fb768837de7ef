"""``tango-safeloader check``."""

import json
import sys
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, is_dataclass
from typing import Any

import click
import numpy as np
import torch
from torch.utils.data import IterableDataset

from tango_safeloader.cli.common import config_options, read_steps, users_output_aside
from tango_safeloader.errors import Problem, SafeLoaderError, explain, format_problems
from tango_safeloader.loading.loader import SafeDataLoader
from tango_safeloader.machine import usable_cpus
from tango_safeloader.pickling.checker import FORK_HAZARD, Handle, format_handles
from tango_safeloader.steps.graph import ConfigStep
from tango_safeloader.steps.validation import LoaderPlan, plan_step

_TIMEOUT = 120


@dataclass
class Finding:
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
        with users_output_aside():
            findings = [_examine(step, workers) for step in read_steps(config, **options)]
    except click.ClickException as error:
        if as_json:
            click.echo(json.dumps({"ok": False, "error": error.message, "steps": []}))
        raise
    failed = [finding.name for finding in findings if not finding.ok]
    if as_json:
        click.echo(json.dumps({"ok": not failed, "steps": list(map(asdict, findings))}, indent=2))
    else:
        click.echo("\n".join(line for finding in findings for line in _lines(finding)))
        if workers and not any(finding.workers for finding in findings):
            click.echo("No worker was started: no dataset that can be sent exists before the run.")
        if later := [finding.name for finding in findings if finding.run_time]:
            click.echo(f"Only a run can finish checking: {', '.join(later)}")
        click.echo(f"Problems in: {', '.join(failed)}" if failed else "No problems found.")
    sys.exit(1 if failed else 0)


def _examine(step: ConfigStep, start_workers: bool) -> Finding:
    finding = Finding(step.name, step.type)
    try:
        if step.error is not None:
            raise SafeLoaderError(step.error)
        plan = plan_step(step.arguments, step.keys)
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
    finding.ok &= not finding.problems
    return finding


def _lines(finding: Finding) -> Iterator[str]:
    mark = click.style("ok", fg="green") if finding.ok else click.style("PROBLEM", fg="red")
    yield f"{click.style(finding.name, bold=True)} ({finding.type}): {mark}"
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
            yield textwrap.indent(f"{title}:\n{text}", "  ")


def _describe(loader: LoaderPlan) -> str:
    count = f"auto = {usable_cpus()}" if loader.num_workers == "auto" else loader.num_workers
    method = f", start method {loader.start_method}" if loader.start_method and count else ""
    kind = "safe" if loader.is_safe else "stock"
    return f"  {loader.path}: {kind} loader, num_workers {count} (from {loader.source}){method}"


def _probe(dataset: Any) -> tuple[bool, str]:
    """Compare a real worker's first item with ours. Gives whether all is well, and a sentence."""
    streams = isinstance(dataset, IterableDataset)
    items = []
    for where, workers in (("the main process", 0), ("a safe loader's worker", 1)):
        try:
            options: Any = {"num_workers": workers, "seed": 0, "timeout": _TIMEOUT}
            items.append(next(iter(SafeDataLoader(dataset, collate_fn=list, **options)))[0])
        except StopIteration:
            return True, "It has no items."
        except Exception as error:
            if not workers and isinstance(error, KeyError) and error.args == (0,):
                return True, "It was not tried, as 0 is not one of its keys."
            return False, f"Reading its first item in {where} fails: {error}"
    if _same(*items):
        return True, "A safe loader's worker gives a first item that equals the main process's."
    if streams:
        return True, "A worker's first item differs, as an IterableDataset's may."
    return False, "A worker's first item differs from the main process's."


def _same(a: Any, b: Any, depth: int = 0) -> bool:
    if a.__class__ is not b.__class__ and not isinstance(a, np.ndarray):
        return False
    if isinstance(a, torch.Tensor):
        return a.shape == b.shape and torch.allclose(a.to_dense(), b.to_dense(), 1e-5, 0, True)
    if isinstance(a, (np.ndarray, np.generic, float)):
        a, b = np.asarray(a), np.asarray(b)
        if a.dtype == object:
            return _same(a.tolist(), b.tolist(), depth + 1)
        return np.array_equal(a, b, equal_nan=a.dtype.kind in "fc")
    if isinstance(a, Mapping):
        return a.keys() == b.keys() and all(_same(a[key], b[key], depth + 1) for key in a)
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and all(_same(x, y, depth + 1) for x, y in zip(a, b, strict=True))
    if type(a).__eq__ is object.__eq__ or is_dataclass(a):
        a, b = getattr(a, "__dict__", {}), getattr(b, "__dict__", {})
        return depth > 20 or _same(a, b, depth + 1)
    return bool(np.all(a == b))
