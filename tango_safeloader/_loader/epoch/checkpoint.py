"""A loader's ``state_dict``: what is in it, and whether it fits the loader that is given it."""

import collections
import copy
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tango_safeloader._loader.epoch.epoch import Epoch
from tango_safeloader._loader.epoch.indexed import IndexedEpoch
from tango_safeloader._loader.epoch.order import Order
from tango_safeloader._loader.epoch.streamed import StreamedEpoch
from tango_safeloader._loader.plan import PassPlan
from tango_safeloader._loader.reading.stream_reader import is_stateful
from tango_safeloader._loader.samplers.ordered import Shard, Shuffle, row_sampler
from tango_safeloader._util.errors import InputError
from tango_safeloader._util.machine import rank_and_world_size

State = dict[str, Any]

_FORMAT = "tango_safeloader 1"
_HEADER = ("format", "layout", "epoch", "position", "started", "set_epoch", "rank", "seeds")


def new_epoch(plan: PassPlan, number: int, state: State | None = None) -> Epoch:
    """The pass of that number, which goes on from ``state`` if that was saved within it."""
    epoch = StreamedEpoch(plan, number) if plan.is_stream else IndexedEpoch(plan, number)
    if state and state["started"]:
        epoch.load(state)
    elif state and isinstance(epoch, StreamedEpoch):
        epoch.may_be_at_end = "dataset" in state
    return epoch


def save(epoch: Epoch, started: bool, set_epoch: int | None) -> State:
    """``set_epoch`` is the number that the dataset's method of that name last got."""
    plan = epoch.plan
    state = {
        "format": _FORMAT,
        "layout": _layout(plan),
        "epoch": epoch.number,
        "position": epoch.position,
        "started": started,
        "set_epoch": set_epoch,
        "rank": rank_and_world_size()[0],
        "seeds": _seeds(plan),
        **epoch.save(started),
    }
    if is_stateful(plan.dataset) and not (plan.is_stream and started):
        state["dataset"] = copy.deepcopy(plan.dataset.state_dict())
    return state


def at_position(plan: PassPlan, next_epoch: int, epoch: int, position: int) -> State:
    """A state that holds only a position. The sampler is run through the epochs before it."""
    if not (plan.is_stream or Order(plan, epoch).is_ours):
        for earlier in range(next_epoch, epoch):  # A sampler may remember its passes.
            collections.deque(Order(plan, earlier).batches(0), 0)
    state = save(new_epoch(plan, epoch), False, None) | {"position": position, "started": True}
    state = {key: state[key] for key in _HEADER}
    if plan.is_stream and plan.shard:  # Its readers pass over batches without collating them.
        count = plan.num_workers or 1
        readers = [{"batches": len(range(first, position, count))} for first in range(count)]
        state |= {"readers": readers, "first_reader": position % count}
    return state


def checked(plan: PassPlan, state: Any) -> State:
    """A copy of the parts of ``state`` that apply to this loader on this rank."""
    if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
        raise InputError(
            "load_state_dict needs what SafeDataLoader.state_dict() gave, in this version or an "
            f"earlier one; got {str(state)[:80]!r}."
        )
    if missing := [key for key in _HEADER if key not in state]:
        raise InputError(f"The loader's state is damaged: it has no {missing[0]!r}.")
    layout, saved = _layout(plan), state["layout"]
    changed = {
        key: layout.get(key) for key in {**layout, **saved} if saved.get(key) != layout.get(key)
    }
    if changed and state["started"]:
        then = ", ".join(f"{key} {saved.get(key)}" for key in changed)
        now = ", ".join(f"{key} {value}" for key, value in changed.items())
        raise InputError(
            f"This state was saved within an epoch, with {then}, and this loader has {now}, so its "
            "batches are not the same. Leave the state out, and start the next epoch with "
            f"set_epoch({state['epoch'] + 1})."
        )
    header = {key: state[key] for key in _HEADER}
    if state["rank"] != (rank := rank_and_world_size()[0]):  # Lightning gives rank 0's to all.
        return copy.deepcopy(header) | {"rank": rank, "seeds": _seeds(plan)}
    return copy.deepcopy(header if changed else dict(state))


def leave_sampler_as_saved(plan: PassPlan, state: State) -> None:
    """For a state whose epoch will not be finished: put the sampler as that epoch had left it."""
    if not plan.is_stream:
        epoch = new_epoch(plan, state["epoch"], {**state, "last": None})  # Its order may differ.
        epoch.start()
        epoch.next_task(0)


def own_sampler(plan: PassPlan) -> Shuffle | Shard | None:
    """The sampler, if the loader made it, so that its seed is a part of the state."""
    sampler = row_sampler(plan.index_sampler)
    return sampler if type(sampler) in (Shuffle, Shard) else None


def _seeds(plan: PassPlan) -> list[int | None]:
    return [plan.seed, getattr(own_sampler(plan), "seed", None)]


def _layout(plan: PassPlan) -> dict[str, Any]:
    """What must stay the same for a position to mean the same batch."""
    layout = {
        "world size": rank_and_world_size()[1],
        "batch_size": getattr(plan.index_sampler, "batch_size", None),
    }
    if plan.is_stream:
        return layout | {"num_workers": plan.num_workers} | ({"shard": True} if plan.shard else {})
    with suppress(TypeError, NotImplementedError):
        layout["dataset length"] = len(plan.dataset)
    return layout | {"sampler": type(row_sampler(plan.index_sampler)).__name__}
