from typing import Any, Self

import torch
from torch import Tensor

__all__ = ["Batch"]


class Batch(dict[str, Any]):
    """The keywords of `model(**batch)`, with facts about the batch as attributes.

        loss = model(**batch, num_items_in_batch=batch.step_loss_tokens).loss

    Attributes:
        sample_ids: int64 `[n]` on the host: each sample's or piece's index in the store. A
            mixture's stores are numbered end to end. Empty in a filler batch.
        lengths: int64 `[n]` on the host: their tokens in this batch.
        step_tokens: the real tokens in the whole step, over all ranks.
        step_loss_tokens: the targets in the whole step, over all ranks, after the causal shift.
        ends_step: whether this is the rank's last batch of its step.
    """

    sample_ids: Tensor
    lengths: Tensor
    step_tokens: int
    step_loss_tokens: int
    ends_step: bool
    _loss_positions: Tensor | None = None

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        """The same batch, attributes included, with its values on `device`."""

        def move(value: Any) -> Any:
            return (
                value.to(device, non_blocking=non_blocking) if isinstance(value, Tensor) else value
            )

        moved = type(self)({key: move(value) for key, value in self.items()})
        vars(moved).update(vars(self), _loss_positions=move(self._loss_positions))
        return moved

    def copy(self) -> Self:
        copied = type(self)(self)
        vars(copied).update(vars(self))
        return copied
