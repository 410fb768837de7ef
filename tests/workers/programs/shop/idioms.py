"""Ways to keep settings that are not a plain global."""

import dataclasses
import functools
import multiprocessing
import threading
import types

import numpy as np

from shop import settings

PLUGINS = []
OPTIONS = {"size": 1, "log_file": None}
CONNECTION = {"ready": False}
EPOCH = multiprocessing.get_context("fork").Value("i", 1)


@functools.cache
def cached():
    return types.SimpleNamespace(size=1)


@functools.cache
def generator():
    return np.random.default_rng()


def singleton(cls):
    instances = {}

    @functools.wraps(cls)
    def get():
        return instances.setdefault(cls, cls())

    return get


@singleton
class Single:
    size = 1


class Local(threading.local):
    size = 1


LOCAL = Local()


def local():
    return LOCAL


@dataclasses.dataclass
class Record:
    size: int = dataclasses.field(default_factory=lambda: settings.SCALE)


def connected():
    if not CONNECTION["ready"]:
        CONNECTION.update(ready=True, rows=(n for n in [7, 8]))
    return next(CONNECTION["rows"])
