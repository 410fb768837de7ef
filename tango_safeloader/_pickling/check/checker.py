"""``check()``: everything that would stop an object from reaching a worker, by name."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tango_safeloader._handles import kind_table
from tango_safeloader._handles.proxy import location
from tango_safeloader._pickling.check.dry_run import DryRun, StockDryRun
from tango_safeloader._pickling.check.problems import (
    Cures,
    path_of,
    problems_at,
    type_name,
    visible,
    with_fork,
)
from tango_safeloader._util import object_graph
from tango_safeloader._util.errors import Problem, Refusal, UnpicklableError, format_problems
from tango_safeloader._util.object_graph import Place

FORK_HAZARD = "Forked workers would share its state, and could silently read wrong data."

_LARGE_PAYLOAD = 100 << 20


@dataclass(frozen=True)
class Handle:
    """A live handle that each worker will reopen."""

    path: str
    type_name: str
    location: str


@dataclass
class Report:
    """What ``check`` has found: ``problems``, ``warnings``, and the ``handles`` to be reopened.

    ``ok`` is true if there are no problems, and ``raise_if_failed()`` raises them.
    """

    name: str
    problems: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)
    handles: list[Handle] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems

    def raise_if_failed(self, step: str | None = None) -> None:
        if self.problems:
            raise UnpicklableError.listing(self.problems, step)

    def __str__(self) -> str:
        sections = {
            "Problems": format_problems(self.problems),
            "Warnings": format_problems(self.warnings),
            "Reopened in each worker": format_handles(self.handles),
        }
        lines = [f"{self.name} {'can' if self.ok else 'cannot'} be sent to DataLoader workers."]
        return "\n".join(lines + [f"{title}:\n{text}" for title, text in sections.items() if text])


def format_handles(handles: list[Handle]) -> str:
    return format_problems(
        [Problem(h.path, h.type_name, h.location or "In memory.", "") for h in handles]
    )


def check(obj: Any, name: str = "dataset") -> Report:
    """A ``Report`` of whether ``obj`` can be sent to a clean worker or a rank.

    It is pickled and unpickled in this process, so its own ``__getstate__`` and ``__setstate__``
    run, the latter on a copy. No property is run, and no iterator is consumed.

    >>> check({"rows": [(row for row in range(3))]}).problems[0].path
    "dataset['rows'][0]"
    """
    return report_on(DryRun(obj), name)


def report_on(dry_run: DryRun, name: str, cures: Cures = Cures.LAZY_OR_FORK) -> Report:
    size = dry_run.pickle_and_load()
    cures = min(cures, Cures.LAZY) if isinstance(dry_run, StockDryRun) else cures
    report = Report(name, list(_problems(dry_run, name, cures)), list(_fork_hazards(dry_run, name)))
    if size >= _LARGE_PAYLOAD:
        reason = f"{size / 1e6:,.0f} MB goes to clean workers and ranks each time they start."
        fix = "Keep large data in a file or np.memmap. They share arrays, but copy other objects."
        report.warnings.append(Problem(name, type_name(dry_run.root), reason, fix))
    for place in _handles(dry_run):
        where = location(dry_run.recipes[id(place.obj)])
        report.handles.append(Handle(path_of(visible(place), name), type_name(place.obj), where))
    return report


def problems_in(obj: Any, name: str, cures: Cures) -> list[Problem]:
    """Why ``obj`` cannot be pickled, with only those cures that help where it was going."""
    dry_run = DryRun(obj)
    dry_run.pickle_and_load()
    return list(_problems(dry_run, name, cures))


def _fork_hazards(dry_run: DryRun, name: str) -> Iterator[Problem]:
    """The handles for which workers start clean, unless they are told to fork."""
    for place in _handles(dry_run):
        own_parts = (value for _, value in object_graph.members(place.obj))
        if any(map(kind_table.is_unsafe_after_fork, (place.obj, *own_parts))):
            fix = "Use any start_method but 'fork', or open it with lazy()."
            yield Problem(path_of(visible(place), name), type_name(place.obj), FORK_HAZARD, fix)


def refusals(dry_run: DryRun, name: str, category: type[Refusal]) -> list[Problem]:
    """Those of one category. A function's globals are left out, as Tango's cache leaves them."""
    failed = [
        (place, error)
        for place, error in _failed(dry_run)
        if isinstance(error, category) and "__globals__" not in place.path("")
    ]
    return list(problems_at(failed, name, Cures.NONE))


def _handles(dry_run: DryRun) -> Iterator[Place]:
    """The user's own handles, without those that recipes add as parts."""

    def is_handle(place: Place) -> bool:
        recipe = dry_run.recipes.get(id(place.obj))
        return recipe is not None and kind_table.named(recipe.kind).is_data

    for place in filter(is_handle, dry_run.walked):
        if place.parent is None or not is_handle(place.parent):
            yield place


def _failed(dry_run: DryRun) -> list[tuple[Place, BaseException]]:
    places, failures = dry_run.places, dry_run.failures
    return [(place, failures[id(place.obj)]) for place in places if id(place.obj) in failures]


def _problems(dry_run: DryRun, name: str, cures: Cures) -> Iterator[Problem]:
    # A failure that the walk did not come to is put at the root.
    unplaced = [(dry_run.places[0], error) for error in dry_run.failures.values()]
    yield from problems_at(_failed(dry_run) or unplaced, name, cures)
    if dry_run.too_deep:
        lineage = dry_run.places[-1].lineage()
        start = visible(lineage[min(3, len(lineage) - 1)])
        yield Problem(
            path_of(start, name),
            type_name(start.obj),
            "It is nested too deep to pickle, or its objects refer to one another in a long chain.",
            with_fork("Store a flat list, and refer to its elements by index.", cures),
        )
