"""The names and modules that a piece of code uses, read from its bytecode without running it."""

import dis
import functools
import importlib.util
import itertools
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

_LOAD_VARIABLE = ("LOAD_GLOBAL", "LOAD_NAME")
_STORE = ("STORE_GLOBAL", "STORE_ATTR")
_USE_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")


class Import(NamedTuple):
    """One import statement."""

    module: str
    """As written, with the dots of a relative import."""
    names: tuple[str, ...]

    def absolute(self, package: str | None) -> str:
        with suppress(ImportError):
            return importlib.util.resolve_name(self.module, package)
        return self.module


class Uses(NamedTuple):
    """What a function uses, with the functions, classes and comprehensions inside it."""

    chains: tuple[tuple[str, ...], ...]
    """Each global, and the attributes then taken from it: ``("settings", "SCALE")``."""
    global_names: tuple[str, ...]
    """The globals that functions read, in order, with repeats. Step ids depend on this order."""
    imports: tuple[Import, ...]
    words: frozenset[str]
    """Every name and attribute, and every string that could be one."""
    assigned: frozenset[str]
    """The globals, attributes and constant keys that it sets."""


@functools.lru_cache(maxsize=8192)
def uses(code: types.CodeType) -> Uses:
    chains: list[list[str]] = []
    words: set[str] = set()
    assigned: set[str] = set()
    names, imported = [], []
    for block in blocks(code):
        steps = _instructions(block)
        imported += _imports(steps)
        words.update(block.co_names, (text for text in block.co_consts if type(text) is str))
        assigned.update(_assigned(steps))
        in_chain = False
        for instruction in steps:
            if instruction.opname in _LOAD_VARIABLE:
                chains.append([instruction.argval])
                names += [instruction.argval] * (instruction.opname == "LOAD_GLOBAL")
                in_chain = True
            elif in_chain := in_chain and instruction.opname in _USE_ATTRIBUTE:
                chains[-1].append(instruction.argval)
    distinct = tuple(dict.fromkeys(map(tuple, chains)))
    return Uses(distinct, tuple(names), tuple(imported), frozenset(words), frozenset(assigned))


def _assigned(steps: list[dis.Instruction]) -> Iterator[str]:
    for before, step in itertools.pairwise(steps):
        if step.opname in _STORE:
            yield step.argval
        elif step.opname == "STORE_SUBSCR" and before.opname == "LOAD_CONST":
            yield str(before.argval)


def imports(block: types.CodeType) -> list[Import]:
    """The import statements of one block, without those of the functions that it defines."""
    return _imports(_instructions(block))


def _imports(steps: list[dis.Instruction]) -> list[Import]:
    # The two instructions before an import load its number of dots, and its names.
    return [
        Import("." * dots.argval + step.argval, names.argval or ())
        for dots, names, step in zip(steps, steps[1:], steps[2:], strict=False)
        if step.opname == "IMPORT_NAME"
    ]


def blocks(code: types.CodeType) -> Iterator[types.CodeType]:
    """``code`` and all the code that is defined inside it."""
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from blocks(constant)


def _instructions(block: types.CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(block) if step.opname != "EXTENDED_ARG"]
