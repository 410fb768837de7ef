"""Keeping what grants access to a URL out of ids, logs, errors and cached results.

All of those hold only a URL's *public* form. The whole URL and its ``storage_options`` stay in this
table, which goes to workers and ranks and nowhere else.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import xxhash

_URL = re.compile(r"(?:\w+::)*[A-Za-z][\w+.-]+://")
# A password may have a slash.
_USER = re.compile(r"(?<=://)(?:[^/?#]*|[^/?#:]*:(?!\d*/|:)[^?#]*?)@")
_QUERY = re.compile(r"(https?://[^?#]*|://[^?#]*(?=\?[\w.-]+=))\?((?:(?!::).)*)")
_SIGNING = (
    r"x-(amz|goog)-.*|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid"
    r"|(access_|auth_)?token|api_?key|password"
)
_SIGNING_OF_AZURE = r"sig|s[vestrp]|spr|srt|sip|sk[a-z]+"
"""The names of a query's parameters that change from one signing to the next."""
_SHORTEST_SECRET = 4


class Access(NamedTuple):
    """What fsspec needs to open one object."""

    url: str
    options: Mapping[str, Any]


table: dict[str, Access] = {}
"""By the public URL."""


def is_url(path: Any) -> bool:
    return isinstance(path, str) and bool(_URL.match(path))


def public(url: str) -> str:
    """Without its user and password. Of a query, only a digest of what chooses the object stays."""

    def without_query(match: re.Match[str]) -> str:
        pairs = [(each.split("=")[0].lower(), each) for each in match[2].split("&")]
        signing = f"{_SIGNING}|{_SIGNING_OF_AZURE}" if "sig" in dict(pairs) else _SIGNING
        kept = [each for name, each in pairs if not re.fullmatch(signing, name)]
        return match[1] + (f"#{xxhash.xxh3_64_hexdigest('&'.join(kept).encode())}" if kept else "")

    return _QUERY.sub(without_query, _USER.sub("", url))


def access_to(url: str) -> Access:
    """For a public URL. One that is not in the table has its driver's default credentials."""
    return table.get(url) or Access(url, {})


def without_secrets(text: object, access: Access) -> str:
    """For a library's error, which may quote anything that it was given."""
    shown = re.sub(r"\?[^\s'\"]*", "", _USER.sub("", str(text)))
    users = (part for user in _USER.findall(access.url) for part in user[:-1].split(":"))
    for secret in sorted({*_texts(access.options), *users}, key=len, reverse=True):
        shown = shown.replace(secret, "***") if len(secret) >= _SHORTEST_SECRET else shown
    return shown


def scrubbed(config: Any) -> Any:
    """A step's config as it may be stored."""
    if isinstance(config, Mapping):
        return {k: "***" if k == "storage_options" else scrubbed(v) for k, v in config.items()}
    if isinstance(config, (list, tuple)):
        return list(map(scrubbed, config))
    return public(config) if is_url(config) else config


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(each)
