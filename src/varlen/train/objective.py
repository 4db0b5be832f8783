"""What each task adds up over a batch."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import MODEL_FOR_MASKED_LM_MAPPING

from varlen.model import patch
from varlen.model.families import family_of, find_transformer
from varlen.model.loss import SummedLoss
from varlen.train.sections import Task

LANGUAGE_TASKS = ("causal_lm", "masked_lm")


def transformer_in(model: nn.Module) -> Any | None:
    """The Hugging Face model that `model` is or wraps. A user's own module may have none."""
    try:
        return find_transformer(model)
    except TypeError:
        return None


def is_encoder(config: Any) -> bool:
    """Whether the tokens of a model with this config see those after them."""
    return type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)


def refusal_of(model: nn.Module) -> str | None:
    """Why `patch` would not take `model`, which is then called as it is, for its logits."""
    try:
        family_of(find_transformer(model))
    except (TypeError, ValueError) as error:
        return str(error)
    return None


class Objective(nn.Module):
    """Sums over a batch's targets, as fp32 `[len(names)]`, the loss first. FSDP2's root module."""

    def __init__(self, model: nn.Module, task: Task, graphed: bool = False) -> None:
        super().__init__()
        self.names = ("loss", "accuracy") if task == "classification" else ("loss",)
        self._task = task
        patched = refusal_of(model) is None
        self.chunked = patched and task in LANGUAGE_TASKS
        if graphed and not self.chunked:
            raise ValueError("train.cuda_graphs: needs a language model that varlen.patch takes")
        model = patch(model) if patched else model
        self.inner = SummedLoss(model, graphed) if self.chunked else model
        caches = getattr(getattr(model, "config", None), "use_cache", False)
        self._keywords = {"use_cache": False} if caches else {}

    def sums(self, batch: Any) -> Tensor:
        # FSDP2 rebuilds a dict that it finds among the arguments, which drops a batch's attributes.
        result: Tensor = self(lambda: batch)
        return result

    def forward(self, get_batch: Callable[[], Any]) -> Tensor:
        batch = get_batch()
        if self.chunked:
            return torch.stack([self.inner(batch)])
        inputs = {name: value for name, value in batch.items() if name != "labels"}
        output = self.inner(**inputs, **self._keywords)
        logits, labels = getattr(output, "logits", output).float(), batch["labels"]
        if self._task == "causal_lm":
            logits, labels = logits[:, :-1], labels[:, 1:]
        if self._task in LANGUAGE_TASKS:
            logits, labels = logits.flatten(0, 1), labels.flatten()
            return torch.stack([F.cross_entropy(logits, labels, reduction="sum")])
        # A filler batch has a row but no sample: its sums are zeros that still have a graph.
        logits, labels = logits[: len(batch.sample_ids)], labels[: len(batch.sample_ids)]
        if self._task == "regression":
            return torch.stack([F.mse_loss(logits.flatten(), labels.float(), reduction="sum")])
        correct = (logits.argmax(1) == labels).sum(dtype=torch.float32)
        return torch.stack([F.cross_entropy(logits, labels, reduction="sum"), correct])
