"""A data step's id follows its transforms' code and state, and not their comments or layout."""

import importlib
import sys

import pytest

from tango_safeloader._steps.hdf5.hdf5_step import HDF5Step

SOURCE = """
import dataclasses, functools, logging, random, re
import numpy as np, torch
import ids_helpers
from tango.common import make_registrable

SCALE, WORDS, PATTERN = 2, {"a", "b", "c"}, re.compile("a+")
WEIGHTS, generator, log = torch.ones(3), np.random.default_rng(), logging.getLogger(__name__)
UNUSED = 1

@functools.cache
def helper(x):
    return x + 10

def plain(item, offset=3):
    if item is None or item["x"] is None:
        pass
    from ids_late import late
    log.debug(NOISE, MASKED, getattr(ids_helpers, NAME))
    log.debug(generator.random() + random.random())
    return [helper(v) * SCALE + ids_helpers.SHIFT + late() for v in (WEIGHTS, WORDS, PATTERN)]

@torch.no_grad()
def decorated(item):
    return plain(item)

@make_registrable("ids::registered", exist_ok=True)
def registered(item):
    return plain(item)

class Base:
    @staticmethod
    def inner(item):
        return plain(item)

@dataclasses.dataclass
class Scale(Base):
    factor: int = 5

    def __call__(self, item):
        return self.inner(item)

def make(inner):
    return lambda item: inner(item)

closure = make(plain)
NOISE, MASKED, NAME = np.random.default_rng(8), np.ma.array([1], mask=[0]), "other"

def both(item, others):
    return item
"""
FILES = {
    "ids_module": SOURCE,
    "ids_helpers": "SHIFT = 4; other = 11",
    "ids_late": "def late(): return 6",
}
FORMS = {
    "named": lambda module: "ids_module.plain",
    "closure": lambda module: "ids_module.closure",
    "decorated": lambda module: "ids_module.decorated",
    "registered": lambda module: {"type": "ids::registered"},
    "class": lambda module: {"type": "ids_module.Scale", "factor": 1},
    "list": lambda module: ["operator.length_hint", "ids_module.plain"],
    "argument": lambda module: {
        "type": "ids_module.both",
        "others": [{"type": "ids_module.plain"}],
    },
    "method": lambda module: module.Scale().__call__,
    "lambda": lambda module: lambda item: module.plain(item),
}
EDITS = [("x + 10", "x + 11"), ("* SCALE", "/ SCALE"), ("= 2,", "= 3,"), ("offset=3", "offset=4")]
EDITS += [
    ('"c"', '"d"'),
    ("a+", "a*"),
    ("ones", "zeros"),
    ("SHIFT = 4", "SHIFT = 5"),
    ("n 6", "n 7"),
]
EDITS += [("rng(8)", "rng(9)"), ("mask=[0]", "mask=[1]"), ("other = 11", "other = 12")]
LAYOUT = [
    (
        "def plain(item, offset=3):",
        '# Why.\n\n\ndef plain(\n    item,\n    offset=3,\n):\n    """What."""',
    ),
    (
        'item is None or item["x"] is None:\n        pass',
        "(\n item is None\n or item['x'] is None\n): pass",
    ),
    ("UNUSED = 1", "UNUSED = 2"),
]


@pytest.fixture
def id_after(rows_file, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def id_after(form, old="", new=""):
        assert any(old in text for text in FILES.values())
        for name, text in FILES.items():
            (tmp_path / f"{name}.py").write_text(text.replace(old, new))
            monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()
        transform = FORMS[form](importlib.import_module("ids_module"))
        return HDF5Step(path=str(rows_file), fields="x", transform=transform).unique_id

    yield id_after
    for name in FILES:
        sys.modules.pop(name, None)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_the_id_follows_all_code_and_values_that_are_reached(id_after, form):
    first = id_after(form)
    assert [edit for edit in EDITS if id_after(form, *edit) == first] == []
    assert [edit for edit in LAYOUT if id_after(form, *edit) != first] == []


class Holder:
    def __init__(self, held):
        self.held = held

    def apply(self, item):
        return item

    __call__ = apply


def test_the_id_follows_an_objects_state(rows_file):
    forms = [
        Holder(2).apply,
        Holder(3).apply,
        Holder(lambda: 1),
        Holder(lambda: 2),
        Holder(2).apply,
    ]
    ids = [HDF5Step(path=str(rows_file), fields="x", transform=each).unique_id for each in forms]
    assert len(set(ids)) == 4 and ids[0] == ids[-1]


@pytest.mark.slow
def test_the_id_is_the_same_in_every_process(project, rows_file):
    for name, text in FILES.items():
        project.write(f"{name}.py", text)
    program = f"""
        import tango, tango_safeloader
        for name in ("plain", "decorated", "Scale"):
            keys = dict(path={str(rows_file)!r}, fields="x", transform="ids_module." + name)
            print("id", tango.Step.by_name("safeloader::hdf5")(**keys).unique_id)
    """
    outputs = [project.python(program, env={"PYTHONHASHSEED": seed}) for seed in "12"]
    first, second = ([w for w in output.split() if w.startswith("HDF5Step")] for output in outputs)
    assert first == second and len(set(first)) == 3
