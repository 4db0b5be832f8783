"""The public functions. Unless one says otherwise, the result has the input's shape and dtype."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from varlen.activation import _formulas
from varlen.activation._combined import combine, combine_halves
from varlen.activation._unary import activate, activate_in_place, activate_into, value_if_direct

_any_autocast = torch._C._is_any_autocast_enabled


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """max(x, 0), on any shape: `relu(tensor([-1., 2.]))` is `[0, 2]`."""
    return (activate_in_place if inplace else activate)(input, "relu", (), ())


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """x if x > 0, else `negative_slope` x, on any shape: `leaky_relu(x, 0.2)`."""
    return (activate_in_place if inplace else activate)(input, "leaky_relu", (negative_slope,), ())


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x if x > 0, else `alpha` (eˣ - 1), on any shape: `elu(x, alpha=0.5)`."""
    return (activate_in_place if inplace else activate)(input, "elu", (alpha, 1.0), ())


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """About 1.0507 `elu(x, 1.6733)`, on any shape: `selu(x)`."""
    return (activate_in_place if inplace else activate)(input, *_formulas.SELU, ())


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """x Φ(x), on any shape. `gelu(x, approximate="tanh")` is GPT-2's form."""
    return activate(input, *_formulas.gelu(approximate), ())


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """x sigmoid(x), on any shape: `silu(x, inplace=True)` returns `x` itself."""
    return (activate_in_place if inplace else activate)(input, "silu", (), ())


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """x tanh(softplus(x)), on any shape: `mish(x)`."""
    return (activate_in_place if inplace else activate)(input, "mish", (), ())


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(`beta` x)) / `beta`, or x where `beta` x > `threshold`: `softplus(x, beta=2)`.

    Any shape. As in torch, CUDA's autocast makes the result float32.
    """
    if input.is_cuda and _any_autocast() and _autocasts(input):
        input = input.float()
    return activate(input, "softplus", (beta, threshold), ())


def sigmoid(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """1 / (1 + e⁻ˣ), on any shape: `sigmoid(x)`."""
    if out is None:
        return activate(input, "sigmoid", (), ())
    return activate_into(out, (input,), "sigmoid", ())


def tanh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The hyperbolic tangent, on any shape: `tanh(x)`."""
    if out is None:
        return activate(input, "tanh", (), ())
    return activate_into(out, (input,), "tanh", ())


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """x hardsigmoid(x), on any shape: `hardswish(x)`."""
    return (activate_in_place if inplace else activate)(input, "hardswish", (), ())


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """clamp(x + 3, 0, 6) / 6, on any shape: `hardsigmoid(x)`."""
    return (activate_in_place if inplace else activate)(input, "hardsigmoid", (), ())


def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """x held between two numbers, on any shape: `hardtanh(x, 0, 6)` is ReLU6."""
    name, numbers = _formulas.hardtanh(min_val, max_val)
    return (activate_in_place if inplace else activate)(input, name, numbers, ())


