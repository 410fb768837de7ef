"""A payload on its way to new processes: written once, then mapped by each."""

from dataclasses import dataclass
from typing import Any

from tango_safeloader.errors import UnpicklableError, WorkerError
from tango_safeloader.pickling import payload
from tango_safeloader.pickling.checker import check
from tango_safeloader.storage.shared_memory import Segment, padded

# Anything larger stays out of spawn's pipe, where a child that died would leave the parent blocked.
_INLINE = 1 << 14


class SharedPickle:
    def __init__(self, objects: dict[str, Any], step: str | None = None) -> None:
        """``objects`` are keyed by the names that an error should call them."""
        try:
            packed = payload.dump(objects)
        except Exception as error:
            raise with_culprits_named(error, objects, step) from None
        self.classes = packed.classes
        self._attachments = packed.attachments
        self._head: bytes | None = packed.head
        self._segment: Segment | None = None
        self._spans: list[tuple[int, int]] = []
        if packed.buffers or len(packed.head) > _INLINE:
            self._write([memoryview(packed.head), *packed.buffers])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "classes": []}

    def unpack(self) -> tuple[dict[str, Any], list[type]]:
        if self._segment is None:
            return payload.load(self._head, [], self._attachments)
        # A private map: workers share its pages until one of them writes to an array.
        memory = memoryview(self._segment.map(private=True))
        self._segment.close()
        head, *buffers = (memory[start:end] for start, end in self._spans)
        return payload.load(head, buffers, self._attachments)

    def _write(self, parts: list[memoryview]) -> None:
        self._head, self._segment = None, Segment()
        try:
            with open(self._segment.fd, "wb", closefd=False) as file:
                for part in parts:
                    file.seek(padded(file.tell()))
                    self._spans.append((file.tell(), file.tell() + len(part)))
                    file.write(part)
        except OSError as error:
            self._segment.close()
            message = f"No room for the {sum(map(len, parts)):,} bytes that workers need: {error}"
            raise WorkerError(message) from None


def with_culprits_named(
    error: Exception, objects: dict[str, Any], step: str | None, **wording: str
) -> Exception:
    """An error that names every object at fault, in place of pickle's, which names none."""
    problems = []
    for name, obj in objects.items():
        problems += check(obj.function if type(obj) is WorkerInit else obj, name).problems
    return UnpicklableError.listing(problems, step, **wording) if problems else error


class RankArgument:
    """Becomes the object that it holds, in a process that ``multiprocessing`` itself starts."""

    def __init__(self, name: str, obj: Any, step: str) -> None:
        self._shared_pickle = SharedPickle({name: obj}, step)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack_one, (self._shared_pickle,)


def _unpack_one(shared_pickle: SharedPickle) -> Any:
    (obj,) = shared_pickle.unpack()[0].values()
    return obj


@dataclass
class WorkerInit:
    """The user's ``worker_init_fn``, run after one of ours. Errors name only the user's."""

    ours: Any
    function: Any

    def __call__(self, worker_id: int) -> None:
        self.ours()
        if self.function is not None:
            self.function(worker_id)
