"""A loader's batches, step by step."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from varlen.train.sections import TrainSection


def steps_of(loader: Iterable[Any]) -> Iterator[list[Any]]:
    """One epoch, as this rank's batches of each step."""
    batches = []
    for batch in loader:
        batches.append(batch)
        if batch.ends_step:
            yield batches
            batches = []


def endless_steps(loader: Any) -> Iterator[tuple[int, list[Any]]]:
    """Each step's epoch and batches."""
    # A state saved at the very end of an epoch may leave one empty pass, but never two.
    empty_passes = 0
    while empty_passes < 2:
        empty_passes, epoch = empty_passes + 1, loader.epoch
        for batches in steps_of(loader):
            empty_passes = 0
            yield epoch, batches
    raise ValueError("data: an epoch has no steps")


def count_steps(train: TrainSection, loader: Any) -> int:
    if train.steps is not None:
        return train.steps
    epochs, steps = 1 if train.epochs is None else train.epochs, 0
    for epoch in range(math.ceil(epochs)):  # each epoch is packed anew
        loader.set_epoch(epoch)
        # Rounded first, since 1.1 - 1 is a little more than a tenth.
        steps += math.ceil(round(loader.steps_per_epoch * min(epochs - epoch, 1), 6))
    loader.set_epoch(0)
    if not steps:
        raise ValueError(f"train.epochs: {epochs:g} epochs of this data hold no step")
    return steps


def count_steps_left(train: TrainSection, resumed: Any, unused: Any) -> int:
    """To the end of `train.epochs`, after a change of course. This moves both loaders."""
    epochs, steps = 1 if train.epochs is None else train.epochs, 0
    for epoch in range(resumed.epoch, math.ceil(epochs)):
        resumed.set_epoch(epoch)
        left = resumed._steps_left()
        if (beyond := epoch + 1 - epochs) > 0:
            unused.set_epoch(epoch)
            left -= math.floor(round(unused.steps_per_epoch * beyond, 6))
        steps += max(left, 0)
    return steps
