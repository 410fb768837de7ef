"""Telling what a dataset's own code will read from slow storage, so that it is read ahead.

That code is run once, in order, on one thread. A forecast only starts reads, so a wrong one costs
some bytes and changes no result. There are three kinds:

- The rows that an item reads often follow from its index.
- Otherwise, an item mostly reads what it read in the epoch before.
- An item that reads some rows of one dataset often reads those of the same neighbours as the last.
"""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tango_safeloader._hdf5 import catalog, selections
from tango_safeloader._hdf5.io import file_version
from tango_safeloader._hdf5.io.byte_source import Range

_MAX_RULES = 512
_MAX_REMEMBERED = 64  # Ranges for one item.
_MAX_RECALLED = 1 << 16
_MISSES_FORGIVEN = 4

notes: deque[tuple[Any, Any, Any]] = deque(maxlen=64)
"""The array, the selection and the chunk cache of each recent read from slow storage."""
in_batch = False
"""Whether a loader is reading the items of a batch."""
_neighbours: list[str] = []
"""The last parts of the names of what the latest items have read together, in their order."""


def note(file: Any, array: Any, selection: Any, cache: Any) -> None:
    """Call before a read from slow storage."""
    if not in_batch:  # No one would take the note, and it keeps the file open.
        return
    group, _, leaf = array.name.rpartition("/")
    if not notes and _neighbours[:1] == [leaf]:
        for other in (array, *(file.entry(f"{group}/{each}") for each in _neighbours[1:])):
            if hasattr(other, "ranges"):
                other.source.expect(other.ranges(selection, cache))
    notes.append((array, selection, cache))


@dataclass
class _Rule:
    """That one of an item's reads begins at the row ``scale * index + shift``."""

    array: Any
    cache: Any
    form: tuple[int | None, tuple[Any, ...]]
    """The number of rows, or ``None`` for one without its axis; and the rest of the selection."""
    last: tuple[int, int]
    """The latest index, and its row."""
    scale: int
    shift: int
    has_held: bool

    def ranges(self, indices: Sequence[int]) -> list[Range]:
        (count, rest), found = self.form, []
        for index in indices:
            if 0 <= (row := self.scale * index + self.shift) <= self.array.shape[0] - (count or 1):
                rows = row if count is None else slice(row, row + count)
                found += self.array.ranges((rows, *rest) if rest else rows, self.cache)
        return found


class Forecast:
    """Guesses what one dataset's items will read, in one process.

    ``key`` is the same in each of its epochs, and not 0.
    """

    def __init__(self, key: int) -> None:
        self._key = key
        self._rules: dict[tuple[int, str, int], _Rule] = {}
        self.recalled: dict[int, Any] = {}
        """By their index, what the items that are coming read the last time."""
        self._repeats = self._misses = 0
        self._together: list[str] = []

    def expect(self, indices: Sequence[int]) -> None:
        """Begin to read what these items will."""
        sources = file_version.open_sources()
        for key, rule in list(self._rules.items()):
            if rule.array.source is not sources.get(key[0]):
                del self._rules[key]  # A rule must not keep its file open.
            elif rule.has_held:
                sources[key[0]].expect(rule.ranges(indices))
        if self._misses > _MISSES_FORGIVEN + self._repeats / 10:
            return
        by_version: dict[int, list[Range]] = {}
        if len(self.recalled) > _MAX_RECALLED:  # Left by items that were never read.
            self.recalled.clear()
        for index in indices:
            if index not in self.recalled and (
                found := catalog.current().find(self._key, str(index))
            ):
                self.recalled[index] = found[0]
                for number, offset, size in found[0]:
                    by_version.setdefault(number, []).append((offset, size))
        for number, ranges in by_version.items():
            if source := sources.get(number):
                source.expect(ranges)

    def learn(self, index: int) -> bool:
        """From the ``notes`` of the item that was just read. True if a new rule holds."""
        reads, turns = [notes.popleft() for _ in range(len(notes))], Counter[Any]()
        was_foreseen, is_new = True, False
        for array, selection, cache in reads:
            turns[name := (array.version_number, array.name)] += 1
            before = self._rules.get(key := (*name, turns[name]))
            held = before is not None and before.has_held
            rule = self._follow(key, before, index, array, selection, cache)
            was_foreseen &= bool(rule and rule.has_held)
            is_new |= bool(rule and rule.has_held and not held)
        recalled = self.recalled.pop(index, None)
        together = _read_together(reads)
        is_wanted = together == self._together and not (was_foreseen or recalled)
        _neighbours[:], self._together = together if is_wanted else [], together
        if not was_foreseen or recalled:
            ranges = [(a.version_number, *r) for a, s, _ in reads for r in a.ranges(s, None)]
            if recalled:
                self._repeats += ranges == recalled
                self._misses += ranges != recalled
            elif 0 < len(ranges) <= _MAX_REMEMBERED:
                catalog.current().add(self._key, str(index), ranges)
        return is_new

    def _follow(
        self, key: Any, rule: _Rule | None, index: int, array: Any, selection: Any, cache: Any
    ) -> _Rule | None:
        if not (array.shape and selections.is_basic(selection)) or selections.is_everything(
            selection
        ):
            return None
        rows, *rest = selection if type(selection) is tuple else (selection,)
        if rows is ...:
            return None
        span = range(*rows.indices(array.shape[0])) if type(rows) is slice else None
        row = int(rows) if span is None else span.start
        form = None if span is None else len(span), tuple(rest)
        if rule is None or rule.form != form:
            if len(self._rules) >= _MAX_RULES:
                del self._rules[next(iter(self._rules))]
            holds = rule is None and row == index
            rule = self._rules[key] = _Rule(array, cache, form, (index, row), 1, row - index, holds)
        elif index != rule.last[0]:
            rule.has_held = row == rule.scale * index + rule.shift
            if not rule.has_held:
                rule.scale = max(1, (row - rule.last[1]) // (index - rule.last[0]))
                rule.shift = row - rule.scale * index
            rule.array, rule.last = array, (index, row)
        return rule


def _read_together(reads: list[tuple[Any, Any, Any]]) -> list[str]:
    """The last parts of the names, if all reads were of one selection in one group."""
    names = [array.name.rpartition("/") for array, _, _ in reads]
    is_alike = all(selections.is_basic(s) and s == reads[0][1] for _, s, _ in reads)
    is_one_group = len({group for group, _, _ in names}) == 1
    return [leaf for _, _, leaf in names] if is_alike and is_one_group and names[1:] else []
