"""One pass over an epoch: native batches in, `Batch`es on their device out."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from varlen import _core
from varlen.data.loader.batch import Batch
from varlen.data.loader.transfer import Transfer, carve

__all__: list[str] = []

Lent = tuple[int, int]
_NOTHING_LENT = (0, 0)


class Stream:
    """Runs a prefetcher. For a device, it lends the prefetcher pinned blocks to fill."""

    def __init__(
        self,
        start: Callable[[list[Lent]], _core.Prefetcher],
        prefetch: int,
        transfer: Transfer | None,
        block_size: int,
    ) -> None:
        self._transfer = transfer
        self.block_size = block_size
        self._lent: deque[Tensor] = deque()  # For the coming batches, in order.
        self._prefetcher = start([self._lend() for _ in range(prefetch)])

    def close(self) -> None:
        """Ends the threads, which write to the lent blocks until then."""
        self._prefetcher.stop()

    def take(self) -> tuple[Batch, tuple[int, ...]] | None:
        """The next batch and the position after it, or None at the epoch's end."""
        filled = self._prefetcher.take(self._lend())
        if filled is None:
            return None
        batch = Batch()
        if self._transfer is None:
            filled.put_tensors(batch)
        else:
            batch.update(self._upload(filled, self._transfer))
        (
            position,
            longest,
            batch.sample_ids,
            batch.lengths,
            batch.step_tokens,
            batch.step_loss_tokens,
            batch.ends_step,
        ) = filled.take_facts()
        batch._loss_positions = batch.pop("loss_positions", None)
        if "cu_seq_lens_q" in batch:
            batch["cu_seq_lens_k"] = batch["cu_seq_lens_q"]
            batch["max_length_q"] = batch["max_length_k"] = longest
        return batch, position

    def _lend(self) -> Lent:
        if self._transfer is None:
            return _NOTHING_LENT
        self._lent.append(self._transfer.block(self.block_size))
        return self._lent[-1].data_ptr(), self.block_size

    def _upload(self, filled: _core.FilledBatch, transfer: Transfer) -> dict[str, Any]:
        block, size = self._lent.popleft(), filled.bytes()
        if not filled.was_lent():
            # torch's pinned blocks come in powers of two anyway.
            self.block_size = max(self.block_size, 1 << size.bit_length())
            block = transfer.block(size)
            filled.copy_block((block.data_ptr(), size))
        uploaded = transfer.upload(block[:size])
        return {
            name: carve(uploaded, getattr(torch, dtype), shape, offset)
            for name, dtype, shape, offset in filled.placements()
        }
