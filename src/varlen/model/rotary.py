"""Rotary position embedding of queries and keys, in one pass each way."""

from typing import Any

from torch import Tensor

from varlen import _core
from varlen._dispatch import define_op


def _allocate(query: Tensor, key: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape)


def _run(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, inverse: bool
) -> tuple[Tensor, Tensor]:
    turned = _allocate(query, key)
    cos, sin = cos.contiguous(), sin.contiguous()
    _core.rotate(query.contiguous(), cos, sin, inverse, turned[0])
    _core.rotate(key.contiguous(), cos, sin, inverse, turned[1])
    return turned


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[2:4])
    ctx.inverse = inputs[4]


def _backward(ctx: Any, query_grad: Tensor, key_grad: Tensor) -> tuple[Tensor | None, ...]:
    return *rotate(query_grad, key_grad, *ctx.saved_tensors, not ctx.inverse), None, None, None


# query and key are [T, heads, D]; cos and sin are [T, D], with equal halves, and get no gradient.
rotate = define_op(
    "rotate",
    "(Tensor query, Tensor key, Tensor cos, Tensor sin, bool inverse) -> (Tensor, Tensor)",
    _run,
    fake=_allocate,
    save=_save,
    backward=_backward,
)
