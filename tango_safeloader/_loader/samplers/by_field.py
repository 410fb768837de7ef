"""Samplers that go by one field of the samples: its value, or its length."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tango.integrations.torch import Sampler
from torch.utils.data import ConcatDataset, IterableDataset

from tango_safeloader._loader.columnar import columnar_source
from tango_safeloader._loader.contents import search
from tango_safeloader._loader.reading.failures import Failure
from tango_safeloader._loader.samplers.ordered import SeededShare, require_memory
from tango_safeloader._loader.samplers.share import RankShare, accelerate_deals_batches
from tango_safeloader._loader.seeds.seeding import Streams
from tango_safeloader._loader.wrappers import attributes_restored, describe_sample
from tango_safeloader._util.errors import InputError, did_you_mean
from tango_safeloader._util.inputs import Raw, flag, integer

_UNREADABLE: Any = object()


@Sampler.register("safeloader::balanced")
class BalancedSampler(SeededShare):
    """Draws each class equally often, and repeats no sample until its class has run out.

    :param field: The key in an item that holds its class, or the place in a tuple.
    :param num_samples: The draws in an epoch, over all ranks. By default, the dataset's length.
    :param labels: Each sample's class, in place of ``field``. No item is then read to find it.
    """

    def __init__(
        self,
        data_source: Any,
        field: Raw[str | int | None] = None,
        num_samples: Raw[int | str | None] = None,
        labels: Raw[Sequence[Any] | None] = None,
        seed: Raw[int | str | None] = None,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        total = self.check_arguments(field, num_samples, labels, seed)
        super().__init__(data_source, seed, num_replicas, rank)
        self._classes = _number_classes(_column(data_source, field, labels, "labels"), field)
        if total is not None:
            self._set_total(total)

    @staticmethod
    def check_arguments(
        field: Any = None, num_samples: Any = None, labels: Any = None, seed: Any = None, **_: Any
    ) -> int | None:
        _check_field(field, labels, "labels", seed)
        return None if num_samples is None else integer("num_samples", num_samples, 1)

    def _follow_length(self, samples: int) -> None:
        _require_same_length(self, "_classes", samples)

    def order(self, epoch: int, loader_seed: int | None, share: RankShare) -> np.ndarray:
        self._follow(share)
        require_memory(self, self.total_size)
        generator = self._generator("balanced", epoch, loader_seed)
        sizes = np.bincount(self._classes)
        mixed = generator.permutation(len(self._classes))
        by_class = mixed[np.argsort(self._classes[mixed], kind="stable")]
        # Classes take turns, so each rank's run of draws is balanced by itself.
        draws = np.arange(self.rank * self.num_samples, (self.rank + 1) * self.num_samples)
        round_number, turn = np.divmod(draws, len(sizes))
        classes = generator.permutation(len(sizes))[turn]
        own = by_class[(np.cumsum(sizes) - sizes)[classes] + round_number % sizes[classes]]
        return generator.permutation(own)


@Sampler.register("safeloader::bucket")
class BucketBatchSampler(SeededShare):
    """Shuffled batches of samples of similar length, with each sample once an epoch.

    :param field: The key in an item whose ``len`` counts, or the place in a tuple.
    :param batch_size: The most samples in a batch. Leave the loader's own unset.
    :param drop_last: Give only full batches.
    :param window: How many batches' samples are sorted together. More means less padding.
    :param lengths: Each sample's length, in place of ``field``. No item is then read to find it.

    >>> sorted(map(sorted, BucketBatchSampler(range(4), lengths=[1, 9, 2, 8], batch_size=2)))
    [[0, 2], [1, 3]]
    """

    _gives_batches = True

    def __init__(
        self,
        data_source: Any,
        field: Raw[str | int | None] = None,
        batch_size: Raw[int | str | None] = None,
        drop_last: Raw[bool | str] = False,
        window: Raw[int | str] = 100,
        lengths: Raw[Sequence[int] | None] = None,
        seed: Raw[int | str | None] = None,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        options = self.check_arguments(field, batch_size, drop_last, window, lengths, seed)
        super().__init__(data_source, seed, num_replicas, rank)
        self.batch_size, self.drop_last, self.window = options
        found = _column(data_source, field, lengths, "lengths")
        try:
            known = (
                found
                if type(found) is np.ndarray
                else [0 if n is _UNREADABLE else n for n in found]
            )
            self._lengths = np.asarray(known, np.int64).reshape(len(found))
        except (TypeError, ValueError):
            raise InputError("lengths must be one whole number for each sample.") from None

    @staticmethod
    def check_arguments(
        field: Any = None,
        batch_size: Any = None,
        drop_last: Any = False,
        window: Any = 100,
        lengths: Any = None,
        seed: Any = None,
        **_: Any,
    ) -> tuple[int, bool, int]:
        _check_field(field, lengths, "lengths", seed)
        size = integer("batch_size", batch_size, 1)
        return size, flag("drop_last", drop_last), integer("window", window, 1)

    def _follow_length(self, samples: int) -> None:
        _require_same_length(self, "_lengths", samples)

    def length(self, share: RankShare) -> int:
        self._follow(share)
        steps, rest = divmod(len(self._lengths), self.batch_size * self.num_replicas)
        return steps + bool(rest and not self.drop_last)

    def order(self, epoch: int, loader_seed: int | None, share: RankShare) -> np.ndarray:
        """This rank's batches, as an array of lists."""
        steps = self.length(share)
        generator, count = self._generator("bucket", epoch, loader_seed), steps * self.num_replicas
        mixed = generator.permutation(len(self._lengths))
        # Samples are repeated only if there are too few to give each rank's last batch one.
        total = count * self.batch_size if self.drop_last else max(len(mixed), count)
        mixed, numbers = np.resize(mixed, total), np.arange(count + 1)
        if self.num_replicas == 1 or not count:
            edges = np.minimum(numbers * min(self.batch_size, total), total)
        else:  # Some batches are one short, so that all ranks have as many.
            edges = numbers * total // count
        windows = np.repeat(numbers[:-1] // (self.window * self.num_replicas), np.diff(edges))
        ranked = mixed[np.lexsort((self._lengths[mixed], windows))].tolist()
        # At each step the ranks take neighbouring batches, so that none waits long for another.
        own = generator.permutation(steps) * self.num_replicas + self.rank
        if self.num_replicas == 1 and accelerate_deals_batches():
            own = own[np.argsort(own == count - 1, kind="stable")]  # Only its last may be short.
        bounds = zip(edges[own].tolist(), edges[own + 1].tolist(), strict=True)
        return np.fromiter((ranked[start:end] for start, end in bounds), object, len(own))


def _require_same_length(sampler: Any, column: str, samples: int) -> None:
    """``column`` names the attribute with a value for each sample, which is not set at first."""
    if (known := vars(sampler).get(column)) is not None and len(known) != samples:
        raise InputError(
            f"The dataset has {samples:,} samples, but had {len(known):,} when its "
            f"{type(sampler).__name__} was made. Make the sampler and the loader again."
        )


def _check_field(field: Any, given: Any, name: str, seed: Any) -> None:
    if (field is None) == (given is None):
        raise InputError(f"needs either field, the key to look at in each item, or {name}.")
    if field is not None and type(field) not in (str, int):
        raise InputError(f"field must be a key of the items, or a place in them; got {field!r}.")
    if seed is not None:
        integer("seed", seed)


def _column(dataset: Any, field: Any, given: Any, what: str) -> Any:
    """The ``what``, labels or lengths, of all samples."""
    if given is not None:
        if len(given) != len(dataset):
            raise InputError(f"{len(given):,} {what} were given for {len(dataset):,} samples.")
        return given.cpu().numpy() if isinstance(given, torch.Tensor) else given
    if type(dataset) is ConcatDataset:
        return [value for part in dataset.datasets for value in _column(part, field, None, what)]
    if isinstance(dataset, IterableDataset):
        raise InputError("needs a map-style dataset, and an IterableDataset has no indices.")
    if (source := columnar_source(dataset)) and source.dataset._fields_are_as_stored():
        try:
            return source.field_values(field) if what == "labels" else source.field_lengths(field)
        except (InputError, OSError):
            pass  # A transform may add the field, and damaged samples are told apart one by one.
    # Seeded, so that all ranks find the same even if items are random.
    streams = Streams(search({"dataset": dataset}).generators)
    with attributes_restored(dataset):
        return streams.call_and_restore(_read_column, dataset, field, what, streams)


def _read_column(dataset: Any, field: Any, what: str, streams: Streams) -> list[Any]:
    """A sample that cannot be read stays in the epoch, for the loader to name or to skip."""
    streams.seed(0)
    values, failure = [], None
    for index in range(len(dataset)):
        try:
            item = dataset[index]
        except Exception as error:
            if failure is None:
                event = f"The dataset failed at {describe_sample(dataset, index)}."
                failure = Failure(event, [index], error)
            values.append(_UNREADABLE)
            continue
        try:
            value = _field_of(item, field)
            values.append(_as_class(value) if what == "labels" else _length_of(value))
        except InputError as error:
            where = describe_sample(dataset, index)
            raise InputError(f"field {field!r} of the item at {where} {error.message}") from None
    if failure and all(value is _UNREADABLE for value in values):
        raise failure.exception()
    return values


def _field_of(item: Any, field: Any) -> Any:
    try:
        is_attribute = (
            isinstance(field, str) and not isinstance(item, Mapping) and hasattr(item, field)
        )
        return getattr(item, field) if is_attribute else item[field]
    except (LookupError, TypeError):
        if not isinstance(item, Mapping):
            raise InputError(f"is missing: the item is a {type(item).__name__}.") from None
        keys = [str(key) for key in item]
        raise InputError(f"is missing: the keys are {keys}.{did_you_mean(field, keys)}") from None


def _length_of(value: Any) -> int:
    try:
        return len(value)
    except TypeError:
        raise InputError(f"has no length: it is {value!r:.80}.") from None


def _as_class(value: Any) -> Any:
    if isinstance(value, (np.ndarray, np.generic, torch.Tensor, list, tuple)):
        values = value.reshape(-1).tolist() if hasattr(value, "reshape") else value
        if len(values) != 1:
            raise InputError(f"holds {len(values):,} values, and a class must be one.")
        value = values[0]
    if isinstance(value, float) and not value.is_integer():
        raise InputError(f"is {value}, and a class must be a whole number or a name.")
    if not isinstance(value, Hashable):
        raise InputError(f"is a {type(value).__name__}, and a class must be a number or a name.")
    return value


def _number_classes(labels: Any, field: Any) -> np.ndarray:
    """Each sample's class as 0, 1, 2 and so on, in the order in which the classes first appear."""
    if not len(labels):
        raise InputError("has no samples to draw from.")
    if type(labels) is np.ndarray and labels.dtype.kind in "biu" and labels.size == len(labels):
        _, firsts, classes = np.unique(labels.ravel(), return_index=True, return_inverse=True)
        return np.argsort(np.argsort(firsts))[classes]
    numbers: dict[Any, int] = {}
    classes = np.full(len(labels), -1)
    for index, label in enumerate(labels):
        try:
            if label is not _UNREADABLE:
                classes[index] = numbers.setdefault(_as_class(label), len(numbers))
        except InputError as error:
            name = "the label" if field is None else f"field {field!r}"
            raise InputError(f"{name} at index {index} {error.message}") from None
    classes[classes < 0] = np.bincount(classes[classes >= 0]).argmax()
    return classes
