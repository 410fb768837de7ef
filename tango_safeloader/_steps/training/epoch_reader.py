"""The training loader's batches, a step's worth at a time, from any place in any epoch."""

import itertools
from typing import Any

from tango_safeloader._loader.loader import SafeDataLoader
from tango_safeloader._loader.reading.stream_reader import is_stateful
from tango_safeloader._loader.wrappers import has_set_epoch, with_set_epoch
from tango_safeloader._steps.model.borrowing import own_values
from tango_safeloader._steps.model.whole_pass import is_indexed, is_stream, length_of
from tango_safeloader._steps.ranks.team import Team


class EpochReader:
    """It reads nothing ahead of a step, so a checkpoint has the loader where training is.

    :param data_may_change: Whether callbacks may change the dataset between epochs.
    """

    def __init__(self, loader: Any, team: Team, per_step: int, data_may_change: bool) -> None:
        self.loader, self._team, self._per_step = loader, team, per_step
        self._needs_new_workers = data_may_change or bool(with_set_epoch(loader.dataset))
        is_ours = type(loader).__iter__ is SafeDataLoader.__iter__
        self.has_places = is_indexed(loader) or (is_ours and is_stateful(loader.dataset))
        """Whether the loader can go on from a saved state without reading what came before."""
        self.epoch = self.taken = 0
        self.padding = 0
        """How many of the latest step's batches, at its end, are another rank's."""
        self.may_be_at_end = self._has_ended = False
        self._length: int | None = None
        self._batches: Any = iter(())

    def set_epoch(self, epoch: int) -> None:
        loader, self.epoch = self.loader, epoch
        if isinstance(loader, SafeDataLoader):
            loader.set_epoch(epoch)
        else:
            batcher = loader.batch_sampler
            samplers = filter(has_set_epoch, (batcher, getattr(batcher, "sampler", loader.sampler)))
            for part in (*samplers, *with_set_epoch(loader.dataset)):
                part.set_epoch(epoch)
        if self._needs_new_workers and getattr(loader, "_iterator", None) is not None:
            getattr(loader._iterator, "_shutdown_workers", tuple)()
            loader._iterator = None

    def begin(self) -> None:
        loader = self.loader
        self.taken, self._length, self._has_ended = 0, length_of(loader), False
        self._batches = loader._begin_pass() if self.has_places else iter(loader)

    def take(self) -> list[Any]:
        """The next step's batches, or none once every rank's epoch has ended."""
        # Asked again after its end, a stream that is its own iterator might start anew.
        batches = [] if self._has_ended else list(itertools.islice(self._batches, self._per_step))
        self.taken, self._has_ended = self.taken + len(batches), len(batches) < self._per_step
        if self.loader.batch_sampler is None and not self.loader.num_workers:
            batches = own_values(batches)
        self.may_be_at_end = self.taken == self._length
        return batches if self._team.size == 1 else self._as_many_as_others(batches)

    def _as_many_as_others(self, batches: list[Any]) -> list[Any]:
        """A rank that has too few is lent another's, since each must join every backward pass."""
        counts, ends = zip(*self._team.agree((len(batches), self.may_be_at_end), list), strict=True)
        self.padding, self.may_be_at_end = max(counts) - len(batches), all(ends)
        if min(counts) < max(counts):
            lender = counts.index(max(counts))
            lent = batches[0] if self._team.rank == lender else None
            batches += [self._team.agree(lent, lambda each: each[lender])] * self.padding
        return batches

    def has_overrun(self, is_last_epoch: bool) -> bool:
        """Whether a stream has given all that its length allows, and so may be endless."""
        if self._length is None or not is_stream(self.loader):
            return False
        most = self._length + max(0, self.loader.num_workers - 1)  # Each may end with a short one.
        return self._team.agree(self.taken + is_last_epoch > most, all)

    def place(self) -> dict[str, Any] | None:
        return self.loader._state_of(self._batches.epoch) if self.has_places else None

    def read_epochs_before(self, epoch: int) -> None:
        """A loader that saves no place may remember its passes, so it makes them again."""
        for earlier in range(0 if self.has_places else epoch):
            self.set_epoch(earlier)
            for _ in self.loader:
                pass

    def go_on(self, taken: int, place: dict[str, Any] | None) -> None:
        """Begin the present epoch after ``taken`` batches, which may reach into later epochs."""
        if place is not None and self.has_places:
            self.loader.load_state_dict(place)
            self.begin()
            self.taken = taken
            return
        while True:
            self.begin()
            self.taken = sum(1 for _ in itertools.islice(self._batches, taken))
            if self.taken in (0, taken):
                return
            taken -= self.taken
            self.set_epoch(self.epoch + 1)
