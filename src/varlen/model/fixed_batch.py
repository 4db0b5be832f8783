"""A flat batch at fixed addresses and in fixed shapes, as a CUDA graph reads it."""

from typing import Any

import torch

_TOKEN_STEP = 128


class FixedBatch:
    """Room for `batch`, which is loaded, and for all that `outgrown` held.

    Spare tokens form filler samples, none longer than `longest`, and spare samples are empty.
    """

    def __init__(self, batch: Any, outgrown: "FixedBatch | None" = None) -> None:
        ids, bounds = batch["input_ids"], batch["cu_seq_lens_q"]
        least = (outgrown.tokens, outgrown.longest, outgrown.samples) if outgrown else (0, 0, 0)
        self.tokens: int = max(least[0], -(-ids.shape[1] // _TOKEN_STEP) * _TOKEN_STEP)
        self.longest: int = max(least[1], _TOKEN_STEP, _power_of_two(batch["max_length_q"]))
        self.samples: int = max(least[2], _power_of_two(self._samples_for(batch)))
        self._strides = torch.arange(1, self.samples + 1, device=ids.device) * self.longest
        self.inputs: dict[str, Any] = {
            "input_ids": ids.new_zeros(1, self.tokens),
            "position_ids": ids.new_zeros(1, self.tokens),
            "cu_seq_lens_q": bounds.new_zeros(self.samples + 1),
            "max_length_q": self.longest,
        }
        self.load(batch)

    def holds(self, batch: Any) -> bool:
        return bool(
            batch["input_ids"].shape[1] <= self.tokens
            and batch["max_length_q"] <= self.longest
            and self._samples_for(batch) <= self.samples
        )

    def load(self, batch: Any) -> None:
        """Fillers keep the tokens of earlier batches, which are as good as any."""
        tokens, count = batch["input_ids"].shape[1], len(batch["cu_seq_lens_q"])
        for name in ("input_ids", "position_ids"):
            self.inputs[name][:, :tokens] = batch[name]
        bounds = self.inputs["cu_seq_lens_q"]
        bounds[:count] = batch["cu_seq_lens_q"]
        bounds[count:] = (self._strides[: len(bounds) - count] + tokens).clamp_(max=self.tokens)

    def _samples_for(self, batch: Any) -> int:
        spare: int = self.tokens - batch["input_ids"].shape[1]
        return len(batch["cu_seq_lens_q"]) - 1 - (-spare // self.longest)


def _power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()
