"""Random tokens, for tests and for measuring speed with no data at hand."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from varlen.data.loader.options import integer

__all__ = ["SyntheticClassificationDataset", "SyntheticPerplexityDataset"]

_TEXT_EXPONENT = 1.15


class _ZipfTokens(Dataset[dict[str, Tensor]]):
    def __init__(
        self, num_samples: int, seq_len: int, vocab_size: int, exponent: float, seed: int
    ) -> None:
        self.num_samples = integer("num_samples", num_samples, 0)
        self.seq_len = integer("seq_len", seq_len)
        self.vocab_size = integer("vocab_size", vocab_size)
        if not 0 <= exponent < math.inf:
            raise ValueError(f"zipf_param must be finite and not negative, got {exponent}")
        self._random = np.random.default_rng(seed)
        # Id 0 is left for padding, unless it is the only one.
        ids = np.arange(min(1, vocab_size - 1), vocab_size)
        weights = np.arange(1.0, len(ids) + 1) ** -exponent
        drawn = self._random.choice(ids, (num_samples, seq_len), p=weights / weights.sum())
        self._ids = torch.from_numpy(drawn)

    def __len__(self) -> int:
        return self.num_samples

    def _item(self, index: int, labels: Tensor) -> dict[str, Tensor]:
        ids = self._ids[index]
        return {
            "input_ids": ids.clone(),
            "attention_mask": torch.ones_like(ids),
            "labels": labels[index].clone(),
        }


class SyntheticClassificationDataset(_ZipfTokens):
    """Zipf-distributed `input_ids [seq_len]`, a mask of ones, and a random class as `labels []`.

        item = SyntheticClassificationDataset(num_samples=8, num_classes=3)[0]

    All are int64. The global random state is left alone.
    """

    def __init__(
        self,
        num_samples: int = 64,
        seq_len: int = 32,
        vocab_size: int = 1000,
        num_classes: int = 2,
        seed: int = 42,
    ) -> None:
        super().__init__(num_samples, seq_len, vocab_size, _TEXT_EXPONENT, seed)
        self.num_classes = integer("num_classes", num_classes)
        self._labels = torch.from_numpy(self._random.integers(num_classes, size=num_samples))

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return self._item(index, self._labels)


class SyntheticPerplexityDataset(_ZipfTokens):
    """Zipf-distributed `input_ids [seq_len]`, a mask of ones, and a copy of the ids as `labels`.

        item = SyntheticPerplexityDataset(num_samples=8, seq_len=512)[0]

    All are int64. Id k is drawn in proportion to k^-zipf_param. The global random state is left
    alone.
    """

    def __init__(
        self,
        num_samples: int = 128,
        seq_len: int = 128,
        vocab_size: int = 32000,
        zipf_param: float = _TEXT_EXPONENT,
        seed: int = 42,
    ) -> None:
        super().__init__(num_samples, seq_len, vocab_size, zipf_param, seed)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return self._item(index, self._ids)
