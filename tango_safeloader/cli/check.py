"""``tango-safeloader check``."""

import json
import sys
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field

import click

from tango_safeloader.cli.common import config_options, read_steps, users_output_aside
from tango_safeloader.cli.probe import probe
from tango_safeloader.errors import Problem, SafeLoaderError, explain, format_problems
from tango_safeloader.machine import usable_cpus
from tango_safeloader.pickling.checker import FORK_HAZARD, Handle, format_handles
from tango_safeloader.steps.graph import ConfigStep
from tango_safeloader.steps.validation import LoaderPlan, plan_step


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
def check(
    config: str,
    packages: Sequence[str],
    overrides: str,
    variables: Sequence[str],
    as_json: bool,
    workers: bool,
) -> None:
    """Show each step's loaders, handles and problems. Exits with 1 if there is a problem."""
    try:
        with users_output_aside():
            findings = [
                _examine(step, workers)
                for step in read_steps(config, packages, overrides, variables)
            ]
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
    finding.problems, finding.warnings = plan.verdict(reports)
    forks = any(loader.start_method == "fork" for loader in plan.loaders)
    for path, report in reports.items():
        finding.handles += report.handles
        finding.warnings += [w for w in report.warnings if forks or w.reason != FORK_HAZARD]
        if start_workers and report.ok and path in plan.datasets():
            well, finding.workers[path] = probe(plan.objects[path])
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
