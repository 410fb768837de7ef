"""Applying a transform to every sample of one split, in workers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from tango.common.tqdm import Tqdm
from torch.utils.data import BatchSampler, Dataset, IterableDataset

from tango_safeloader._dataset.dataset import HDF5Dataset
from tango_safeloader._loader.loader import SafeDataLoader
from tango_safeloader._loader.step_defaults import require_length
from tango_safeloader._steps.model.borrowing import own_values
from tango_safeloader._steps.storing.mapped_layout import ItemLayout
from tango_safeloader._steps.storing.packing import PackedValues, pack_items, size_of
from tango_safeloader._steps.storing.spool import Spool

# The batch size follows from the data alone, since a batch's random draws follow from its place.
_BATCH_BYTES = 1 << 20
_LARGEST_BATCH = 256
_FEWEST_BATCHES = 128  # So that few samples, each slow, still keep all workers busy.
_STREAMED_BATCH = 16


class MappedBatch(NamedTuple):
    """A record of the spool."""

    samples: int
    """Those that the transform has dropped count too."""
    values: dict[str, PackedValues]


@dataclass(eq=False)
class _Transformed(Dataset[Any]):
    """A dataset's transformed items. It is a dataset too, so that an error names the sample."""

    dataset: Any
    transform: Callable[[Any], Any]
    gives_copies: bool

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        item = self.dataset[index]
        return self.transform(item if self.gives_copies else own_values(item))


def spool_split(
    dataset: Any, transform: Callable[[Any], Any], spool: Spool, options: dict[str, Any], label: str
) -> ItemLayout:
    """Append what the spool still lacks. ``options`` are for the loaders."""
    layout, batches, samples, item_bytes = ItemLayout(), 0, 0, 0

    def take_in(batch: MappedBatch) -> None:
        nonlocal batches, samples, item_bytes
        layout.take_in(batch.values)
        item_bytes = item_bytes if batches else size_of(batch.values)
        batches, samples = batches + 1, samples + batch.samples

    def remaining() -> Iterator[MappedBatch]:
        if isinstance(dataset, IterableDataset):
            # Each worker reads the whole stream, and transforms its own batches.
            collate = partial(_pack, transform)
            loader: Any = SafeDataLoader(
                dataset, _STREAMED_BATCH, collate_fn=collate, shard=True, **options
            )
            yield from _from_batch(loader, batches)
            return
        make = partial(
            SafeDataLoader,
            _Transformed(dataset, transform, type(dataset) is HDF5Dataset),
            collate_fn=partial(_pack, None),
        )
        if len(dataset) and not batches:  # One sample comes first, to show how large they are.
            yield from make(batch_sampler=[[0]], **options | {"seed": ~options["seed"]})
        size = min(
            _BATCH_BYTES // (item_bytes or _BATCH_BYTES // 8), len(dataset) // _FEWEST_BATCHES
        )
        rest = BatchSampler(range(1, len(dataset)), max(1, min(size, _LARGEST_BATCH)), False)
        if samples < len(dataset):
            yield from _from_batch(make(batch_sampler=rest, **options), batches - 1)

    require_length(dataset)
    for batch in spool:
        take_in(MappedBatch(*batch))
    total = len(dataset) if hasattr(type(dataset), "__len__") else None
    with Tqdm.tqdm(desc=label, total=total, initial=samples, unit="sample") as bar:
        for batch in remaining():
            take_in(batch)
            spool.append(tuple(batch))
            bar.update(batch.samples)
    return layout


def _from_batch(loader: SafeDataLoader[Any], position: int) -> Iterator[MappedBatch]:
    if position:
        loader._resume_at(0, position)
    return iter(loader)


def _pack(transform: Callable[[Any], Any] | None, samples: list[Any]) -> MappedBatch:
    items = samples if transform is None else map(transform, own_values(samples))
    return MappedBatch(len(samples), pack_items([item for item in items if item is not None]))