def nan_to_num(
    input: Tensor,
    nan: float | None = 0.0,
    posinf: float | None = None,
    neginf: float | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Replaces NaN, and ±inf (by default with the largest numbers): `nan_to_num(x, posinf=1e4)`."""
    name, numbers = _formulas.nan_to_num(input.dtype, nan, posinf, neginf)
    if out is None:
        return activate(input, name, numbers, ())
    return activate_into(out, (input,), name, numbers)


def clamp(
    input: Tensor,
    min: Tensor | float | None = None,
    max: Tensor | float | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """x held between two bounds: `clamp(x, -1, 1)`, or `clamp(x, min=floor)` with a tensor.

    Tensor bounds broadcast with x and get gradients. Where min > max the result is max.
    """
    # `isinstance` is slow to say that a number is no tensor.
    if (type(min) not in _NUMBERS and isinstance(min, Tensor)) or (
        type(max) not in _NUMBERS and isinstance(max, Tensor)
    ):
        inputs = (input, min) if max is None else (input, max) if min is None else (input, min, max)
        return _clamp_between(inputs, _formulas.clamp_between(min, max), out)
    name, numbers = _formulas.clamp(min, max)  # type: ignore[arg-type]
    if out is None:
        return activate(input, name, numbers, ())
    return activate_into(out, (input,), name, numbers)


def clamp_min(input: Tensor, min: Tensor | float, *, out: Tensor | None = None) -> Tensor:
    """`clamp(input, min=min)`, such as `clamp_min(x, 1e-6)`."""
    if isinstance(min, Tensor):
        return _clamp_between((input, min), _formulas.CLAMP_MIN, out)
    return clamp(input, min, None, out=out)


def clamp_max(input: Tensor, max: Tensor | float, *, out: Tensor | None = None) -> Tensor:
    """`clamp(input, max=max)`, such as `clamp_max(x, 30)`."""
    if isinstance(max, Tensor):
        return _clamp_between((input, max), _formulas.CLAMP_MAX, out)
    return clamp(input, None, max, out=out)


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with a learned slope: `prelu(images, slopes)`.

    `input` is `[N, C, ...]` and `weight` is `[C]`; or `weight` is one number, for any shape.
    """
    if _any_autocast() and _autocasts(input):
        dtype = torch.get_autocast_dtype(input.device.type)
        input, weight = input.to(dtype), weight.to(dtype)
    rank, count = input.ndim, weight.numel()
    channels = input.shape[1] if rank > 1 else 1
    if weight.ndim > 1 or (count != 1 and count != channels):
        raise ValueError(
            f"prelu: weight must have 1 or {channels} values in one dimension, for an input of "
            f"shape {[*input.shape]}; got shape {[*weight.shape]}"
        )
    if rank == 0:
        weight = weight.view(())
    elif rank > 2 and count != 1:
        weight = weight.view(count, *[1] * (rank - 2))
    return combine([input, weight], "prelu", (), ())


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up` in one pass, on one shape: `swiglu(gate_proj(h), up_proj(h))`."""
    _require_alike("swiglu", gate, up)
    return combine([gate, up], "silu", (), ())


def geglu(gate: Tensor, up: Tensor, approximate: str = "none") -> Tensor:
    """`gelu(gate) * up` in one pass, on one shape: `geglu(gate, up, approximate="tanh")`."""
    _require_alike("geglu", gate, up)
    return combine([gate, up], *_formulas.gelu(approximate), ())


def silu_and_mul(x: Tensor) -> Tensor:
    """`[..., 2N]` → `[..., N]`: `silu_and_mul(x)` is `swiglu(*x.chunk(2, -1))`."""
    return combine_halves(x, "silu", (), ())


def gelu_and_mul(x: Tensor, approximate: str = "none") -> Tensor:
    """`[..., 2N]` → `[..., N]`: `gelu_and_mul(x)` is `geglu(*x.chunk(2, -1))`."""
    return combine_halves(x, *_formulas.gelu(approximate), ())


_NUMBERS = frozenset((float, int, type(None)))


def _clamp_between(
    given: tuple[Any, ...], formula: _formulas.Formula, out: Tensor | None
) -> Tensor:
    """`given` is x and its bounds, of which one may be a number."""
    name, numbers = formula
    if out is not None:
        return activate_into(out, _promoted(*given), name, numbers)
    result = None if is_dynamo_compiling() else value_if_direct(given, name, numbers, ())
    return combine(_promoted(*given), name, numbers, ()) if result is None else result


def _autocasts(x: Tensor) -> bool:
    return x.dtype != torch.float64 and not x.is_meta and torch.is_autocast_enabled(x.device.type)


def _require_alike(name: str, gate: Tensor, up: Tensor) -> None:
    if gate.shape != up.shape or gate.dtype != up.dtype:
        raise ValueError(
            f"{name}: gate and up must have one shape and dtype, got {[*gate.shape]} {gate.dtype} "
            f"and {[*up.shape]} {up.dtype}"
        )


def _promoted(x: Tensor, *bounds: Tensor | float) -> list[Tensor]:
    """In one dtype, by torch's rule: a number or a 0-d tensor takes that of a larger tensor."""
    tensors = [x, *(bound for bound in bounds if isinstance(bound, Tensor))]
    if all(tensor.dtype == x.dtype and tensor.device == x.device for tensor in tensors):
        return [x, *(b if isinstance(b, Tensor) else x.new_full((), b) for b in bounds)]
    if any(tensor.is_complex() for tensor in tensors):
        raise TypeError("clamp: complex numbers have no order")
    floats = [tensor for tensor in tensors if tensor.is_floating_point()] or [x]
    deciding = [tensor for tensor in floats if tensor.ndim] or floats
    dtype = deciding[0].dtype
    for tensor in deciding[1:]:
        dtype = torch.promote_types(dtype, tensor.dtype)
    return [
        each.to(each.device if each.ndim else x.device, dtype)
        if isinstance(each, Tensor)
        else x.new_full((), each, dtype=dtype)
        for each in (x, *bounds)
    ]
