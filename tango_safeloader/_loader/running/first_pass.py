"""A loader's first pass, or its first after ``load_state_dict``, whose epoch may be named late."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from tango_safeloader._util.patch import Patch


class FirstPass(Iterator[Any]):
    """Lightning names the epoch after it has called ``iter()``, and names it only to the sampler.

    So until a batch is asked for, the sampler's ``set_epoch`` is listened to. Then ``settle`` is
    given the epoch that was named, or ``None``, and gives the batches.
    """

    def __init__(
        self,
        settle: Callable[[int | None], Iterator[Any]],
        length: Callable[[], int],
        sampler: Any,
    ) -> None:
        self._settle, self._length = settle, length
        self._batches: Iterator[Any] | None = None
        self._listener = listener = _Listener(sampler)
        self._patch: Patch | None = None
        if hasattr(sampler, "__dict__") and "set_epoch" not in vars(sampler):
            self._patch = Patch(sampler, "set_epoch", lambda _: listener)
            self._patch.apply()

    def __next__(self) -> Any:
        return next(self._settled())

    def __len__(self) -> int:
        return self._length()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._settled(), name)

    def __reduce__(self) -> Any:
        return self._settled().__reduce__()

    def __del__(self) -> None:
        self._stop_listening()

    def _settled(self) -> Iterator[Any]:
        if self._batches is None:
            self._stop_listening()
            self._batches = self._settle(self._listener.epoch)
        return self._batches

    def _stop_listening(self) -> None:
        patch, self._patch = self._patch, None
        if patch:
            patch.undo()


class _Listener:
    """Stands for a sampler's ``set_epoch``, and notes the epoch."""

    def __init__(self, sampler: Any) -> None:
        self.epoch: int | None = None
        self._own = getattr(sampler, "set_epoch", int)

    def __call__(self, epoch: int) -> None:
        self.epoch = epoch
        self._own(epoch)

    def __reduce__(self) -> Any:
        return partial, (self._own,)
