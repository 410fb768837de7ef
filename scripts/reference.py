"""Write the manual's reference pages from the docstrings: ``python scripts/reference.py``.

They are kept in git, so that they can be read without building the site.
"""

import inspect
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click
from tango import Step
from tango.common import Registrable

import tango_safeloader as package
from tango_safeloader._cli.main import main as command_line

FOLDER = Path(__file__).resolve().parents[1] / "docs" / "reference"

_NOTE = "<!-- Written from the docstrings by scripts/reference.py. -->"
_PARAMETER = re.compile(r"^:param (\w+): (.*(?:\n    .*)*)\n?", re.M)
_STEPS = ("hdf5", "train", "eval", "predict", "map")
_MEMBERS = {
    "SafeLoaderStep": ("dataloader",),
    "SafeDataLoader": ("set_epoch", "state_dict", "load_state_dict", "skipped", "waited_seconds"),
    "HDF5Dataset": ("split", "close"),
}
_STEPS_BEGIN = """\
All but the first also take [`num_workers` and `worker_options`](python.md#safeloaderstep). In them,
a loader with no `type` is a [`SafeDataLoader`](python.md#safedataloader). Numbers and flags may be
text, as `std.extVar` gives them.

A function, such as a `transform`, `collate_fn` or `worker_init_fn`, is written `'module.name'`. In
`{ type: 'module.name', scale: 2 }`, the other keys go to a function on each call, and to a class
once. A loader's `generator` is a seed. [Samples, fields and splits](data.md) has the rules of the
first step."""
_PYTHON_BEGINS = """\
These names, all in `tango_safeloader`, are the public API. The samplers follow the loader's seed
and epoch, and give each rank its own share, unless they are given `seed`, `num_replicas` and
`rank`. They read an `HDF5Dataset`'s `field` by itself, and any other dataset's items once."""
_COMMANDS_BEGIN = """\
Each reads a config as `tango run` does. `check` and `profile` also take the options of `inspect`
from `-i` on. `check` builds each model and reads a first batch, but runs no step except
`safeloader::hdf5`. Only `run` stores a result."""


def pages() -> dict[str, str]:
    parts = {
        "steps.md": ("# Steps", _NOTE, _STEPS_BEGIN, *_steps()),
        "python.md": ("# Python", _NOTE, _PYTHON_BEGINS, *_names()),
        "commands.md": ("# Commands", _NOTE, _COMMANDS_BEGIN, *_commands()),
    }
    return {name: "\n\n".join(filter(None, each)) + "\n" for name, each in parts.items()}


def _steps() -> Iterator[str]:
    for name in _STEPS:
        step: Any = Step.by_name(f"safeloader::{name}")
        keys = _parameters(step)
        if name == "hdf5":
            shared = _parameters(package.HDF5Dataset) | _parameters(package.HDF5Dataset.split)
            keys = {"path": "", **shared, **keys}
            del keys["paths"]
        yield from (f"## `safeloader::{name}`", _prose(step), _table(keys, step.run, "Key"))


def _names() -> Iterator[str]:
    for name in sorted(package.__all__, key=lambda name: (name not in _MEMBERS, name.lower())):
        value = getattr(package, name)
        yield from (f"## `{name}`", _prose(value), _name_in_configs(value))
        if value is package.HDF5Dataset:
            yield "It takes `paths`, and [the step's keys](steps.md#safeloaderhdf5) for reading."
        else:
            yield _table(_parameters(value), value, "Argument")
        members = {each: getattr(value, each) for each in _MEMBERS.get(name, ())}
        yield "\n".join(
            f"- `{_call(*each)}`: {_one_line(_prose(each[1]))}" for each in members.items()
        )
        if example := re.search(r"^>>> .*", inspect.getdoc(value) or "", re.M | re.S):
            yield f"```pycon\n{example[0]}\n```"


def _commands() -> Iterator[str]:
    seen: set[tuple[Any, ...]] = set()
    for name in ("inspect", "check", "profile", "run"):
        command, rows = command_line.commands[name], []
        for option in command.params if name != "run" else ():
            if isinstance(option, click.Option):
                flags = ", ".join(f"`{flag}`" for flag in option.opts)
                if (flags, option.help) not in seen:
                    rows.append(f"| {flags} | {option.help} |")
                seen.add((flags, option.help))
        yield from (f"## `tango-safeloader {name}`", inspect.cleandoc(command.help or ""))
        yield "\n".join(["| Option | Meaning |", "|---|---|", *rows]) if rows else ""


def _prose(value: Any) -> str:
    text = (inspect.getdoc(value) or "").partition("\n>>> ")[0]
    return _PARAMETER.sub("", text).replace("``", "`").strip()


def _one_line(text: str) -> str:
    return " ".join(text.replace("``", "`").split())


def _parameters(value: Any) -> dict[str, str]:
    return {name: _one_line(text) for name, text in _PARAMETER.findall(inspect.getdoc(value) or "")}


def _table(meanings: Mapping[str, str], function: Any, heading: str) -> str:
    if not meanings:
        return ""
    known = inspect.signature(function.__init__ if inspect.isclass(function) else function)
    rows = [f"| {heading} | Meaning | Default |", "|---|---|---|"]
    for name, meaning in meanings.items():
        default = getattr(known.parameters.get(name), "default", None)
        is_unset = default in (None, (), inspect.Parameter.empty)
        rows.append(f"| `{name}` | {meaning} | {'' if is_unset else f'`{json.dumps(default)}`'} |")
    return "\n".join(rows)


def _name_in_configs(value: Any) -> str:
    tables = Registrable._registry.values()
    names = [name for table in tables for name, entry in table.items() if entry[0] is value]
    return f"In a config, its `type` is `'{names[0]}'`." if names else ""


def _call(name: str, member: Any) -> str:
    if isinstance(member, property):
        return name
    parameters = list(inspect.signature(member).parameters.values())[1:]
    bare = [each.replace(annotation=each.empty, default=each.empty) for each in parameters]
    return f"{name}{inspect.Signature(bare)}"


if __name__ == "__main__":
    for page, text in pages().items():
        (FOLDER / page).write_text(text, encoding="utf-8")
