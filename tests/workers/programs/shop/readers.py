"""Each function here is what a dataset's ``__getitem__`` might call."""

import dataclasses
import enum
import functools
import importlib
import threading
from collections import namedtuple
from os import environ

import torch

from shop import settings
from shop.settings import CONFIG, NOT_GIVEN

LEVEL = 1
REGISTRY = {"level": lambda: LEVEL}
CONNECTION = None


def own_global():
    return LEVEL


def through_a_helper():
    return [own_global() for _ in range(1)].pop()


def through_the_module():
    return settings.SCALE


def imported_inside():
    from .settings import SCALE

    return SCALE


def module_imported_inside():
    import shop.settings

    return shop.settings.SCALE


def imported_by_name():
    return importlib.import_module("shop.settings").SCALE


def computed_attribute():
    return getattr(settings, "scale".upper())


def computed_global():
    return globals()["level".upper()]


def from_the_registry():
    return REGISTRY["level"]()


def plain_decorator(function):
    return lambda: function()


def locking(function):
    lock, calls = threading.Lock(), (n for n in range(100))

    @functools.wraps(function)
    def wrapper():
        with lock:
            next(calls)
            return function()

    return wrapper


@plain_decorator
def decorated():
    return settings.SCALE


@locking
def decorated_with_a_lock():
    return settings.SCALE


@functools.lru_cache
def cached():
    return settings.SCALE


@torch.no_grad()
def decorated_by_a_library():
    return settings.SCALE


@functools.cache
def as_a_default(config=CONFIG):
    return config["size"]


class Tools:
    size = 1

    @staticmethod
    def static():
        return settings.SCALE

    @classmethod
    def of_the_class(cls):
        return cls.size

    @property
    def level(self):
        return LEVEL

    @functools.cached_property
    def scale(self):
        return settings.SCALE


class Disguised:
    __class__ = property(lambda self: Disguised)
    __name__ = property(lambda self: "int")

    def __call__(self):
        return LEVEL


class Sharper(Tools):
    size = 2


TOOLS = Tools()


class Store:
    """It cannot be pickled."""

    def __init__(self):
        self.ids, self.size = (n for n in [9]), 1

    def read(self):
        return next(self.ids), self.size, settings.OFFSET


STORE = Store()


def static_method():
    return Tools.static()


def class_method():
    return Tools.of_the_class()


def a_property():
    return TOOLS.level


def a_cached_property():
    return Tools().scale


def doubled():
    return settings.double(1)


def anything():
    return settings.ANYTHING


def guarded():
    with settings.LOCK:
        outer, inner = settings.GUARDED, settings.GUARDED["inner"]
        return (
            (next(outer["ids"]), outer["size"]),
            (next(inner["ids"]), inner["size"]),
            STORE.read(),
        )


class Colour(enum.Enum):
    RED = 1


Point = namedtuple("Point", "x")


@dataclasses.dataclass
class Options:
    name: object = NOT_GIVEN
    tags: list = dataclasses.field(default_factory=list)


def markers(ours=NOT_GIVEN, theirs=dataclasses.MISSING):
    options = Options()
    return [
        ours is NOT_GIVEN is settings.NOT_GIVEN is options.name,
        theirs is dataclasses.MISSING,
        environ is importlib.import_module("os").environ,
        Colour(1) is Colour.RED,
        options.tags == [] and Point(1)._replace(x=2) == (2,),
    ]


def make_counter():
    count = 0

    def add():
        nonlocal count
        count += 1

    return add, lambda: count


add_one, read_count = make_counter()


def connect(worker_id):
    global LEVEL
    LEVEL = 50
    add_one()


def after_connecting():
    return REGISTRY["level"](), read_count()


class One:
    def __init__(self, read):
        self.read, self.model_name = read, repr(settings.MODEL)

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.read()


class Reopening(One):
    def __setstate__(self, state):
        self.read = (settings.ROOT / "text").read_text


class Sharing(One):
    def __getitem__(self, index):
        return self.read is CONFIG is settings.CONFIG
