"""Catted samples as a few padded blocks of like lengths, for kernels that need padding."""

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from varlen.ragged import Ragged, cat_padded_sequence, pad_catted_sequence

# Lengths within a group differ by less than this factor. A GPU minds launches more than padding.
_SPREAD = {"cpu": 1.2, "cuda": 2.0}
_SHORTEST = 16

_by_batch = WeakTensorKeyDictionary()


class LengthGroups:
    @staticmethod
    def of(cu_seqlens: Tensor) -> "LengthGroups":
        """The groups of a batch. All layers share them, so its lengths leave a GPU only once."""
        version = None if cu_seqlens.is_inference() else cu_seqlens._version
        known = _by_batch.get(cu_seqlens)
        if known is None or known[0] != version:
            with torch.inference_mode(False):  # the same batch may be trained on later
                known = _by_batch[cu_seqlens] = version, LengthGroups(cu_seqlens)
        return known[1]  # type: ignore[no-any-return]

    def __init__(self, cu_seqlens: Tensor) -> None:
        device = cu_seqlens.device
        offsets = cu_seqlens.cpu().numpy().astype(np.int64)
        lengths = np.diff(offsets)
        if offsets[0] != 0 or (lengths < 0).any():
            raise ValueError("cu_seq_lens_q must start at 0 and never fall")
        lengths = lengths[lengths > 0]
        grade = np.log(lengths.clip(_SHORTEST)) // np.log(_SPREAD.get(device.type, 2.0))
        order = np.argsort(grade, kind="stable")
        _, firsts, counts = np.unique(grade[order], return_index=True, return_counts=True)
        self._sizes, self._order = torch.from_numpy(lengths), torch.from_numpy(order)
        self._sorted_sizes, self._inverse = self._sizes[self._order], self._order.argsort()
        self._group_sizes = self._sorted_sizes.split(counts.tolist())
        self._group_rows = np.add.reduceat(lengths[order], firsts).tolist()
        self.lengths = self._sorted_sizes.to(device).split(counts.tolist())

    def pad(self, catted: Tensor) -> list[Tensor]:
        """`[T, *]` as one `[B, L, *]` a group."""
        groups = Ragged(catted, self._sizes).select(self._order).data.split(self._group_rows)
        return [
            pad_catted_sequence(group, sizes, batch_first=True)
            for group, sizes in zip(groups, self._group_sizes, strict=True)
        ]

    def cat(self, blocks: list[Tensor]) -> Tensor:
        """The inverse of `pad`."""
        groups = [
            cat_padded_sequence(block, sizes, batch_first=True).data
            for block, sizes in zip(blocks, self._group_sizes, strict=True)
        ]
        return Ragged(torch.cat(groups), self._sorted_sizes).select(self._inverse).data
