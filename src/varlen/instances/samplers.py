"""Batch samplers: which instances go together."""

import contextlib
import itertools
import random
import warnings
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from varlen.data.loader.engine import permutation, plan_padded
from varlen.instances.columns import Ids
from varlen.instances.errors import ConfigurationError
from varlen.instances.fields.values import MetadataField
from varlen.instances.instance import Instance
from varlen.instances.subclassing import Registrable, overrides
from varlen.instances.table import Table

_GUESS_FROM = 16  # instances


def random_seed() -> int:
    """A seed that `random.seed` decides, as it decides AllenNLP's order."""
    return random.getrandbits(63)


def at_least(least: int, **values: int | None) -> None:
    for name, value in values.items():
        if value is not None and not isinstance(value, int | np.integer):
            raise TypeError(f"{name} must be an integer, got {value!r}")
        if value is not None and value < least:
            raise ValueError(f"{name} must be at least {least}, got {value}")


class BatchSampler(Registrable):
    """Groups instances. A subclass writes `get_batch_indices` and `get_num_batches`."""

    def get_batch_indices(self, instances: Sequence[Instance]) -> Iterable[list[int]]:
        raise NotImplementedError(f"{type(self).__name__} must define get_batch_indices()")

    def get_num_batches(self, instances: Sequence[Instance]) -> int:
        # A TypeError, which is how `list(loader)` learns that there is no length.
        raise TypeError(f"{type(self).__name__} must define get_num_batches() to have a length")

    def get_batch_size(self) -> int | None:
        """The number of instances in a batch, if that is fixed."""
        return None


class PlainSampler(BatchSampler):
    """What a loader does without a sampler."""

    def __init__(self, batch_size: int, shuffle: bool, drop_last: bool) -> None:
        at_least(1, batch_size=batch_size)
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.drop_last = drop_last

    def get_batch_indices(self, instances: Sequence[Instance]) -> Iterator[list[int]]:
        return (ids.tolist() for ids in self._plan(Table(instances), random_seed(), 0))

    def get_num_batches(self, instances: Sequence[Instance]) -> int:
        full, rest = divmod(len(instances), self.batch_size)
        return full + (rest > 0 and not self.drop_last)

    def get_batch_size(self) -> int | None:
        return self.batch_size

    def _plan(self, table: Table, seed: int, window: int) -> list[Ids]:
        count, size = len(table.instances), self.batch_size
        order = permutation(count, seed, window) if self.shuffle else np.arange(count)
        batches = self.get_num_batches(table.instances)
        return [order[start : start + size] for start in range(0, batches * size, size)]


@BatchSampler.register("bucket")
class BucketBatchSampler(PlainSampler):
    """Batches of `batch_size` instances of about the same length, which need little padding.

    Instances are sorted by the lengths of the fields `sorting_keys` (by default the longest
    field), each times a random factor within `1 ± padding_noise`. `shuffle=False` turns the noise
    off too, and gives the shortest batch first.

    >>> MultiProcessDataLoader(reader, path, batch_sampler=BucketBatchSampler(32, ["words"]))
    """

    def __init__(
        self,
        batch_size: int,
        sorting_keys: list[str] | None = None,
        padding_noise: float = 0.1,
        drop_last: bool = False,
        shuffle: bool = True,
    ) -> None:
        super().__init__(batch_size, shuffle, drop_last)
        if not 0 <= padding_noise <= 1:
            raise ValueError(f"padding_noise must lie from 0 to 1, got {padding_noise}")
        self.sorting_keys = [sorting_keys] if isinstance(sorting_keys, str) else sorting_keys
        self.padding_noise = padding_noise if shuffle else 0.0

    def _guess_sorting_keys(self, instances: Iterable[Instance]) -> None:
        longest: dict[str, int] = {}
        for instance in itertools.islice(instances, _GUESS_FROM):
            for name, field in instance.fields.items():
                if not isinstance(field, MetadataField):  # never padded, however long
                    with contextlib.suppress(NotImplementedError):
                        longest[name] = max(len(field), longest.get(name, 0))
        if not longest:
            raise ConfigurationError("no field has a length to sort by; give sorting_keys")
        self.sorting_keys = [max(longest, key=longest.__getitem__)]

    def _plan(self, table: Table, seed: int, window: int) -> list[Ids]:
        if not table.instances:
            return []
        if not self.sorting_keys:
            self._guess_sorting_keys(table.instances)
        keys = [table.lengths(name) for name in self.sorting_keys or ()]
        lengths, max_tokens = self._sizes(keys)
        # The planner's sort is stable, so an earlier sort by the other keys breaks its ties.
        rows = np.lexsort(keys[::-1]) if len(keys) > 1 else np.arange(len(lengths))
        order, bounds = plan_padded(
            lengths[rows],
            batch_size=self.get_batch_size(),
            max_tokens=max_tokens,
            shuffle=self.shuffle,
            drop_last=self.drop_last,
            noise=self.padding_noise,
            seed=seed,
            epoch=window,
        )
        order = rows[order]
        return [order[start:stop] for start, stop in itertools.pairwise(bounds.tolist())]

    def _sizes(self, keys: list[Ids]) -> tuple[Ids, int | None]:
        """The lengths to plan by, and the bound on a batch's slots."""
        return keys[0], None


@BatchSampler.register("max_tokens_sampler")
class MaxTokensBatchSampler(BucketBatchSampler):
    """Batches of similar lengths, with at most `max_tokens` slots each, padding included.

    An instance's length is the greatest among its `sorting_keys`. One that is longer than
    `max_tokens` gets a batch of its own, with a warning.

    >>> MultiProcessDataLoader(reader, path, batch_sampler=MaxTokensBatchSampler(4096))
    """

    def __init__(
        self, max_tokens: int, sorting_keys: list[str] | None = None, padding_noise: float = 0.1
    ) -> None:
        at_least(1, max_tokens=max_tokens)
        super().__init__(max_tokens, sorting_keys, padding_noise)
        self.max_tokens = max_tokens

    def get_num_batches(self, instances: Sequence[Instance]) -> int:
        """With noise, the count varies a little. A loader's `len` is exact."""
        return len(self._plan(Table(instances), 0, 0))

    def get_batch_size(self) -> None:
        return None

    def _sizes(self, keys: list[Ids]) -> tuple[Ids, int | None]:
        lengths = np.maximum.reduce(keys)
        if lengths.max() > self.max_tokens:
            warnings.warn(
                f"instances longer than max_tokens={self.max_tokens} get a batch each",
                stacklevel=2,
            )
        return lengths, self.max_tokens


def plan(sampler: BatchSampler, table: Table, seed: int, window: int) -> list[Ids]:
    """The rows of each batch. Only our own samplers can follow a seed."""
    if isinstance(sampler, PlainSampler) and not overrides(sampler, "get_batch_indices"):
        return sampler._plan(table, seed, window)
    batches = [np.fromiter(ids, np.int64) for ids in sampler.get_batch_indices(table.instances)]
    count = len(table.instances)
    for ids in batches:
        if ids.size == 0 or not 0 <= ids.min() <= ids.max() < count:
            raise ValueError(
                f"{type(sampler).__name__} gave the batch {ids.tolist()!r:.200}, "
                f"but a batch needs one or more indices from 0 to {count - 1}"
            )
    return batches
