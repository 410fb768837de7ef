"""A loader's ``state_dict``: what is in it, and whether it fits the loader that is given it."""

import collections
import copy
import sys
import traceback
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch.utils.data import IterableDataset

from tango_safeloader._loader.epoch.indexed import IndexedEpoch
from tango_safeloader._loader.epoch.order import Order
from tango_safeloader._loader.epoch.sampler_state import is_stateful
from tango_safeloader._loader.epoch.streamed import StreamedEpoch
from tango_safeloader._loader.samplers.ordered import Shard, Shuffle, row_sampler
from tango_safeloader._util.errors import InputError
from tango_safeloader._util.machine import rank_and_world_size

_FORMAT = "tango_safeloader 1"
_LIGHTNING_CALLERS = [
    f"{package}.utilities.combined_loader" for package in ("lightning.pytorch", "pytorch_lightning")
]
_HEADER = ("format", "layout", "epoch", "position", "started", "set_epoch", "rank", "seeds")


def new_epoch(loader: Any, number: int, as_arrays: bool = False) -> IndexedEpoch | StreamedEpoch:
    if isinstance(loader.dataset, IterableDataset):
        return StreamedEpoch(loader, number)
    return IndexedEpoch(loader, number, as_arrays)


def save(loader: Any, at: IndexedEpoch | StreamedEpoch | int, set_epoch: int | None) -> Any:
    """``at`` is a pass, or the next one's number. ``set_epoch`` is what the dataset last got."""
    epoch, started = (new_epoch(loader, at), False) if isinstance(at, int) else (at, True)
    state = {
        "format": _FORMAT,
        "layout": _layout(loader),
        "epoch": epoch.number,
        "position": epoch.position,
        "started": started,
        "set_epoch": set_epoch,
        "rank": rank_and_world_size()[0],
        "seeds": _seeds(loader),
        **epoch.save(started),
    }
    if isinstance(epoch, IndexedEpoch) and is_stateful(loader.dataset):
        state["dataset"] = copy.deepcopy(loader.dataset.state_dict())
    return state


def lightning_has_ended(loader: Any, epoch: IndexedEpoch | StreamedEpoch) -> bool:
    """Whether Lightning is asking for the state, and has taken this pass's last batch.

    It stops by ``len()``, so the pass never finishes, and it would take the empty pass that
    torchdata's protocol then gives for the whole of the next epoch.
    """
    callers = (
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    if any(caller in _LIGHTNING_CALLERS for caller in callers):
        with suppress(TypeError, NotImplementedError):
            return epoch.position >= len(loader) and not epoch.owed
    return False


def at_position(loader: Any, epoch: int, position: int) -> dict[str, Any]:
    """Move a new loader on to that epoch, and give a state that holds only the position in it."""
    if not (isinstance(loader.dataset, IterableDataset) or Order(loader, epoch).is_ours):
        for earlier in range(loader._epoch, epoch):  # A sampler may remember its passes.
            collections.deque(Order(loader, earlier).batches(0), 0)
    loader._epoch = epoch
    state = save(loader, epoch, None) | {"position": position, "started": True}
    return {key: state[key] for key in _HEADER}


def checked(loader: Any, state: Any) -> dict[str, Any]:
    """A copy of the parts of ``state`` that apply to this loader on this rank."""
    if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
        raise InputError(
            "load_state_dict needs what SafeDataLoader.state_dict() gave, in this version or an "
            f"earlier one; got {str(state)[:80]!r}."
        )
    if missing := [key for key in _HEADER if key not in state]:
        raise InputError(f"The loader's state is damaged: it has no {missing[0]!r}.")
    changed = {key: now for key, now in _layout(loader).items() if state["layout"].get(key) != now}
    if changed and state["started"]:
        then = ", ".join(f"{key} {state['layout'].get(key)}" for key in changed)
        now = ", ".join(f"{key} {value}" for key, value in changed.items())
        raise InputError(
            f"This state was saved within an epoch, with {then}, and this loader has {now}, so its "
            "batches are not the same. Leave the state out, and start the next epoch with "
            f"set_epoch({state['epoch'] + 1})."
        )
    header = {key: state[key] for key in _HEADER}
    if state["rank"] != (rank := rank_and_world_size()[0]):  # Lightning gives rank 0's to all.
        return copy.deepcopy(header) | {"rank": rank, "seeds": _seeds(loader)}
    return copy.deepcopy(header if changed else dict(state))


def leave_loaded_epoch(loader: Any, next_epoch: int) -> None:
    """If a loaded epoch is not the one to go on, leave the sampler as that epoch had left it."""
    state = loader._loaded
    if state and state["started"] and state["epoch"] != next_epoch:
        del loader._loaded
        if isinstance(epoch := new_epoch(loader, state["epoch"]), IndexedEpoch):
            epoch.load(state, started=True)
            next(iter(epoch), None)


def take_seeds(loader: Any, state: Mapping[str, Any]) -> None:
    """The saved run goes on, whatever seed the loader was made with."""
    seed, sampler_seed = state["seeds"]
    if seed is not None or state["started"]:
        loader.seed = seed
        sampler = _own_sampler(loader)
        if sampler is not None and type(sampler).__name__ == state["layout"].get("sampler"):
            sampler.seed = sampler_seed


def _seeds(loader: Any) -> list[int | None]:
    return [loader.seed, getattr(_own_sampler(loader), "seed", None)]


def _own_sampler(loader: Any) -> Shuffle | Shard | None:
    sampler = row_sampler(loader._index_sampler)
    return sampler if type(sampler) in (Shuffle, Shard) else None


def _layout(loader: Any) -> dict[str, Any]:
    """What must stay the same for a position to mean the same batch."""
    layout = {
        "world size": rank_and_world_size()[1],
        "batch_size": getattr(loader._index_sampler, "batch_size", None),
    }
    if isinstance(loader.dataset, IterableDataset):
        return layout | {"num_workers": loader.num_workers}
    with suppress(TypeError, NotImplementedError):
        layout["dataset length"] = len(loader.dataset)
    return layout | {"sampler": type(row_sampler(loader._index_sampler)).__name__}
