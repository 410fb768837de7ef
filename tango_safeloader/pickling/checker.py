"""``check()``: everything that would stop an object from reaching a worker, by name."""

import re
import sys
import threading
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tango_safeloader.errors import Problem, Refusal, UnpicklableError, format_problems
from tango_safeloader.handles import table
from tango_safeloader.handles.proxy import is_proxy, location
from tango_safeloader.pickling.dry_load import LoadFailure
from tango_safeloader.pickling.dry_run import DryRun
from tango_safeloader.pickling.paths import Place
from tango_safeloader.pickling.sizes import heaviest

FORK_HAZARD = "Forked workers would share its state, and could silently read wrong data."

_LARGE_PAYLOAD = 100 << 20
_POINTERS = ("SwigPyObject", "PyCapsule")
_LAZY = "Let each worker open it: {} = lazy(opener, *arguments)"
_KNOWN: dict[type, tuple[str, str]] = {
    types.GeneratorType: (
        "A running generator cannot be copied.",
        "Store a list, or the function that makes it.",
    ),
    types.CoroutineType: ("A coroutine cannot be copied.", "Store the function that makes it."),
    types.TracebackType: ("A traceback cannot be copied.", "Store its text."),
    threading.Thread: ("A thread cannot be copied.", "Start it in the worker, on first use."),
}


@dataclass(frozen=True)
class Handle:
    """A live handle that each worker will reopen."""

    path: str
    type_name: str
    location: str


@dataclass
class Report:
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
    """Find out whether ``obj`` can be sent to a worker, without changing it.

    It is pickled and unpickled in this process, so its own ``__getstate__`` and ``__setstate__``
    run, the latter on a copy.
    """
    return report_on(DryRun(obj), name)


def report_on(dry_run: DryRun, name: str) -> Report:
    size = dry_run.pickle_and_load()
    report = Report(name, problems=list(_problems(dry_run, name)))
    report.warnings = list(fork_hazards(dry_run, name))
    if size >= _LARGE_PAYLOAD:
        report.warnings.append(_heavy(dry_run, name, size))
    for place in _handles(dry_run):
        where = location(dry_run.recipes[id(place.obj)])
        report.handles.append(Handle(place.path(name), type_name(place.obj), where))
    return report


def fork_hazards(dry_run: DryRun, name: str) -> Iterator[Problem]:
    """The handles that forked workers would share, and corrupt."""
    for place in _handles(dry_run):
        kind = table.named(dry_run.recipes[id(place.obj)].kind)
        reopens = is_proxy(place.obj) and place.obj._proxy_slot.kind.shared
        over_python_file = getattr(_hdf5_file(place.obj, kind), "driver", None) == "fileobj"
        if over_python_file or not (kind.fork_safe or reopens):
            yield Problem(
                place.path(name),
                type_name(place.obj),
                FORK_HAZARD,
                "Use any start_method but 'fork', or open it with lazy().",
            )


def refusals(dry_run: DryRun, name: str, category: type[Refusal]) -> list[Problem]:
    return [
        _problem(place, error, name)
        for place in dry_run.places
        if isinstance(error := dry_run.failures.get(id(place.obj)), category)
    ]


def class_of(obj: Any) -> type:
    """The class that ``obj`` has or stands for, found without opening anything."""
    return (obj._proxy_class or type(obj)) if is_proxy(obj) else type(obj)


def type_name(obj: Any) -> str:
    cls = class_of(obj)
    module = str(cls.__module__)
    # Prefer the public name: h5py.File, not h5py._hl.files.File.
    package = module.partition(".")[0].lstrip("_")
    if vars(sys.modules.get(package, types)).get(cls.__name__) is cls:
        module = package
    return (
        cls.__qualname__ if module in ("builtins", "__main__") else f"{module}.{cls.__qualname__}"
    )


def _hdf5_file(obj: Any, kind: table.Kind) -> Any:
    return (
        getattr(obj, "file", None) if kind.name.startswith("hdf5") and not is_proxy(obj) else None
    )


def _handles(dry_run: DryRun) -> Iterator[Place]:
    """The user's own handles, without those that recipes add as parts."""

    def is_handle(place: Place) -> bool:
        recipe = dry_run.recipes.get(id(place.obj))
        return recipe is not None and table.named(recipe.kind).is_data

    for place in filter(is_handle, dry_run.places):
        if place.parent is None or not is_handle(place.parent):
            yield place


def _problems(dry_run: DryRun, name: str) -> Iterator[Problem]:
    for place in dry_run.places:
        if (error := dry_run.failures.get(id(place.obj))) is not None:
            yield _problem(place, error, name)
    if dry_run.failures and not any(id(place.obj) in dry_run.failures for place in dry_run.places):
        yield _problem(dry_run.places[0], next(iter(dry_run.failures.values())), name)
    if dry_run.too_deep:
        lineage = dry_run.places[-1].lineage()
        start = lineage[min(3, len(lineage) - 1)]
        yield Problem(
            start.path(name),
            type_name(start.obj),
            f"It is nested {len(lineage):,} levels deep or more, too deep to pickle.",
            "Store a flat list, and refer to its elements by index.",
        )


def _problem(place: Place, error: BaseException, name: str) -> Problem:
    pointer = type(place.obj).__name__ in _POINTERS or "containing pointers" in str(error)
    if type(place.obj).__name__ == "SwigPyObject" and place.parent is not None:
        place = place.parent  # The user knows the wrapper, not its `this`.
    path = place.path(name)
    attribute = re.search(r"\.\w+$", path)
    lazy_fix = _LAZY.format(f"self{attribute[0]}" if attribute else "handle")
    if isinstance(error, Refusal):
        reason, fix = error.reason, error.fix
    elif isinstance(error, LoadFailure):
        reason = f"It pickles, but fails to load: {_brief(error.args[0])}"
        fix = "Mend its __setstate__ or __reduce__."
        if isinstance(error.args[0], RecursionError):
            fix = "Make its __getattr__ raise AttributeError for names that start with '_'."
    elif known := next((v for cls, v in _KNOWN.items() if issubclass(type(place.obj), cls)), None):
        reason, fix = known
    elif pointer:
        reason, fix = "It wraps a C pointer.", lazy_fix
    else:
        reason, fix = f"Pickling it fails: {_brief(error)}", lazy_fix
    variable = place.variable()
    note = f", in closure variable {variable!r}" if variable else ""
    return Problem(path, type_name(place.obj) + note, reason, fix)


def _brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200].rstrip('.')}."


def _heavy(dry_run: DryRun, name: str, size: int) -> Problem:
    listed = ", ".join(
        f"{path} ({weight / 1e6:,.0f} MB)"
        for path, weight in heaviest(dry_run, name)
        if weight >= size / 100
    )
    return Problem(
        name,
        type_name(dry_run.root),
        f"{size / 1e6:,.0f} MB goes to the workers each time they start"
        + (f", most of it in {listed}." if listed else "."),
        "Keep large data in a file or np.memmap. Workers share arrays, but copy other objects.",
    )
