"""The output layer and the cross-entropy as one op, a chunk of tokens at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from varlen import _core

# Enough rows that a chunk's three products outweigh its pass over the weight's gradient.
_CHUNK_ROWS = {"cpu": 512, "cuda": 4096}
_CHUNK_LOGITS = 1 << 28
# cuBLAS falls back to slow kernels for a vocabulary that is no multiple of 8, as GPT-2's is.
_CUDA_ALIGNMENT = 8


@torch.compiler.disable  # the number of chunks differs between batches
def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, softcap: float | None
) -> Tensor:
    """`cross_entropy(linear(hidden, weight, bias), targets, reduction="sum")`, in at least fp32.

    `hidden` is `[N, H]`, `weight` `[V, H]` and `targets` `[N]`. Gradients are computed with the
    loss, while each chunk's logits are at hand; backward only scales them.
    """
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    with torch.autocast(device, enabled=False):
        return _LinearCrossEntropy.apply(  # type: ignore[no-any-return]
            hidden, weight, bias, targets, softcap, dtype, torch.is_grad_enabled()
        )


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        softcap: float | None,
        dtype: torch.dtype,
        grad_enabled: bool,
    ) -> Tensor:
        wanted = [grad_enabled and needed for needed in ctx.needs_input_grad[:3]]
        wide = torch.promote_types(dtype, torch.float32)
        count, vocabulary = len(hidden), len(weight)
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        if hidden.is_cuda and vocabulary % _CUDA_ALIGNMENT:
            # The added rows give logits of 0, which are left alone and so are gradients of 0.
            weight = F.pad(weight, (0, 0, 0, -vocabulary % _CUDA_ALIGNMENT))

        hidden_grad = torch.empty_like(hidden) if wanted[0] else None
        weight_grad = weight.new_zeros(weight.shape, dtype=wide) if wanted[1] else None
        bias_grad = weight.new_zeros(vocabulary, dtype=wide) if wanted[2] else None
        losses = hidden.new_empty(count, dtype=wide)
        rows = _chunk_rows(count, vocabulary, hidden.device.type)
        scratch = hidden.new_empty(rows, len(weight))
        for start in range(0, count, rows):
            chunk = slice(start, start + rows)
            inputs = hidden[chunk]
            padded = torch.mm(inputs, weight.T, out=scratch[: len(inputs)])
            logits = padded[:, :vocabulary]
            if bias is not None:
                logits += bias
            _to_gradient(logits, targets[chunk], losses[chunk], softcap)
            if hidden_grad is not None:
                torch.mm(padded, weight, out=hidden_grad[chunk])
            if weight_grad is not None:
                _add_product(weight_grad, padded.T, inputs)
            if bias_grad is not None:
                bias_grad += logits.sum(0, dtype=wide)
        ctx.save_for_backward(
            hidden_grad, None if weight_grad is None else weight_grad[:vocabulary], bias_grad
        )
        return losses.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        grads = (
            None if grad is None else grad.to(scale.dtype) * scale for grad in ctx.saved_tensors
        )
        return *grads, None, None, None, None


def _chunk_rows(count: int, vocabulary: int, device: str) -> int:
    """Rows a chunk, such that the chunks are of about one size."""
    most = max(1, min(_CHUNK_ROWS[device], _CHUNK_LOGITS // vocabulary))
    chunks = max(1, -(-count // most))
    return max(1, -(-count // chunks))


def _to_gradient(logits: Tensor, targets: Tensor, losses: Tensor, softcap: float | None) -> None:
    """Fills `losses`, and overwrites `logits` with the gradient of their sum."""
    if softcap is None:
        _core.cross_entropy(logits, targets, losses)
        return
    squashed = logits.div_(softcap).tanh()
    _core.cross_entropy(torch.mul(squashed, softcap, out=logits), targets, losses)
    logits.addcmul_(logits, squashed.square_(), value=-1)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right
