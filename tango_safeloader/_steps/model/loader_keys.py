"""A loader's keys, changed so that it reads each sample of a split once."""

import copy
from collections.abc import Mapping
from typing import Any

from tango.common import Params
from tango.common.lazy import Lazy
from tango.integrations.torch import Sampler
from torch.utils import data

from tango_safeloader._loader import components
from tango_safeloader._loader.samplers.by_field import BucketBatchSampler
from tango_safeloader._steps.arguments import is_pending, lazy_keys
from tango_safeloader._util.inputs import flag

_RANDOM = (data.RandomSampler, data.WeightedRandomSampler, data.DistributedSampler)
"""These draw from all rows, or split them among ranks. Our own samplers are of the third kind."""


def reading_each_once(
    lazy: Lazy[Any], is_partial: bool, has_training_keys: bool = False
) -> Lazy[Any]:
    """A sampler of the user's stays, since it may choose the rows.

    :param is_partial: Whether only some batches will be read, so that a random order must stay one.
    :param has_training_keys: If so, the sampler was meant for other rows.
    """
    keys, changed = _all_keys(lazy), copy.copy(lazy)
    changes = _changes(keys, has_training_keys) | ({"in_order": None} if "in_order" in keys else {})
    if is_partial and changes.keys() & {"sampler", "batch_sampler"}:
        changes |= {} if changes.get("batch_sampler") else {"shuffle": True}
    kept = lazy_keys(lazy) | changes
    removed = {key for key, value in changes.items() if value is None}
    changed._params = Params({key: value for key, value in kept.items() if key not in removed})
    changed._constructor_extras = {
        key: value for key, value in lazy._constructor_extras.items() if key not in changes
    }
    return changed


def misses_or_repeats_rows(lazy: Any) -> bool:
    """Whether ``reading_each_once`` changes what a loader gives."""
    return isinstance(lazy, Lazy) and bool(_changes(_all_keys(lazy), False))


def _all_keys(lazy: Lazy[Any]) -> dict[str, Any]:
    return lazy._constructor_extras | lazy_keys(lazy)


def _changes(keys: Mapping[str, Any], has_training_keys: bool) -> dict[str, Any]:
    """``None`` takes a key out."""
    changes: dict[str, Any] = {"drop_last": None} if _drops_last(keys) else {}
    if keys.get("sampler") is not None and (has_training_keys or _is_a(keys["sampler"], _RANDOM)):
        changes["sampler"] = None
    batcher: Any = keys.get("batch_sampler")
    if _is_a(batcher, BucketBatchSampler):  # It gives each sample once, and saves padding.
        if components.is_spec(batcher) and _drops_last(_keys_of(batcher)):
            changes["batch_sampler"] = _keys_of(batcher) | {"drop_last": False}
    elif _is_a(batcher, data.BatchSampler) and "batch_size" in (own := _keys_of(batcher)):
        if has_training_keys or _is_a(own.get("sampler"), _RANDOM):
            changes |= {"batch_sampler": None, "batch_size": own["batch_size"]}
        elif components.is_spec(batcher) and _drops_last(own):
            changes["batch_sampler"] = own | {"drop_last": False}
    return changes


def _drops_last(keys: Mapping[str, Any]) -> bool:
    value = keys.get("drop_last")
    return value is not None and (is_pending(value) or flag("drop_last", value))


def _keys_of(sampler: Any) -> dict[str, Any]:
    if isinstance(sampler, Lazy):
        return _all_keys(sampler)
    if components.is_spec(sampler):
        return lazy_keys(Lazy(Sampler, sampler))
    return vars(sampler)


def _is_a(sampler: Any, classes: Any) -> bool:
    """A sampler may be an object, a lazy one, or a config's keys."""
    cls = getattr(sampler, "_constructor", type(sampler))
    is_named = isinstance(sampler, Lazy) or components.is_spec(sampler)
    if is_named and isinstance(name := _keys_of(sampler).get("type"), str):
        cls = components.resolve_type(name, Sampler)
    return isinstance(cls, type) and issubclass(cls, classes)
