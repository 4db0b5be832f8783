"""A language model's loss, computed without ever holding tokens × vocabulary logits."""

from typing import Any

import torch
from torch import Tensor, nn

from varlen.model.families import family_of, find_transformer
from varlen.model.graphed import GraphedBody
from varlen.model.output_layer import linear_cross_entropy


class SummedLoss(nn.Module):
    """The fp32 sum of a batch's token losses under a patched causal or masked language model.

    It reads the output layer's weight without calling the layer, so FSDP2 must hold that weight in
    the group of this module. With `graphed`, training runs the layers below it as a `GraphedBody`.
    """

    def __init__(self, model: nn.Module, graphed: bool = False) -> None:
        super().__init__()
        self.model = model
        transformer = find_transformer(model)
        self._family = family_of(transformer)
        name = type(transformer).__name__
        if type(transformer.get_output_embeddings()) is not nn.Linear:
            raise ValueError(f"{name} is no language model with a plain linear output layer")
        if getattr(transformer.config, "output_router_logits", False):
            raise ValueError(
                f"the load-balancing loss of {name} depends on how samples are batched, so a "
                "step's loss could not be the same on any number of ranks; set "
                "output_router_logits to false"
            )
        self._shift = int(transformer.can_generate())
        self._graphed = GraphedBody(transformer) if graphed else None

    def forward(self, batch: Any) -> Tensor:
        model = find_transformer(self.model)
        if self._graphed is not None and torch.is_grad_enabled():
            hidden = self._graphed(batch)
        else:
            inputs = {name: value for name, value in batch.items() if name != "labels"}
            hidden = model.base_model(**inputs | {"use_cache": False})[0].flatten(0, 1)
        labels = batch["labels"]
        positions = getattr(batch, "_loss_positions", None)
        if positions is None:
            labelled = labels != -100
            labelled[:, : self._shift] = False
            positions = labelled.flatten().nonzero()[:, 0]
        hidden = self._family.head(model, _select_rows(hidden, positions - self._shift))
        output = model.get_output_embeddings()
        loss: Tensor = linear_cross_entropy(
            hidden,
            output.weight,
            output.bias,
            labels.flatten()[positions],
            model.config.final_logit_softcapping if self._family.caps_logits else None,
        )
        return loss


class _SelectRows(torch.autograd.Function):
    """`index_select` for distinct rows, whose backward then needs no atomic adds."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.shape = source.shape
        return source.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.new_zeros(ctx.shape).index_copy_(0, ctx.saved_tensors[0], grad), None


_select_rows = _SelectRows.apply
