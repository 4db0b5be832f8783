"""Users' readers, and how ranks and workers share out what they read."""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist

from varlen.instances.instance import Instance
from varlen.instances.subclassing import Registrable

T = TypeVar("T")
PathOrStr = os.PathLike[str] | str
DatasetReaderInput = PathOrStr | list[PathOrStr] | dict[str, PathOrStr]


@dataclasses.dataclass(frozen=True)
class WorkerInfo:
    """Which of a loader's workers this is: `files[info.id :: info.num_workers]` is its share."""

    num_workers: int
    id: int


@dataclasses.dataclass(frozen=True)
class DistributedInfo:
    """Which rank this is: `files[info.global_rank :: info.world_size]` is its share."""

    world_size: int
    global_rank: int


def process_rank() -> DistributedInfo | None:
    """This process's rank. A worker is told its parent's, since a spawned one has no group."""
    if dist.is_available() and dist.is_initialized():
        return DistributedInfo(dist.get_world_size(), dist.get_rank())
    return DatasetReader._distributed_info


class DatasetReader(Registrable):
    """Turns a path into instances. A subclass writes `_read` and `text_to_instance`.

    By default every rank and worker runs all of `_read`, and keeps its share of the result. To
    share out the work as well, set both `manual_` flags and put `shard_iterable` before the costly
    part. `max_instances` is the total over all ranks and workers.

    >>> class LineReader(DatasetReader):
    ...     def _read(self, file_path):
    ...         with open(file_path) as lines:
    ...             yield from map(self.text_to_instance, lines)
    ...     def text_to_instance(self, line):
    ...         return Instance({"text": TextField(WhitespaceTokenizer().tokenize(line))})
    ...     def apply_token_indexers(self, instance):
    ...         instance["text"].token_indexers = {"tokens": SingleIdTokenIndexer()}
    """

    # For subclasses that never call this class's constructor.
    max_instances: int | None = None
    manual_distributed_sharding = False
    manual_multiprocess_sharding = False
    _took_share = False
    _worker_info: WorkerInfo | None = None
    _distributed_info: DistributedInfo | None = None

    def __init__(
        self,
        max_instances: int | None = None,
        manual_distributed_sharding: bool = False,
        manual_multiprocess_sharding: bool = False,
        serialization_dir: str | None = None,
    ) -> None:
        if max_instances is not None and max_instances < 0:
            raise ValueError(f"max_instances cannot be negative, got {max_instances}")
        self.max_instances = max_instances
        self.manual_distributed_sharding = manual_distributed_sharding
        self.manual_multiprocess_sharding = manual_multiprocess_sharding
        self.serialization_dir = serialization_dir

    def _read(self, file_path: Any) -> Iterable[Instance]:
        raise NotImplementedError(f"{type(self).__name__} must define _read()")

    def text_to_instance(self, *inputs: Any, **named_inputs: Any) -> Instance:
        raise NotImplementedError(f"{type(self).__name__} must define text_to_instance()")

    def apply_token_indexers(self, instance: Instance) -> None:
        """Gives the text fields their indexers, which then need not travel with each instance."""

    def read(self, file_path: Any) -> Iterator[Instance]:
        """This rank's and this worker's instances. `file_path` goes to `_read` untouched."""
        if self._worker_info is not None:
            self._took_share = True
        instances = self._read(file_path)
        if instances is None:
            raise TypeError(f"{type(self).__name__}._read() must yield instances, but gave None")
        quota = self.max_instances
        manual = self.manual_distributed_sharding, self.manual_multiprocess_sharding
        for (index, count), done in zip(self._shares(), manual, strict=True):
            if not done:
                instances = itertools.islice(instances, index, None, count)
            if quota is not None:
                quota = len(range(index, quota, count))
        for instance in itertools.islice(instances, quota):
            if not isinstance(instance, Instance):
                raise TypeError(
                    f"{type(self).__name__}._read() must yield instances, got {instance!r:.200}"
                )
            if self._worker_info is None:
                self.apply_token_indexers(instance)
            yield instance

    def shard_iterable(self, iterable: Iterable[T]) -> Iterator[T]:
        """This process's share of `iterable`: it strides by rank, and then by worker."""
        if not (self.manual_distributed_sharding and self.manual_multiprocess_sharding):
            raise ValueError(
                "shard_iterable() needs both manual_distributed_sharding=True and "
                "manual_multiprocess_sharding=True in the call to DatasetReader.__init__(); "
                "without them read() would take a share of the share"
            )
        items = iter(iterable)
        for index, count in self._shares():
            items = itertools.islice(items, index, None, count)
        return items

    def get_worker_info(self) -> WorkerInfo | None:
        """Which worker this is, or None in the main process."""
        return self._worker_info

    def get_distributed_info(self) -> DistributedInfo | None:
        """Which rank this is, or None without `torch.distributed`. It holds in workers too."""
        # A reader that wraps another sets the inner one's to None, to stop it taking a share.
        return self._distributed_info if "_distributed_info" in vars(self) else process_rank()

    def _set_worker_info(self, info: WorkerInfo | None) -> None:
        self._worker_info = info

    def _set_distributed_info(self, info: DistributedInfo | None) -> None:
        self._distributed_info = info

    def _shares(self) -> tuple[tuple[int, int], tuple[int, int]]:
        rank = self.get_distributed_info() or DistributedInfo(1, 0)
        worker = self._worker_info or WorkerInfo(1, 0)
        return (rank.global_rank, rank.world_size), (worker.id, worker.num_workers)
