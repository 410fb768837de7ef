"""What ``profile`` and ``inspect`` load: a title and a loader's options, from a file or config."""

import collections
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

import h5py
from tango.common.dataset_dict import DatasetDictBase
from tango.step import Step

from tango_safeloader._dataset.dataset import HDF5Dataset
from tango_safeloader._dataset.files.lookup import opened
from tango_safeloader._dataset.files.paths import file_proxies, path_shown
from tango_safeloader._steps.arguments import is_lazy_loader, is_pending, leaves, loader_config
from tango_safeloader._steps.config_graph import Config, ConfigStep
from tango_safeloader._steps.hdf5.hdf5_step import HDF5Step
from tango_safeloader._steps.known_results import Results
from tango_safeloader._steps.validation import is_dataset, plan_step, split_names
from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import refuse_unknown

Subject = tuple[str, dict[str, Any]]

_DEFAULT_LOADER = {"batch_size": 64, "shuffle": True}
_MOST_SPLITS = 4  # More sibling groups than this are not splits, whatever their names.


def from_file(source: str, fields: Sequence[Any], layout: Mapping[str, Any]) -> Subject:
    """``layout`` has ``HDF5Dataset``'s keys ``groups``, ``window``, ``stride`` and ``crop``."""
    dataset = HDF5Dataset(source, fields or _main_fields(file_proxies(source)[0], layout), **layout)
    return repr(dataset), {"dataset": dataset, **_DEFAULT_LOADER}


def _main_fields(proxy: Any, layout: Mapping[str, Any]) -> list[str]:
    """The datasets of the length that holds the most bytes, or all for whole sources."""
    found: dict[str, tuple[int, int]] = {}

    def note(name: str, obj: Any) -> None:
        if isinstance(obj, h5py.Dataset) and obj.shape:
            found[name] = len(obj), obj.nbytes

    path = path_shown(proxy)
    with opened(proxy) as file:
        groups = layout.get("groups")
        (_first_group(file, groups[0]) if groups else file).visititems(note)
    if not found:
        raise InputError(f"{path} has no dataset with rows.")
    if not groups:
        _refuse_repeated_groups(path, {name: size for name, (_, size) in found.items()})
    if layout.get("window") == "all":
        return list(found)
    by_length: collections.Counter[int] = collections.Counter()
    for length, size in found.values():
        by_length[length] += size
    return [name for name, (length, _) in found.items() if length == by_length.most_common(1)[0][0]]


def _first_group(file: h5py.File, pattern: str) -> h5py.Group:
    def matching(name: str) -> h5py.Group | None:
        matches = PurePosixPath("/", name).match(f"/{pattern.strip('/')}")
        return file[name] if matches and isinstance(file[name], h5py.Group) else None

    group = file[pattern] if pattern in file else file.visit(matching)
    if not isinstance(group, h5py.Group):
        raise InputError(f"No group of the file matches --groups {pattern!r}.")
    return group


def _refuse_repeated_groups(path: str, sizes: Mapping[str, int]) -> None:
    """Episodes or samples, one in each group, would be taken for the fields of a table."""
    # For each parent and name within, the groups that hold that name, and its size in each.
    alike: dict[Any, dict[str, int]] = collections.defaultdict(dict)
    for name, size in sizes.items():
        parts = name.split("/")
        for depth in range(len(parts) - 1):
            alike[tuple(parts[:depth]), tuple(parts[depth + 1 :])][parts[depth]] = size
    repeated: dict[tuple[str, ...], collections.Counter[str]] = {}
    for (parent, _), groups in alike.items():
        numbered = len(groups) > 1 and len({re.sub(r"\d+", "", name) for name in groups}) == 1
        if numbered or len(groups) > _MOST_SPLITS:
            repeated.setdefault(parent, collections.Counter()).update(groups)
    for parent in sorted(repeated, key=len):
        if 2 * repeated[parent].total() > sum(sizes.values()):
            stems = {re.split(r"\d", name)[0] for name in repeated[parent]}
            glob = "/".join((*parent, f"{stems.pop()}*" if len(stems) == 1 else "*"))
            raise InputError(
                f"{path} has {len(repeated[parent]):,} groups that are alike. Say what a sample "
                f"is: --groups '{glob}' for each row of each group, with --window N for N rows or "
                "--window all for a whole group. Or name the datasets of one table with --field."
            )


def from_config(config: Config, wanted: str | None) -> Subject:
    """The wanted step's loader, or else the first whose dataset can be had."""
    if wanted is not None:
        refuse_unknown([wanted], [step.name for step in config.steps], "step")
    steps = [step for step in config.steps if wanted in (None, step.name)]
    missing: list[Step[Any]] = []
    results = config.results
    for step in [step for step in steps if _lazy_loaders(step)] or steps[::-1]:
        if step.error is not None:
            raise InputError(step.error)
        loads = bool(step.keys or _lazy_loaders(step))
        if loads and (subject := _of_arguments(step, results)):
            return subject
        missing += results.missing([v for k, v in step.step.kwargs.items() if k != "model"])
        # An uncached step is run for its result only if it is likely just to open some data.
        opens_data = not loads and (wanted or type(step.step) is HDF5Step)
        if not _lazy_loaders(step) and (opens_data or step.step.cache_results):
            if subject := _of_result(step, results):
                return subject
            missing += results.missing(step.step)
    if errors := [step.error for step in config.steps if step.error is not None]:
        raise InputError(errors[0])
    if not missing:
        raise InputError("Found no dataset. Name the step that makes one with --step.")
    name = missing[0].name
    raise InputError(
        f'The dataset needs the step "{name}", which has no result yet. Run `tango run CONFIG -s '
        f"{name} -w WORKSPACE`, then give this command the same -w."
    )


def _lazy_loaders(step: ConfigStep) -> dict[str, Any]:
    return {path: value for path, value in leaves(step.step.kwargs) if is_lazy_loader(value)}


def _of_arguments(step: ConfigStep, results: Results) -> Subject | None:
    arguments = step.arguments(results, but=["model"])
    path, lazy = next(((p, v) for p, v in leaves(arguments) if is_lazy_loader(v)), ("", None))
    datasets = plan_step(arguments, step.keys).datasets() or {
        name: value for name, value in arguments.items() if _is_torch_dataset(value)
    }
    if is_pending(lazy) or not datasets:
        return None
    split = next(iter(split_names(arguments)), "train")
    name = max(datasets, key=lambda name: name.endswith(f"[{split!r}]"))
    options = loader_config(lazy, safe_by_default=True)[1] if lazy else _DEFAULT_LOADER
    defaults = {**step.keys.worker_options, "seed": 0} if step.keys else {}
    title = f'step "{step.name}": {path or "a loader"} over {name}'
    return title, {**defaults, **options, "dataset": datasets[name]}


def _of_result(step: ConfigStep, results: Results) -> Subject | None:
    dataset, name = results.fill_in(step.step, step.step), "its result"
    if isinstance(dataset, DatasetDictBase) and len(dataset):
        split = "train" if "train" in dataset else next(iter(dataset))
        dataset, name = dataset[split], f"its split {split!r}"
    elif not _is_torch_dataset(dataset):
        return None
    return f'step "{step.name}": a loader over {name}', {**_DEFAULT_LOADER, "dataset": dataset}


def _is_torch_dataset(value: Any) -> bool:
    """Without a type or a name to go by, anything with items counts, but plain data."""
    return is_dataset(value) and not isinstance(value, (str, bytes, list, tuple, Mapping))
