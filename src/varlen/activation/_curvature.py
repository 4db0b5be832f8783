"""Second derivatives. They are rarely needed, so they are torch ops, which go on to any order."""

import math
from collections.abc import Callable

import torch
from torch import Tensor


def _logistic(z: Tensor) -> tuple[Tensor, Tensor]:
    """σ'(z), and σ''(z) / σ'(z)."""
    return torch.sigmoid(z) * torch.sigmoid(-z), -torch.tanh(z / 2)


def _sigmoid(x: Tensor) -> Tensor:
    slope, bend = _logistic(x)
    return slope * bend


def _logistic_gate(x: Tensor, linear: float, cubic: float) -> Tensor:
    """Of x σ(linear x + cubic x³)."""
    slope, bend = _logistic(x * (linear + cubic * x * x))
    rate = linear + 3 * cubic * x * x
    return slope * (2 * rate + 6 * cubic * x * x + x * rate * rate * bend)


def _mish(x: Tensor) -> Tensor:
    soft, gate = torch.logaddexp(x, torch.zeros_like(x)), torch.sigmoid(x)
    return 4 * _logistic(2 * soft)[0] * gate * (2 + x * (1 - gate - 2 * gate * torch.tanh(soft)))


def _bounded(x: Tensor) -> Tensor:
    """Beyond this each curvature is zero, and a product with x could be NaN."""
    return x.clamp(-1000, 1000)


_GELU_LINEAR = math.sqrt(8 / math.pi)

# By the core's names; each takes x and the formula's numbers. The rest are made of straight pieces.
CURVATURES: dict[str, Callable[..., Tensor]] = {
    "sigmoid": _sigmoid,
    "tanh": lambda x: 8 * _sigmoid(2 * x),
    "silu": lambda x: _logistic_gate(_bounded(x), 1, 0),
    "gelu_tanh": lambda x: _logistic_gate(_bounded(x), _GELU_LINEAR, _GELU_LINEAR * 0.044715),
    "gelu": lambda x: torch.exp(-x * x / 2) * (2 - _bounded(x) ** 2) / math.sqrt(2 * math.pi),
    "mish": lambda x: _mish(_bounded(x)),
    "elu": lambda x, alpha, scale: (x <= 0) * torch.exp(x.clamp(max=1)) * (alpha * scale),
    "softplus": lambda x, beta, threshold: (beta * x <= threshold) * _logistic(beta * x)[0] * beta,
    "hardswish": lambda x: (x.abs() < 3).to(x.dtype) / 3,
}
