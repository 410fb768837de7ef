"""``check()``: everything that would stop an object from reaching a worker, by name."""

import collections
import pickle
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
from tango_safeloader.library_errors import is_ctypes_pointer_refusal
from tango_safeloader.pickling import paths
from tango_safeloader.pickling.dry_run import DryRun, LoadFailure
from tango_safeloader.pickling.paths import Place

FORK_HAZARD = "Forked workers would share its state, and could silently read wrong data."

_LARGE_PAYLOAD = 100 << 20
_POINTERS = ("SwigPyObject", "PyCapsule")
_LAZY_FIX = "Let each worker open it: {} = lazy(opener, *arguments)"
_ADVICE: dict[type, tuple[str, str]] = {
    types.GeneratorType: ("A running generator", "Store a list, or the function that makes it."),
    types.CoroutineType: ("A coroutine", "Store the function that makes it."),
    types.TracebackType: ("A traceback", "Store its text."),
    threading.Thread: ("A thread", "Start it in the worker, on first use."),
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
    report = Report(name, list(_problems(dry_run, name)), list(fork_hazards(dry_run, name)))
    if size >= _LARGE_PAYLOAD:
        report.warnings.append(_size_warning(dry_run, name, size))
    for place in _handles(dry_run):
        where = location(dry_run.recipes[id(place.obj)])
        report.handles.append(Handle(place.path(name), type_name(place.obj), where))
    return report


def fork_hazards(dry_run: DryRun, name: str) -> Iterator[Problem]:
    """The handles that forked workers would share, and corrupt."""
    for place in _handles(dry_run):
        kind = table.named(dry_run.recipes[id(place.obj)].kind)
        reopens = is_proxy(place.obj) and place.obj._proxy_slot.kind.shared
        hdf5 = kind.name.startswith("hdf5") and not is_proxy(place.obj)
        file = getattr(place.obj, "file", None) if hdf5 else None
        if getattr(file, "driver", None) == "fileobj" or not (kind.fork_safe or reopens):
            fix = "Use any start_method but 'fork', or open it with lazy()."
            yield Problem(place.path(name), type_name(place.obj), FORK_HAZARD, fix)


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
    prefix = "" if module in ("builtins", "__main__") else f"{module}."
    return prefix + cls.__qualname__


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
    pointer = type(place.obj).__name__ in _POINTERS or is_ctypes_pointer_refusal(error)
    if type(place.obj).__name__ == "SwigPyObject" and place.parent is not None:
        place = place.parent  # The user knows the wrapper, not its `this`.
    path = place.path(name)
    attribute = re.search(r"\.\w+$", path)
    lazy_fix = _LAZY_FIX.format(f"self{attribute[0]}" if attribute else "handle")
    if isinstance(error, Refusal):
        reason, fix = error.reason, error.fix
    elif isinstance(error, LoadFailure):
        reason = f"It pickles, but fails to load: {_brief(error.args[0])}"
        fix = "Mend its __setstate__ or __reduce__."
        if isinstance(error.args[0], RecursionError):
            fix = "Make its __getattr__ raise AttributeError for names that start with '_'."
    elif known := next((v for cls, v in _ADVICE.items() if issubclass(type(place.obj), cls)), None):
        reason, fix = f"{known[0]} cannot be copied.", known[1]
    elif pointer:
        reason, fix = "It wraps a C pointer.", lazy_fix
    else:
        reason, fix = f"Pickling it fails: {_brief(error)}", lazy_fix
    variable = place.variable()
    note = f", in closure variable {variable!r}" if variable else ""
    return Problem(path, type_name(place.obj) + note, reason, fix)


def _brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200].rstrip('.')}."


def _size_warning(dry_run: DryRun, name: str, total: int) -> Problem:
    parts = [(path, size) for path, size in _largest_parts(dry_run, name) if size >= total / 100]
    listed = ", ".join(f"{path} ({size / 1e6:,.0f} MB)" for path, size in parts)
    return Problem(
        name,
        type_name(dry_run.root),
        f"{total / 1e6:,.0f} MB goes to the workers each time they start"
        + (f", most of it in {listed}." if listed else "."),
        "Keep large data in a file or np.memmap. Workers share arrays, but copy other objects.",
    )


def _largest_parts(dry_run: DryRun, name: str) -> list[tuple[str, int]]:
    """The paths and bytes of the three largest parts, each narrowed to what takes up its room."""
    sizes: collections.Counter[int] = collections.Counter()
    largest_child: dict[int, Place] = {}
    for place in reversed(dry_run.places):  # Children come after their parents.
        sizes[id(place)] += dry_run.sizes.get(id(place.obj)) or _own_size(place.obj)
        if (parent := place.parent) is not None:
            sizes[id(parent)] += sizes[id(place)]
            if sizes[id(place)] >= sizes[id(largest_child.get(id(parent), place))]:
                largest_child[id(parent)] = place

    def narrowed(place: Place) -> Place:
        child = largest_child.get(id(place))
        if child is None or child.steps[0][0] not in (paths.ATTRIBUTE, paths.ITEM):
            return place
        return narrowed(child) if sizes[id(child)] > 0.9 * sizes[id(place)] else place

    top = [narrowed(place) for place in dry_run.places if place.depth == 1]
    parts = collections.Counter({place.path(name): sizes[id(place)] for place in top})
    for (template, key), value in paths.members(dry_run.root):
        if type(value) in (str, bytes):  # The walk makes no place for these.
            parts[template.format(name, key)] = len(value)
    return parts.most_common(3)


def _own_size(obj: Any) -> int:
    if type(obj) in paths.CONTAINERS and paths.is_flat(obj):
        return len(pickle.dumps(obj))
    return sum(len(v) for _, v in paths.members(obj) if type(v) in (str, bytes, bytearray))
