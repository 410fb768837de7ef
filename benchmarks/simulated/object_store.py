"""A server on loopback that gives a folder's files by range, as HTTP or as a bucket of S3."""

import asyncio
import ctypes
import multiprocessing
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

_DATE = "2020-01-01T00:00:00Z"


class Controls(ctypes.Structure):
    """In shared memory: what the server has counted, and how it is to misbehave."""

    _fields_ = [
        (name, ctypes.c_long)
        for name in (
            *("bytes", "reads", "most_at_once"),
            *("failures_to_come", "silences_to_come", "ignores_ranges", "hides_version"),
        )
    ]


class _Connection(asyncio.Protocol):
    waiting = 0

    def __init__(self, folder: Path, delay: float, password: str, controls: Any) -> None:
        self._folder, self._delay, self._password = folder, delay, password
        self._controls, self._received = controls, b""

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        *requests, self._received = (self._received + data).split(b"\r\n\r\n")
        for request in requests:
            if self._controls.silences_to_come:
                self._controls.silences_to_come -= 1
                continue
            _Connection.waiting += 1
            self._controls.most_at_once = max(self._controls.most_at_once, _Connection.waiting)
            asyncio.get_running_loop().call_later(self._delay, self._reply, request.decode())

    def _reply(self, request: str) -> None:
        _Connection.waiting -= 1
        status, headers, body = self._answer(request)
        lines = [
            f"{key}: {value}" for key, value in {"Content-Length": len(body), **headers}.items()
        ]
        head = "\r\n".join([f"HTTP/1.1 {status} -", *lines, "", ""]).encode()
        self._transport.write(head if request.startswith("HEAD") else head + body)

    def _answer(self, request: str) -> tuple[int, dict[str, Any], bytes]:
        method, target = request.split()[:2]
        controls, url = self._controls, urlsplit(target)
        path = self._folder / unquote(url.path).replace("..", "").lstrip("/")
        if controls.failures_to_come:
            controls.failures_to_come -= 1
            return 503, {}, b""
        if self._password not in request:
            return 403, {}, b""
        if path.is_dir():
            return 200, {}, _listing(path, parse_qs(url.query))
        if not path.is_file():
            return 404, {}, b""
        size = path.stat().st_size
        headers: dict[str, Any] = {} if controls.hides_version else {"ETag": _tag(path)}
        if method == "HEAD":
            return 200, headers | {"Content-Length": size}, b""
        start, end, status = 0, size, 200
        if (
            asked := re.search(r"(?i)range: bytes=(\d+)-(\d+)", request)
        ) and not controls.ignores_ranges:
            start, end, status = int(asked[1]), min(int(asked[2]) + 1, size), 206
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        controls.reads, controls.bytes = controls.reads + 1, controls.bytes + end - start
        with open(path, "rb", buffering=0) as file:
            file.seek(start)
            return status, headers, file.read(max(0, end - start))


def _tag(path: Path) -> str:
    return f'"{path.stat().st_mtime_ns}"'


def _listing(folder: Path, query: dict[str, list[str]]) -> bytes:
    files = sorted(folder.iterdir())
    if "list-type" not in query:
        return "".join(f'<a href="{file.name}">{file.name}</a>\n' for file in files).encode()
    entries = "".join(
        f"<Contents><Key>{file.name}</Key><Size>{file.stat().st_size}</Size>"
        f"<ETag>{_tag(file)}</ETag><LastModified>{_DATE}</LastModified></Contents>"
        for file in files
        if file.name.startswith(query.get("prefix", [""])[0])
    )
    return (
        f"<ListBucketResult><IsTruncated>false</IsTruncated>{entries}</ListBucketResult>".encode()
    )


def _serve(listener: socket.socket, *settings: Any) -> None:
    loop = asyncio.new_event_loop()
    starting = loop.create_server(lambda: _Connection(*settings), sock=listener, backlog=1024)
    loop.run_until_complete(starting)
    loop.run_forever()


@contextmanager
def served(folder: Path, delay: float = 0, password: str = "") -> Iterator[tuple[str, Any]]:
    """The server's URL and its ``Controls``. It refuses a request without ``password`` in it."""
    fork = multiprocessing.get_context("fork")
    controls = fork.RawValue(Controls)
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        server = fork.Process(target=_serve, args=(listener, folder, delay, password, controls))
        server.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        yield url, controls
    finally:
        server.kill()
        server.join()
