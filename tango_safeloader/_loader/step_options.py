"""A loader's options within a step: its own, and the step's for those that it leaves unset."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from tango_safeloader._loader.plan import PREFETCH
from tango_safeloader._loader.step_defaults import StepDefaults
from tango_safeloader._util.errors import SafeLoaderWarning


def present_options(
    loader: DataLoader[Any], given: Mapping[str, Any], own_context: Any
) -> dict[str, Any]:
    """The arguments that a loader was ``given``, and over them what has been set on it since."""
    options = dict(given)
    options["persistent_workers"] = options["persistent_workers"] or None
    for name in (
        "collate_fn",
        "worker_init_fn",
        "generator",
        "in_order",
        "skip_errors",
        "shard",
    ):
        options[name] = getattr(loader, name, True)  # torch has had in_order since 2.6.
    for name in ("sampler", "batch_sampler"):  # As built, since they may have state by now.
        options[name] = None if options[name] is None else getattr(loader, name)
    if options["batch_sampler"] is None and loader.batch_sampler is not None:
        options |= _options_of_batching(loader.batch_sampler, loader.sampler)
    # What has its default value, and was not given, is for the step to decide.
    for name in ("num_workers", "pin_memory", "seed", "verify"):
        value = getattr(loader, name)
        if value or name == "seed" or options.get(name) is not None:
            options[name] = value
    changed = {
        "fast_hdf5": not getattr(loader, "fast_hdf5", True) or "fast_hdf5" in options,
        "timeout": loader.timeout,
        "prefetch_factor": loader.prefetch_factor not in (None, PREFETCH),
        "multiprocessing_context": loader.multiprocessing_context not in (None, own_context),
    }
    options |= {name: getattr(loader, name) for name in changed if changed[name]}
    return options | ({"start_method": None} if changed["multiprocessing_context"] else {})


def take_from_step(options: dict[str, Any], step: StepDefaults) -> None:
    """Fill in the options that are ``None``."""
    step.note_dataset(options["dataset"])
    defaults = dict(step.worker_options)
    if options["multiprocessing_context"] is not None:
        defaults.pop("start_method", None)
    if not isinstance(options["dataset"], IterableDataset):
        defaults["num_workers"] = step.num_workers
        if step.splits_rows and options["sampler"] is options["batch_sampler"] is None:
            defaults["shard"] = True
    else:  # Its batches depend on these two, which are in no step's id.
        defaults.pop("persistent_workers", None)
    if "num_workers" not in defaults and step.num_workers and options["num_workers"] is None:
        warnings.warn(
            f'step "{step.step}": an IterableDataset does not take the step\'s num_workers, since '
            "its batches depend on the count. Set num_workers on its loader.",
            SafeLoaderWarning,
            stacklevel=3,
        )
    if options["seed"] is None:
        defaults["seed"] = step.next_seed()
    options.update({name: value for name, value in defaults.items() if options[name] is None})


def _options_of_batching(batcher: Any, sampler: Any) -> dict[str, Any]:
    """torch forbids setting a loader's batch size or sampler, so people change its batcher."""
    if type(batcher) is not BatchSampler:
        unset = {"batch_size": 1, "shuffle": None, "sampler": None, "drop_last": False}
        return {"batch_sampler": batcher, **unset}
    swapped = {} if batcher.sampler is sampler else {"sampler": batcher.sampler, "shuffle": None}
    return {"batch_size": batcher.batch_size, "drop_last": batcher.drop_last, **swapped}
