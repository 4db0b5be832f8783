"""Calls a model as it was given, for its logits and for the loss that it computes itself."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer, PreTrainedModel

from varlen.model.acceptance import mixing_layer
from varlen.model.adapters import methods_within
from varlen.model.additions import addition_of, batch_loss_of
from varlen.model.parts import body_of
from varlen.model.router_loss import router_weight

_USE_PADDED = "With data.layout=padded it trains"


class OwnForward:
    """`transformer` is the Hugging Face model that `model` is or wraps, if there is one.

    `not_flat` says why it must not be given a flat batch.
    """

    def __init__(self, model: nn.Module, transformer: Any | None, not_flat: str | None) -> None:
        self.model, self._transformer, self._name = model, transformer, type(model).__name__
        self._signature = inspect.signature(getattr(model, "_orig_mod", model).forward)
        caches = getattr(getattr(model, "config", None), "use_cache", False)
        self._keywords = {"use_cache": False} if caches and self._takes("use_cache") else {}
        self._not_flat = not_flat or mixing_layer(model) or _second_model(model, transformer)
        self._methods = methods_within(model)
        self.has_loss = transformer is not None and self._has_loss(transformer)
        self._shift_is_checked = False

    def __call__(
        self, batch: Any, labels: Tensor | None, field: str = "logits"
    ) -> tuple[Any, Tensor | None]:
        """That field of the output, and the model's mean loss over `labels` if it gives one."""
        inputs = {name: value for name, value in batch.items() if name != "labels"}
        self._check_methods(batch)
        flat = self._transformer is not None and "cu_seq_lens_q" in inputs
        with self._kept_apart(inputs) if flat else contextlib.nullcontext():
            given = {"labels": labels} if self.has_loss else {}
            output = self._forward(inputs | given)
        if torch.is_tensor(_field(output, "aux_loss")):
            self._refuse_router_loss()
        if isinstance(output, Tensor | tuple | list):
            parts = [output] if isinstance(output, Tensor) else output
            output = dict(zip(("loss", field)[parts[0].ndim > 0 :], parts, strict=False))
        found, loss = _field(output, field), _field(output, "loss") if self.has_loss else None
        if found is None and loss is None:
            raise ValueError(f"model: the output of {self._name} has no {field}")
        return found, loss

    @torch.no_grad()
    def require_shift(self, logits: Tensor | None, labels: Tensor, loss: Tensor) -> None:
        """Some decoders, as BART's, expect shifted labels, and on ours would learn to copy."""
        if self._shift_is_checked or logits is None or logits.shape[1] < labels.shape[1]:
            return
        self._shift_is_checked = True
        logits = logits[:, -labels.shape[1] :].flatten(0, 1).float()
        copying = F.cross_entropy(logits, labels.flatten())
        predicting = F.cross_entropy(logits[:-1], labels.flatten()[1:])
        if loss.float().isclose(copying, rtol=1e-6) and not copying.isclose(predicting, rtol=1e-5):
            raise ValueError(
                f"model: the loss of {self._name} does not shift its labels, so it would learn to "
                "repeat each token and not to predict the next"
            )

    def _forward(self, inputs: dict[str, Any]) -> Any:
        try:
            return self.model(**inputs, **self._keywords)
        except (ValueError, AttributeError) as error:
            if self._transformer is None or not self._transformer.config.is_encoder_decoder:
                raise
            raise ValueError(
                f"model: {type(self._transformer).__name__} refuses a batch of "
                f"{', '.join(inputs)}: {str(error).rstrip('.')}. It is an encoder-decoder, which "
                "trains only if it needs no inputs for its decoder (docs/models.md)"
            ) from error

    def _check_methods(self, batch: Any) -> None:
        mask = batch.get("attention_mask")
        for name, method in self._methods.items():
            if not method.recomputable and _recomputes(self.model):
                raise ValueError(
                    f"train.activation_checkpointing: a block that runs again would lose {name}"
                )
            if method.virtual_tokens and mask is not None and (mask[:, 0] < mask[:, -1]).any():
                raise ValueError(
                    f"data.padding_side: {name} needs each sample right after its virtual tokens, "
                    "so it trains with padding on the right"
                )

    def _has_loss(self, transformer: Any) -> bool:
        """A user's wrapper is asked for logits, unless it names `labels` or holds such a model."""
        if "labels" in self._signature.parameters:
            return addition_of(self.model) is not None
        holders = (m for m in self.model.modules() if m is transformer or "peft_type" in vars(m))
        return self._takes("labels") and addition_of(next(holders)) is not None

    def _takes(self, *names: str) -> bool:
        try:
            self._signature.bind_partial(**dict.fromkeys(names))
        except TypeError:
            return False
        return True

    def _kept_apart(self, inputs: dict[str, Any]) -> Any:
        """Watches that what marks the samples of a flat batch gets through the user's code."""

        def refuse(cause: str) -> None:
            raise ValueError(f"{self._name} cannot take a flat batch: {cause}. {_USE_PADDED}")

        def check(body: nn.Module, _: Any, kwargs: dict[str, Any]) -> None:
            if kwargs.get("cu_seq_lens_q") is None and kwargs.get("position_ids") is None:
                refuse(f"it does not pass cu_seq_lens_q on to {type(body).__name__}")

        if self._not_flat:
            refuse(self._not_flat)
        if not self._takes(*inputs):
            refuse(f"its forward does not take all of {', '.join(inputs)}")
        body = body_of(self._transformer)
        return body.register_forward_pre_hook(check, with_kwargs=True, prepend=True)

    def _refuse_router_loss(self) -> None:
        """For a model that asks for the router's logits itself, or has unknown settings."""
        transformer = self._transformer
        if transformer is not None and router_weight(transformer) != 0:
            cause = batch_loss_of(transformer, True) or "its aux_loss belongs to a whole batch"
            raise ValueError(f"model: cannot train {self._name}: {cause}")


def _field(output: Any, name: str) -> Any:
    return getattr(output, name, output.get(name) if isinstance(output, Mapping) else None)


def _recomputes(model: nn.Module) -> bool:
    blocks = (m for m in model.modules() if isinstance(m, GradientCheckpointingLayer))
    return any(block.gradient_checkpointing for block in blocks)


def _second_model(model: nn.Module, transformer: Any | None) -> str | None:
    patched = set() if transformer is None else set(transformer.modules())
    for name, module in model.named_modules():
        if isinstance(module, PreTrainedModel) and module not in patched:
            return f"{name} is a second model, which is not patched"
    return None
