"""PReLU's gradients for large, dense tensors, without a full-size one for the weight."""

import math

import torch
from torch import Tensor

from varlen import _core

_MULTIPLE = 32  # of the sizes that the core takes
_LEAST_WIDTH = 4096
_LEAST_ROWS = 8  # With fewer, the sums take more memory traffic than they save.
_ROWS_IN_A_SUM = 32


def prelu_gradients(x: Tensor, weight: Tensor, grad: Tensor) -> list[Tensor] | None:
    """Those of x and of the weight, or None if the tensors do not suit the kernel.

    In the memory of a dense tensor the channels repeat with a fixed period. So it is read as rows
    of whole periods, in which each column has one factor.
    """
    count, channels = x.numel(), weight.numel()
    if count < _LEAST_ROWS * _LEAST_WIDTH or count % _MULTIPLE or grad.stride() != x.stride():
        return None
    run = x.stride(1) if channels > 1 else 1
    period = math.lcm(channels * max(run, 1), _MULTIPLE)
    width = period * math.ceil(_LEAST_WIDTH / period)
    if count < _LEAST_ROWS * width or (x.data_ptr() | grad.data_ptr()) % 16:
        return None
    x_grad = torch.empty_like(x)
    if x_grad.stride() != x.stride():  # x is not dense.
        return None
    factors = x.new_empty((width // (channels * run), channels, run))
    factors.copy_(weight.reshape(channels, 1))
    parts = math.ceil(count / (width * _ROWS_IN_A_SUM))
    sums = x.new_empty((parts, width), dtype=torch.promote_types(x.dtype, torch.float32))
    flat_x_grad, flat_x, flat_grad = (t.as_strided((count,), (1,)) for t in (x_grad, x, grad))
    _core.activation_prelu_sums(flat_x_grad, sums, flat_x, factors, flat_grad)
    return [x_grad, sums.view(-1, channels, run).sum((0, 2)).to(x.dtype).view(weight.shape)]
