"""Our workers for torch's own ``DataLoader``, if it has a context of ours or of a step's."""

import functools
from typing import Any

from torch.utils.data import DataLoader

from tango_safeloader._loader.epoch.checkpoint import new_epoch
from tango_safeloader._loader.plan import PassPlan
from tango_safeloader._loader.running.passes import Passes
from tango_safeloader._loader.step_defaults import has_torchs_iterator
from tango_safeloader._util.patch import Patch
from tango_safeloader._workers.start.context import SafeContext


def serve_plain_loaders() -> None:
    """For good. A loader with any other context, or with none outside a step, is left to torch."""
    Patch(DataLoader, "__iter__", _with_our_workers).apply()


def _with_our_workers(stock: Any) -> Any:
    @functools.wraps(stock)
    def __iter__(loader: DataLoader[Any]) -> Any:
        context = loader.multiprocessing_context
        is_ours = loader.num_workers and isinstance(context, SafeContext)
        passes: Any = loader._iterator
        if not (is_ours and has_torchs_iterator(loader)):
            if isinstance(passes, Passes):  # It was last read in a step.
                loader._iterator = None
            return stock(loader)
        if not isinstance(passes, Passes):
            passes = loader._iterator = Passes()  # type: ignore[assignment]
        plan = PassPlan.of(loader, context, is_plain=True, fast_hdf5=context.fast_hdf5)
        return passes.begin(new_epoch(plan, 0), lambda: len(plan.index_sampler))

    return __iter__
