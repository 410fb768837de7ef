"""Pointing the datasets in a cached result at the files of the project as it is now.

A step's id leaves paths out, so a copied or moved project finds its cached results. The paths that
those hold are the old ones.
"""

import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tango.format import DillFormatIterator
from tango.step import Step
from tango.step_caches import LocalStepCache
from tango.workspaces import LocalWorkspace

from tango_safeloader._dataset import provenance
from tango_safeloader._handles.proxy import is_proxy, proxy_for, unwrap
from tango_safeloader._handles.recipe import Recipe
from tango_safeloader._hdf5.io.identity import DigestBudget, Stamp, for_cache
from tango_safeloader._util.errors import HandleError
from tango_safeloader._util.patch import Patch


class FileSource:
    """A step that makes datasets, and can say where their files are."""

    def _recipes_when_read(self, split: str) -> list[Recipe] | None:
        """The files that the config named when it was read, unless they come from another step."""
        raise NotImplementedError

    def _paths_in(self, workspace: LocalWorkspace, split: str) -> list[str]:
        """The files that the steps upstream name."""
        raise NotImplementedError


def within(cache: Any, path: Any) -> Any:
    """A path into some workspace's folder of a step, moved to that step's folder in this cache."""
    if isinstance(path, (list, tuple)):
        return [within(cache, entry) for entry in path]
    if isinstance(cache, LocalStepCache) and isinstance(path, (str, os.PathLike)):
        parts = Path(path).parts
        for at in reversed(range(1, len(parts))):
            if parts[at - 1] == cache.dir.name and _is_step_folder(cache.dir / parts[at]):
                return str(cache.dir.absolute().joinpath(*parts[at:]))
    return path


def _is_step_folder(folder: Path) -> bool:
    return (folder / LocalStepCache.METADATA_FILE_NAME).is_file()


class _Access:
    """One write or read of a step's result. ``step`` may also be a ``StepInfo``, with no config."""

    def __init__(self, cache: LocalStepCache, step: Any) -> None:
        self._cache, self._step = cache, step

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        token = provenance.step_cache.set(self)
        try:
            return function(*args)
        finally:
            provenance.step_cache.reset(token)

    @functools.cached_property
    def sources(self) -> dict[str, FileSource]:
        steps = self._step.recursive_dependencies if isinstance(self._step, Step) else ()
        return {step.unique_id: step for step in steps if isinstance(step, FileSource)}

    def files_now(self, stored: list[Any], made_by: provenance.MadeBy | None) -> list[Any]:
        recipes = [file._proxy_slot.recipe for file in stored]
        if any(len(recipe.files) != 1 for recipe in recipes):  # Not one ordinary file on disk.
            return stored
        paths = [within(self._cache, recipe.files[0].path) for recipe in recipes]
        if made_by and (source := self.sources.get(made_by[0])):
            if current := source._recipes_when_read(made_by[1]):
                return list(map(proxy_for, current))  # The step's id vouches for their content.
            if (folder := self._cache.dir.parent).joinpath("settings.json").is_file():
                paths = source._paths_in(LocalWorkspace(folder), made_by[1])
        if len(paths) != len(stored):
            raise HandleError(
                f"A cached result has a dataset of {len(stored):,} files, but the config now names "
                f"{len(paths):,}, starting with {paths[0]}. Run the step that stored it again."
            )
        return list(map(self._at, stored, paths))

    def _at(self, file: Any, path: str) -> Any:
        """A proxy for a file at its new place, which is still checked against the stored stamp."""
        recipe = file._proxy_slot.recipe
        stamp = recipe.files[0]
        if path == stamp.path or not os.path.isfile(path):
            return file
        stamp = replace(stamp, path=path)
        if Path(path).is_relative_to(self._cache.dir.absolute()):
            # Copying changes a file's time, and the id in this one's path stands for its content.
            stamp = replace(Stamp.of(path, hdf5=True).stored(), size=stamp.size)
        return proxy_for(replace(recipe, files=(stamp,)))


def _reading(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def read(cache: LocalStepCache, step: Any) -> Any:
        access = _Access(cache, step)
        result = access.call(stock, cache, step)
        if type(result) is DillFormatIterator and access.sources:  # It unpickles as it goes.
            return _each(access, result)
        return result

    return read


def _each(access: _Access, items: Iterator[Any]) -> Iterator[Any]:
    end = object()
    while (item := access.call(next, items, end)) is not end:
        yield item


def _writing(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def write(cache: LocalStepCache, step: Any, value: Any) -> None:
        if is_proxy(value) and hasattr(type(value), "__next__"):
            unwrap(value)  # Until lazy() has opened it, Tango would take it for an iterator.
        token = for_cache.set(DigestBudget())
        try:
            _Access(cache, step).call(stock, cache, step, value)
        finally:
            for_cache.reset(token)

    return write


Patch(LocalStepCache, "__getitem__", _reading).apply()
Patch(LocalStepCache, "__setitem__", _writing).apply()
