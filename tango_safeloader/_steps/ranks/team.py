"""The ranks of one step, as each of them sees the others."""

import heapq
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch

from tango_safeloader._util.errors import WorkerError

T = TypeVar("T")


class RankLost(WorkerError):
    """Another rank has ended. The cause is with that one."""


@dataclass
class Team:
    """Rank 0 has a connection to each other rank, and they have only the one to it.

    This is not ``torch.distributed``, whose process group would change how loaders and users'
    streams split their data. A training engine makes that group for itself.
    """

    rank: int = 0
    size: int = 1
    connections: Sequence[Connection] = ()
    local_rank: int = 0
    local_size: int = 1
    address: str = "127.0.0.1"
    """That of rank 0's machine."""

    @property
    def device(self) -> torch.device:
        """A GPU of this rank's own, if the machine has one for each of its ranks."""
        if not torch.cuda.is_available() or torch.cuda.device_count() < self.local_size:
            return torch.device("cpu")
        alone = self.size == 1
        return torch.device("cuda", torch.cuda.current_device() if alone else self.local_rank)

    def agree(self, value: Any, combine: Callable[[list[Any]], T]) -> T:
        """What ``combine`` makes of all ranks' values. Every rank must call it."""
        if self.rank:
            send(self.connections[0], value)
            return receive(self.connections[0])
        result = combine([value, *map(receive, self.connections)])
        for connection in self.connections:
            send(connection, result)
        return result

    def from_first(self, value: T) -> T:
        """Rank 0's value."""
        return self.agree(None if self.rank else value, lambda values: values[0])

    def wait_for_all(self) -> None:
        self.from_first(None)

    def merged(self, items: Iterable[T], key: Callable[[T], int]) -> Iterator[T]:
        """On rank 0, all ranks' items in the order of their keys. The others send, and get none."""
        if not self.rank:
            yield from heapq.merge(items, *map(_arrivals, self.connections), key=key)
            return
        for item in items:
            send(self.connections[0], item)
        send(self.connections[0], None)


def send(connection: Connection, value: Any) -> None:
    # Not Connection.send, which would pass tensors through one machine's shared memory.
    data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    try:
        connection.send_bytes(data)
    except OSError:
        raise RankLost("Another rank has ended.") from None


def receive(connection: Connection) -> Any:
    try:
        data = connection.recv_bytes()
    except (EOFError, OSError):
        raise RankLost("Another rank has ended.") from None
    return pickle.loads(data)


def _arrivals(connection: Connection) -> Iterator[Any]:
    while (item := receive(connection)) is not None:
        yield item
