"""Requests on the session of fsspec's HTTP driver.

Its own methods hide a response's status and headers. Those tell whether the server kept to the
range, and whether the object is still the same, at no further round trip.
"""

import asyncio
from typing import Any

from tango_safeloader._hdf5.io.remote.credentials import public
from tango_safeloader._util.file_errors import HandleError

_SILENT_SECONDS = 20


def look(system: Any, url: str) -> tuple[int | None, str | None]:
    """The object's size, and its version tag."""
    try:
        return _request(system, url, None)[1:]
    except Exception as error:
        if getattr(error, "status", None) not in (400, 403, 405, 501):
            raise
    return read(system, url, 0, 1)[1:]  # A signed URL is good for one method only.


def read(system: Any, url: str, start: int, end: int) -> tuple[bytes, int | None, str | None]:
    """The bytes, and what ``look`` gives."""
    return _request(system, url, (start, end))


def _request(system: Any, url: str, span: tuple[int, int] | None) -> Any:
    return asyncio.run_coroutine_threadsafe(_exchange(system, url, span), system.loop).result()


async def _exchange(system: Any, url: str, span: tuple[int, int] | None) -> Any:
    import aiohttp

    options = {"allow_redirects": True, **system.kwargs}
    options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity"}
    if span:
        options["headers"]["Range"] = f"bytes={span[0]}-{span[1] - 1}"
    if "timeout" not in system.client_kwargs:
        patience = aiohttp.ClientTimeout(sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
        options.setdefault("timeout", patience)
    session, method = await system.set_session(), "GET" if span else "HEAD"
    async with session.request(method, system.encode_url(url), **options) as response:
        headers = response.headers
        tag, size = headers.get("ETag") or headers.get("Last-Modified"), response.content_length
        if span and response.status == 416:  # The object has become shorter.
            return b"", None, tag
        response.raise_for_status()
        if not span:
            return b"", size, tag
        given, _, total = headers.get("Content-Range", "").removeprefix("bytes ").partition("/")
        if response.status == 206 and given.startswith(f"{span[0]}-") and total.isdigit():
            return await response.read(), int(total), tag
        if response.status == 200 and span == (0, size):
            return await response.read(), size, tag
        raise HandleError(
            f"The server of {public(url)} does not give the ranges that are asked for, so the "
            "object cannot be read in parts. Download it."
        )
