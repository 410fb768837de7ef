"""The first pass after ``load_state_dict``, which begins only when a batch is asked for."""

from collections.abc import Callable, Iterator
from typing import Any

from tango_safeloader._util.patch import Patch


class ResumedBatches(Iterator[Any]):
    """Lightning names the epoch after it has called ``iter()``, and names it only to the sampler.

    So until the pass begins, the sampler's ``set_epoch`` also goes to ``on_epoch``. That tells a
    trainer which has finished the saved epoch from one that means to finish it now.
    """

    def __init__(
        self,
        begin: Callable[[], Iterator[Any]],
        length: Callable[[], int],
        sampler: Any,
        on_epoch: Callable[[int], None],
    ) -> None:
        def listening(own: Any) -> Callable[[int], None]:
            def set_epoch(epoch: int) -> None:
                on_epoch(epoch)
                if own is not None:
                    own(epoch)

            return set_epoch

        self._begin, self._length = begin, length
        self._batches: Iterator[Any] | None = None
        self._listener = None
        if hasattr(sampler, "__dict__") and "set_epoch" not in vars(sampler):
            self._listener = Patch(sampler, "set_epoch", listening)
            self._listener.apply()

    def __next__(self) -> Any:
        return next(self._begun())

    def __len__(self) -> int:
        return self._length()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._begun(), name)

    def __del__(self) -> None:
        self._stop_listening()

    def _begun(self) -> Iterator[Any]:
        if self._batches is None:
            self._stop_listening()
            self._batches = self._begin()
        return self._batches

    def _stop_listening(self) -> None:
        listener, self._listener = self._listener, None
        if listener:
            listener.undo()
