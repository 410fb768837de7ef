"""One pass over an ``IterableDataset``."""

import copy
from collections.abc import Container
from typing import Any

import torch

from tango_safeloader._loader.epoch.indexed import NO_BATCH, Epoch
from tango_safeloader._loader.epoch.plain_data import from_plain, to_plain
from tango_safeloader._loader.epoch.sampler_state import OrderSources, is_stateful
from tango_safeloader._loader.reading.fetcher import Outcome
from tango_safeloader._loader.seeds.streams import PrivateStream, Streams
from tango_safeloader._pickling.portable import without_portable


class StreamedEpoch(Epoch):
    """It is resumed by reading up to the place again, unless the dataset can save its own."""

    def __init__(self, loader: Any, number: int) -> None:
        super().__init__(loader, number)
        self._dataset, self._in_process = loader.dataset, not loader.num_workers
        dataset = without_portable(loader.dataset)
        self._sources = OrderSources(dataset, dataset, loader.generator)
        self._start = {**self._sources.save(), "global": Streams({}).export()}
        self._to_discard = 0
        self.exhausted = False
        self.stream = None if self.key is None else PrivateStream(self.key)
        """Stands in for the global generators, if there are no workers."""

    def pass_over_failed(self, awaited: Container[int]) -> None:
        self.position += 1

    def accept(self, result: Any, awaited: Container[int]) -> Any:
        if self._to_discard:
            self._to_discard -= 1
            return NO_BATCH
        if type(result) is Outcome and result.fatal:
            raise result.fatal.exception()
        self.position += 1
        return result

    def save(self, started: bool) -> dict[str, Any]:
        state = {"snapshots": to_plain([self._start if started else self._sources.save()])}
        if self.position and self._in_process and is_stateful(self._dataset):
            state["stream"] = copy.deepcopy(self._dataset.state_dict())
            state["exhausted"] = self.exhausted
            state["generators"] = to_plain(self.stream and self.stream.export())
        return state

    def load(self, state: dict[str, Any], started: bool) -> None:
        self.position = self._to_discard = state["position"]
        if "stream" in state:
            self._dataset.load_state_dict(copy.deepcopy(state["stream"]))
            self._to_discard, self.exhausted = 0, state["exhausted"]
            generators = from_plain(state["generators"])
            self.stream = generators and PrivateStream(generators)
        elif "snapshots" in state:
            (self._start,) = from_plain(state["snapshots"])
            self._sources.restore(self._start)
            if started and self.key is None:
                self.stream = PrivateStream(self._start["global"])
                if self.generator is None and not self._in_process:
                    self.generator = torch.Generator().set_state(self._start["global"]["torch"])
