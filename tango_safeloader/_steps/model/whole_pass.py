"""One pass over a split, for validation, eval and predict: each batch once, on any ranks."""

import copy
import itertools
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

from tango.common.tqdm import Tqdm
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from tango_safeloader._loader.loader import SafeDataLoader
from tango_safeloader._loader.reading.batch_digest import batch_digest
from tango_safeloader._loader.samplers.ordered import is_ordered, row_sampler
from tango_safeloader._loader.samplers.share import ALONE, RankShare
from tango_safeloader._steps.model.borrowing import own_values
from tango_safeloader._steps.model.counting import (
    Collated,
    ObservedCollator,
    SampleCounter,
    keeps_every_row,
)
from tango_safeloader._steps.ranks.team import Team
from tango_safeloader._util.errors import InputError
from tango_safeloader._util.machine import rank_and_world_size

T = TypeVar("T")

_COMPARED = 3  # Batches by which ranks tell whether their loaders give the same.


class Part(NamedTuple):
    """One batch of the pass."""

    number: int
    """Its place among the batches of all ranks."""
    batch: Any
    samples: int


class WholePass:
    """Deals a loader's batches among the ranks, and brings what they make of them to rank 0.

    :param limit: The most batches, of all ranks together.
    :param in_order: Whether to refuse a collator that changes the order of a batch's samples.
    :param lockstep: Whether every rank must work on every batch, as a sharded model needs.
    """

    def __init__(
        self,
        loader: Any,
        team: Team,
        limit: int | None = None,
        in_order: bool = False,
        lockstep: bool = False,
    ) -> None:
        self._team, self._limit, self._lockstep = team, limit, lockstep
        self.loader = loader = copy.copy(loader)  # Callbacks keep the loader as it was.
        self.skipped: list[Any] = []
        """The indices that ``skip_errors`` has left out of the latest pass, on any rank."""
        self._is_indexed = is_indexed(loader)
        self._is_dealt = self._is_indexed and not lockstep and _has_one_order(loader)
        if isinstance(loader, SafeDataLoader):
            loader._turn = RankShare(team.rank, team.size) if self._is_dealt else ALONE
            loader.shard = loader.shard if is_stream(loader) else False
        is_plain = type(loader).__iter__ in (DataLoader.__iter__, SafeDataLoader.__iter__)
        is_known = self._is_indexed and keeps_every_row(loader.collate_fn)
        self._is_observed = is_plain and loader.batch_sampler is not None and not is_known
        if self._is_observed:
            loader.collate_fn = ObservedCollator(loader.collate_fn, in_order)
        self.length = length_of(loader)
        self.bar: Any = None

    def run(
        self, work: Callable[[Part], T], label: str, leave: bool = True
    ) -> Generator[T, None, None]:
        """On rank 0, what ``work`` gives for each batch, in order. The others get nothing."""
        team = self._team
        parts, is_repeated = self._own_parts()

        def results() -> Iterator[tuple[int, T]]:
            for part in parts:
                is_own = not is_repeated or part.number % team.size == team.rank
                if is_own and part.samples:
                    yield part.number, work(part)
                elif self._lockstep and part.samples:
                    work(part)

        total = min(filter(None, (self.length, self._limit)), default=None)
        # In lockstep a rank must not stop to wait for a result, as the others may wait for it.
        merged = team.merged(list(results()) if self._lockstep else results(), itemgetter(0))
        self.bar = Tqdm.tqdm(merged, desc=label, total=total, leave=leave, disable=team.rank > 0)
        with self.bar:
            yield from map(itemgetter(1), self.bar)
        self._collect_skipped()

    def _own_parts(self) -> tuple[Iterator[Part], bool]:
        """This rank's batches, and whether the other ranks have those too."""
        team, parts = self._team, self.parts()
        is_repeated = team.size > 1 and not self._is_dealt
        if is_repeated and (is_stream(self.loader) or not _has_one_order(self.loader)):
            first = list(itertools.islice(parts, _COMPARED))
            digests = [batch_digest(part.batch) or os.getpid() for part in first]
            is_repeated = team.agree(digests, lambda each: each.count(each[0]) == len(each))
            if not (is_repeated or rank_and_world_size()[1] > 1):  # Nothing could split by rank.
                raise InputError(
                    "the ranks' loaders give different batches, so they cannot share the work. "
                    "Give the stream or the sampler a fixed seed, or set device_count: 1."
                )
            parts = itertools.chain(first, parts)
            if not is_repeated:  # The stream or the sampler has split the rows itself.
                parts = (p._replace(number=p.number * team.size + team.rank) for p in parts)
        return self._limited(parts), is_repeated

    def _limited(self, parts: Iterator[Part]) -> Iterator[Part]:
        limit, length = self._limit, self.length
        for part in parts:
            if limit is None and length and part.number > (10 * length + 100) * self._team.size:
                raise InputError(
                    f"the stream goes on far beyond the {length:,} batches that its __len__ "
                    "promises. If it is endless, set eval_steps or validation_steps."
                )
            if limit is None or part.number < limit:
                yield part
            if limit is not None and part.number + 1 >= limit:
                return

    def parts(self) -> Iterator[Part]:
        """All that the loader gives on this rank."""
        counter = SampleCounter()
        batches = self.loader._begin_pass() if self._is_indexed else iter(self.loader)
        for number, given in enumerate(batches):
            batch, samples, is_reordered = given if self._is_observed else Collated(given)
            if is_reordered:
                raise InputError(
                    "collate_fn changes the order of a batch's samples, so the rows would not "
                    "match the dataset's. Sort within forward() instead, and undo it there, as "
                    "pack_padded_sequence does with enforce_sorted=False."
                )
            if self.loader.batch_sampler is None and not self.loader.num_workers:
                batch = own_values(batch)
            if self._is_indexed:
                number = batches.epoch.latest_position
                if samples is None and batches.indices is not None:
                    samples = len(batches.indices)
            yield Part(number, batch, counter.count(batch, samples))

    def _collect_skipped(self) -> None:
        if allowed := getattr(self.loader, "skip_errors", 0):
            self.skipped = self._team.agree(self.loader.skipped, _without_repeats)
            if len(self.skipped) > allowed:
                raise InputError(
                    f"skip_errors is {allowed}, but {len(self.skipped)} samples failed in all "
                    f"ranks together: {self.skipped}."
                )


def is_stream(loader: Any) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def is_indexed(loader: Any) -> bool:
    """Whether it is a safe loader that knows each batch's indices, and can start at any batch."""
    return type(loader).__iter__ is SafeDataLoader.__iter__ and not is_stream(loader)


def length_of(loader: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return len(loader)
    return None


def _has_one_order(loader: Any) -> bool:
    """Whether the sampler is sure to give the same indices on every rank."""
    sampler = row_sampler(loader._index_sampler)
    return type(sampler) is SequentialSampler or (is_indexed(loader) and is_ordered(sampler))


def _without_repeats(lists: list[list[Any]]) -> list[Any]:
    return list({repr(index): index for each in lists for index in each}.values())
