"""A payload on its way to new processes: written once, then mapped by each."""

import gc
import sys
from collections.abc import Sequence
from typing import Any

from tango_safeloader._pickling import payload
from tango_safeloader._pickling.check.checker import problems_in
from tango_safeloader._pickling.check.problems import Cures
from tango_safeloader._pickling.project import state
from tango_safeloader._util.errors import UnpicklableError, WorkerError
from tango_safeloader._util.shared_memory import Segment, padded
from tango_safeloader._workers.start.clean.environment import Environment

# Anything larger stays out of spawn's pipe, where a child that died would leave the parent blocked.
_INLINE = 1 << 14


class SharedPickle:
    """A large one lies in shared memory, where all who load it share its arrays."""

    cures = Cures.LAZY_OR_FORK
    for_child = True
    """False if it goes to another machine, and so must hold all its bytes itself."""
    _buffers: Sequence[bytearray] = ()

    def __init__(self, objects: dict[str, Any], step: str | None = None) -> None:
        """``objects`` are keyed by the names that an error should call them."""
        try:
            packed = self._dump(objects)
        except WorkerError:
            raise
        except Exception as error:
            raise with_culprits_named(error, objects, step, self.cures) from None
        self.classes = packed.classes
        self._attachments = packed.attachments
        self._head: bytes | None = packed.head
        self._segment: Segment | None = None
        self._spans: list[tuple[int, int]] = []
        if not self.for_child:
            self._buffers = list(map(bytearray, packed.buffers))
        elif packed.buffers or len(packed.head) > _INLINE:
            self._write([memoryview(packed.head), *packed.buffers])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name.startswith("_")}

    def unpack(self) -> tuple[dict[str, Any], list[type]]:
        """The objects, and this process's copies of the classes that came by value."""
        if self._segment is None:
            return payload.load(self._head, self._buffers, self._attachments)
        # A private map: workers share its pages until one of them writes to an array.
        memory = memoryview(self._segment.map(private=True))
        self._segment.close()
        head, *buffers = (memory[start:end] for start, end in self._spans)
        return payload.load(head, buffers, self._attachments)

    def _dump(self, objects: dict[str, Any]) -> payload.Payload:
        return payload.dump(objects)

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


class _ByValuePickle(SharedPickle):
    """One for another machine."""

    for_child = False


class ParentState(SharedPickle):
    """The objects, with what a fork would give them: variables, imports and settings."""

    def __init__(self, objects: dict[str, Any], step: str | None, for_rank: bool = False) -> None:
        self.for_rank = for_rank
        if for_rank:
            self.cures = Cures.LAZY
        super().__init__(objects, step)

    def unpack(self) -> tuple[dict[str, Any], list[type]]:
        environment, imports = self._setup.unpack()[0].values()
        environment.apply_before_imports()
        collecting = gc.isenabled()
        gc.disable()  # While loading, it would go through a large dataset again and again.
        try:
            imports.run()
            objects, classes = super().unpack()
        finally:
            if collecting:
                gc.enable()
        environment.apply_after_imports()
        for cls in classes:  # The main script is not run, so plain pickle would not find its own.
            if cls.__module__ == "__main__":
                vars(sys.modules["__main__"]).setdefault(cls.__name__, cls)
        return objects, classes

    def _dump(self, objects: dict[str, Any]) -> payload.Payload:
        pickler = payload.pickled(objects, state.StatePickler, self.for_child)
        imports, read = pickler.reach.imports, pickler.reach.switches
        self.libraries = list(imports.libraries)
        environment = Environment.capture(self.libraries, read, self.for_rank)
        pickle_of = SharedPickle if self.for_child else _ByValuePickle
        self._setup = pickle_of({"environment": environment, "imports": imports})
        return pickler.payload()


class StateForOtherMachines(ParentState):
    """For ranks that are no children of this process. Plain ``pickle`` can send it."""

    for_child = False


def with_culprits_named(
    error: Exception, objects: dict[str, Any], step: str | None, cures: Cures, **wording: str
) -> Exception:
    """An error that names every object at fault, in place of pickle's, which names none."""
    problems = []
    for name, obj in objects.items():
        problems += problems_in(obj, name, cures)
    return UnpicklableError.listing(problems, step, **wording) if problems else error
