"""Telling the storage which samples are coming."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from tango_safeloader._hdf5 import forecast
from tango_safeloader._hdf5.io import pace
from tango_safeloader._loader.columnar import SUBSETS, ColumnarView, columnar_source
from tango_safeloader._loader.wrappers import innermost

_LISTS = (list, tuple, range, np.ndarray)


class LookAhead:
    """Starts the reads of coming samples, once some storage has proved slow.

    ``key`` stands for the loader, in any epoch.
    """

    def __init__(self, dataset: Any, key: int) -> None:
        self._dataset, self._forecast = dataset, forecast.Forecast(key)
        self._expected: set[str] = set()
        self.pending = forecast.notes, self._forecast.recalled
        """While both are empty, an item has nothing to ``learn`` from."""
        self.coming: Sequence[Sequence[Any]] = ()
        """The indices of the batches after the present one."""

    def begin_batch(self, indices: Sequence[Any]) -> None:
        if pace.slow and pace.any_still_slow():
            listed = (each for each in (indices, *self.coming) if isinstance(each, _LISTS))
            batches = {repr([*batch[:2], *batch[-2:]]): batch for batch in listed}
            self._expect([batch for key, batch in batches.items() if key not in self._expected])
            self._expected = set(batches)

    def __enter__(self) -> None:
        """Around the reading of a batch's items."""
        forecast.in_batch = True

    def __exit__(self, *_: Any) -> None:
        forecast.in_batch = False
        forecast.notes.clear()

    def learn(self, indices: Sequence[Any], place: int) -> None:
        """From what the item at that place in the batch has read."""
        with suppress(Exception):  # A hint must not fail a sample.
            numbers = self._numbers([indices[place]])
            if numbers and self._forecast.learn(numbers[0]):
                self._expect([indices[place + 1 :], *self.coming])
        forecast.notes.clear()

    @cached_property
    def _columnar(self) -> ColumnarView | None:
        return columnar_source(self._dataset)

    def _expect(self, batches: list[Sequence[Any]]) -> None:
        for batch in batches:
            with suppress(Exception):  # The read itself will meet the error, and name its sample.
                if view := self._columnar:
                    rows = np.asarray(batch, np.int64)
                    view.dataset._expect(rows if view.rows is None else view.rows[rows])
                else:
                    self._forecast.expect(self._numbers(batch))

    def _numbers(self, indices: Sequence[Any]) -> list[int]:
        """The indices as a dataset inside a ``Subset`` gets them."""
        inner = indices
        if type(self._dataset) in SUBSETS:
            inner = [innermost(self._dataset, index)[1] for index in indices]
        return [int(index) for index in inner if isinstance(index, (int, np.integer))]
