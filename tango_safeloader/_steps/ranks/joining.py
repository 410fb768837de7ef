"""How the processes that torchrun has started find rank 0, and show that they see the workspace."""

import json
import os
import secrets
import socket
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch.distributed as dist

from tango_safeloader._steps.ranks.team import RankLost, Team, receive, send
from tango_safeloader._util.errors import InputError

_KEY = "tango_safeloader/invitation"
_SECONDS_TO_JOIN = 600
_SECONDS_TO_APPEAR = 10  # For a new file on a network file system.
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
# The kernel ends a connection to a machine that has not answered for about two minutes.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 9}


def join(workspace: Path) -> Team:
    """Rank 0 puts a secret in its workspace, which each other rank must read from its own."""
    store, rank, size = next(dist.rendezvous("env://"))
    local = (int(os.environ[name]) for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    address = os.environ["MASTER_ADDR"]
    if rank:
        connections = [_call(store, address, rank, workspace)]
    else:
        connections = _invite(store, address, size, workspace)
    return Team(rank, size, connections, *local, address)  # type: ignore[call-arg, arg-type]


def _invite(store: Any, address: str, size: int, workspace: Path) -> list[Connection]:
    secret, path = secrets.token_hex(), workspace / f".ranks-{secrets.token_hex(8)}"
    family = socket.getaddrinfo(address, None, type=socket.SOCK_STREAM)[0][0]
    host = address if address in _LOOPBACK else ""
    joined: dict[int, tuple[Connection, dict[str, Any]]] = {}
    path.touch(0o600)
    try:
        path.write_text(secret, "ascii")
        with socket.create_server((host, 0), family=family, backlog=size) as server:
            server.settimeout(_SECONDS_TO_JOIN)
            store.set(_KEY, json.dumps([server.getsockname()[1], path.name]))
            while len(joined) < size - 1:
                connection = _as_connection(server.accept()[0])
                with suppress(OSError, EOFError, ValueError, KeyError, TypeError):  # A stranger.
                    if connection.poll(_SECONDS_TO_APPEAR):
                        hello = json.loads(connection.recv_bytes(1 << 16))
                        if hello["rank"] in range(1, size):
                            joined[hello["rank"]] = connection, hello
    except TimeoutError:
        missing = sorted({*range(1, size)} - joined.keys())
        raise InputError(f"The ranks {missing} did not reach rank 0 at {address}.") from None
    finally:
        store.delete_key(_KEY)  # torchrun keeps its store when it starts the ranks again.
        path.unlink()
    blind = [hello for _, hello in joined.values() if hello.get("secret") != secret]
    refusal = blind and (
        f"All machines must see one workspace, but rank {blind[0]['rank']} on "
        f"{blind[0].get('host')} does not find what rank 0 wrote to {workspace} in "
        f"{blind[0].get('workspace')}. Give -w a folder on a file system that they share."
    )
    for connection, _ in joined.values():
        send(connection, refusal)
    if refusal:
        raise InputError(refusal)
    return [joined[rank][0] for rank in range(1, size)]


def _call(store: Any, address: str, rank: int, workspace: Path) -> Connection:
    deadline = time.monotonic() + _SECONDS_TO_JOIN
    while True:  # An invitation may be left over from ranks that were killed as they joined.
        port, name = json.loads(store.get(_KEY))
        secret = _read_when_there(workspace / name)
        try:
            connection = _as_connection(socket.create_connection((address, port), 60))
            hello = {"rank": rank, "secret": secret, "host": socket.gethostname()}
            connection.send_bytes(json.dumps(hello | {"workspace": str(workspace)}).encode())
            if refusal := receive(connection):
                raise InputError(refusal)
            return connection
        except (OSError, RankLost) as error:
            if time.monotonic() > deadline:
                raise InputError(f"Rank {rank} cannot reach {address}:{port}: {error}") from None
            time.sleep(1)


def _read_when_there(path: Path) -> str | None:
    for _ in range(_SECONDS_TO_APPEAR):
        with suppress(OSError):
            os.listdir(path.parent)  # This makes NFS look again for a name that it did not find.
            return path.read_text("ascii")
        time.sleep(1)
    return None


def _as_connection(link: socket.socket) -> Connection:
    link.setblocking(True)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return Connection(link.detach())
