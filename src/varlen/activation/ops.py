"""Ops that build a kernel for one size and dtype, and are then called like functions.

They have the names and constructors of TileOPs' ops. A call works on the CPU and on CUDA, with
autograd. Programs compare the text of these signatures, so its spelling is fixed.
"""

# ruff: noqa: UP006, UP035, UP045
# mypy: disable-error-code="type-arg"

import math
from typing import Dict, Optional

import torch
from torch import Tensor

from varlen.activation._op import GatedOp, Op, TensorClampOp, UnaryOp
from varlen.activation.kernel import Kernel

__all__ = [
    "ClampFwdOp",
    "ClampMaxFwdOp",
    "ClampMinFwdOp",
    "ClampScalarFwdOp",
    "EluFwdOp",
    "GeluAndMulFwdOp",
    "GeluFwdOp",
    "GeluTanhAndMulFwdOp",
    "HardsigmoidFwdOp",
    "HardswishFwdOp",
    "HardtanhFwdOp",
    "LeakyReluFwdOp",
    "MishFwdOp",
    "NanToNumFwdOp",
    "ReluFwdOp",
    "SeluFwdOp",
    "SigmoidFwdOp",
    "SiluAndMulFwdOp",
    "SiluFwdOp",
    "SoftplusFwdOp",
    "TanhFwdOp",
]


class ReluFwdOp(UnaryOp):
    """`relu` on `N_total` elements: `ReluFwdOp(x.numel(), x.dtype)(x)`."""

    def __init__(
        self,
        N_total: int,
        dtype: torch.dtype,
        inplace: bool = False,
        *,
        kernel_map: Optional[Dict[str, Kernel]] = None,
        tune: bool = False,
    ):
        self._build_unary(N_total, dtype, kernel_map, tune, inplace=inplace)


class SiluFwdOp(UnaryOp):
    """`silu` on `N_total` elements: `SiluFwdOp(x.numel(), x.dtype)(x)`."""

    def __init__(
        self,
        N_total: int,
        dtype: torch.dtype,
        inplace: bool = False,
        *,
        kernel_map: Optional[Dict[str, Kernel]] = None,
        tune: bool = False,
    ):
        self._build_unary(N_total, dtype, kernel_map, tune, inplace=inplace)


class HardswishFwdOp(UnaryOp):
    """`hardswish` on `N_total` elements: `HardswishFwdOp(x.numel(), x.dtype)(x)`."""

    def __init__(
        self,
        N_total: int,
        dtype: torch.dtype,
        inplace: bool = False,
        *,
        kernel_map: Optional[Dict[str, Kernel]] = None,
        tune: bool = False,
    ):
        self._build_unary(N_total, dtype, kernel_map, tune, inplace=inplace)


class HardsigmoidFwdOp(UnaryOp):
    """`hardsigmoid` on `N_total` elements: `HardsigmoidFwdOp(x.numel(), x.dtype)(x)`."""

    def __init__(
        self,
        N_total: int,
        dtype: torch.dtype,
        inplace: bool = False,
        *,
        kernel_map: Optional[Dict[str, Kernel]] = None,
        tune: bool = False,
    ):
        self._build_unary(N_total, dtype, kernel_map, tune, inplace=inplace)


class MishFwdOp(UnaryOp):
    """`mish` on `N_total` elements: `MishFwdOp(x.numel(), x.dtype)(x)`."""

    def __init__(
        self,
        N_total: int,
        dtype: torch.dtype,
        inplace: bool = False,
        *,
        kernel_map: Optional[Dict[str, Kernel]] = None,
        tune: bool = False,
    ):
        self._build_unary(N_total, dtype, kernel_map, tune, inplace=inplace)


class SeluFwdOp(UnaryOp):
    """`selu` on `N_total` elements: `SeluFwdOp(x.numel(), x.dtype)(x)`."""

    def __init__(
        self,
        N_total: int,
        dtype: torch.dtype,
        inplace: bool = False,
        *,
        kernel_map: Optional[Dict[str, Kernel]] = None,
        tune: bool = False,
    ):
        self._build_unary(N_total, dtype, kernel_map, tune, inplace=inplace)


class LeakyReluFwdOp(UnaryOp):
    """`leaky_relu` on `N_total` elements: `LeakyReluFwdOp(x.numel(), x.dtype, 0.2)(x)`."""

    def __init__(
        self,
        N_total: int,
        dtype: torch.dtype,
        negative_slope: float = 0.01,
        inplace: bool = False,
        *,
        kernel_map: Optional[Dict[str, Kernel]] = None,
        tune: bool = False,
    ):
        self._build_unary(
            N_total, dtype, kernel_map, tune, negative_slope=negative_slope, inplace=inplace
        )


class EluFwdOp(UnaryOp):
    """`elu` on `N_total` elements: `EluFwdOp(x.numel(), x.dtype, alpha=0.5)(x)`."""

    def __init__(
        self,
        N_total: int,
        dtype: torch.dtype,
        alpha: float = 1.0,
        inplace: bool = False,
        *,
        kernel_map: Optional[Dict[str, Kernel]] = None,
        tune: bool = False,
    ):
        self._build_unary(N_total, dtype, kernel_map, tune, alpha=alpha, inplace=inplace)


class HardtanhFwdOp(UnaryOp):
    """`hardtanh` on `N_total` elements: `HardtanhFwdOp(x.numel(), x.dtype, 0, 6)(x)`."""

    def __init__(
        self,
        N_total: int,
        dtype: torch.dtype,
        min_val: float = -1.0,
        max_val: float = 1.0,
        inplace: bool = False,
        *,
        kernel_map: Optional[Dict[str, Kernel]] = None,
        tune: bool = False,
    ):
        self._build_unary(
            N_total, dtype, kernel_map, tune, min_val=min_val, max_val=max_val, inplace=inplace
        )


class SoftplusFwdOp(UnaryOp):
    """`softplus` on `N_total` elements: `SoftplusFwdOp(x.numel(), x.dtype, beta=2)(x)`."""

    def __init__(
        self,
        N_total: int,
        dtype: torch.dtype,
        beta: float = 1.0,
        threshold: float = 20.0,
        *,
        kernel_map: Optional[Dict[str, Kernel]] = None,
        tune: bool = False,
    ):
        self._build_unary(N_total, dtype, kernel_map, tune, beta=beta, threshold=threshold)


class SigmoidFwdOp(UnaryOp):
    """`sigmoid` on `N_total` elements: `SigmoidFwdOp(x.numel(), x.dtype)(x)`."""

    def __init__(
        self,
        N_total: int,
        dtype: torch.dtype,
        *,
        kernel_map: Optional[Dict[str, Kernel]] = None,
        tune: bool = False,
    ):
        self._build_unary(N_total, dtype, kernel_map, tune)


class TanhFwdOp(UnaryOp):
    """`tanh` on `N_total` elements: `TanhFwdOp(x.numel(), x.dtype)(x)`."""

    def __init__(
        self,
        N_total: int,
        dtype: torch.dtype,
        *,
        kernel_map: Optional[Dict[str, Kernel]] = None,
        tune: bool = False,
    ):
        self._build_unary(N_total, dtype, kernel_map, tune)


class GeluFwdOp(UnaryOp):
    """`gelu` on `N_total` elements: `GeluFwdOp(x.numel(), x.dtype, approximate="tanh")(x)`."""

    def __init__(
        self,
        N_total: int,
        dtype: torch.dtype,
        *,
        approximate: str = "none",
        kernel_map: Optional[Dict[str, Kernel]] = None,
        tune: bool = False,
    ):
        self._build_unary(N_total, dtype, kernel_map, tune, approximate=approximate)


class NanToNumFwdOp(UnaryOp):
    """`nan_to_num` on `N_total` elements: `NanToNumFwdOp(x.numel(), x.dtype, nan=1)(x)`."""

    def __init__(
        self,
        N_total: int,
        dtype: torch.dtype,
        nan: float = 0.0,
        posinf: Optional[float] = None,
        neginf: Optional[float] = None,
        *,
        kernel_map: Optional[Dict[str, Kernel]] = None,
        tune: bool = False,
    ):
        self._build_unary(N_total, dtype, kernel_map, tune, nan=nan, posinf=posinf, neginf=neginf)


class ClampFwdOp(TensorClampOp):
    """`clamp` between tensors, by their shapes: `ClampFwdOp((4, 8), (8,), ())(x, low, high)`."""

    def __init__(
        self,
        input: tuple,
        min: Optional[tuple] = None,
        max: Optional[tuple] = None,
        dtype: torch.dtype = torch.float32,
        *,
        kernel_map: Optional[Dict[str, Kernel]] = None,
        tune: bool = False,
    ):
        self._build_clamp(input, {"min": min, "max": max}, dtype, kernel_map, tune)

    def forward(
        self, input: Tensor, min: Tensor | None = None, max: Tensor | None = None
    ) -> Tensor:
        return self._clamp(input, min=min, max=max)


class ClampMinFwdOp(TensorClampOp):
    """`clamp_min` with a tensor, by their shapes: `ClampMinFwdOp((4, 8), (8,))(x, bound)`."""

    def __init__(
        self,
        input: tuple,
        min: tuple,
        dtype: torch.dtype = torch.float32,
        *,
        kernel_map: Optional[Dict[str, Kernel]] = None,
        tune: bool = False,
    ):
        self._build_clamp(input, {"min": min}, dtype, kernel_map, tune)

    def forward(self, input: Tensor, min: Tensor) -> Tensor:
        return self._clamp(input, min=min)


class ClampMaxFwdOp(TensorClampOp):
    """`clamp_max` with a tensor, by their shapes: `ClampMaxFwdOp((4, 8), (8,))(x, bound)`."""

    def __init__(
        self,
        input: tuple,
        max: tuple,
        dtype: torch.dtype = torch.float32,
        *,
        kernel_map: Optional[Dict[str, Kernel]] = None,
        tune: bool = False,
    ):
        self._build_clamp(input, {"max": max}, dtype, kernel_map, tune)

    def forward(self, input: Tensor, max: Tensor) -> Tensor:
        return self._clamp(input, max=max)


class ClampScalarFwdOp(Op):
    """`clamp` between numbers, on the shape `input`: `ClampScalarFwdOp((4, 8), -1, 1)(x)`."""

    def __init__(
        self,
        input: tuple,
        min: Optional[float] = None,
        max: Optional[float] = None,
        dtype: torch.dtype = torch.float32,
        *,
        kernel_map: Optional[Dict[str, Kernel]] = None,
        tune: bool = False,
    ):
        shape = self._shape("input", input)
        self.N_total = math.prod(shape)
        self._build([shape], shape, dtype, kernel_map, tune, {"min": min, "max": max})

    def forward(self, input: Tensor) -> Tensor:
        self._check("input", input, self._shapes[0])
        return self.kernel.forward(input)


class SiluAndMulFwdOp(GatedOp):
    """`silu_and_mul`, `[M, 2N]` → `[M, N]`: `SiluAndMulFwdOp(4, 8, x.dtype)(x)`."""

    def __init__(
        self,
        M: int,
        N: int,
        dtype: torch.dtype,
        *,
        kernel_map: Optional[Dict[str, Kernel]] = None,
        tune: bool = False,
    ):
        self._build_gated(M, N, dtype, kernel_map, tune)


class GeluAndMulFwdOp(GatedOp):
    """`gelu_and_mul`, `[M, 2N]` → `[M, N]`: `GeluAndMulFwdOp(4, 8, x.dtype)(x)`."""

    def __init__(
        self,
        M: int,
        N: int,
        dtype: torch.dtype,
        *,
        kernel_map: Optional[Dict[str, Kernel]] = None,
        tune: bool = False,
    ):
        self._build_gated(M, N, dtype, kernel_map, tune)


class GeluTanhAndMulFwdOp(GatedOp):
    """Tanh `gelu_and_mul`, `[M, 2N]` → `[M, N]`: `GeluTanhAndMulFwdOp(4, 8, x.dtype)(x)`."""

    def __init__(
        self,
        M: int,
        N: int,
        dtype: torch.dtype,
        *,
        kernel_map: Optional[Dict[str, Kernel]] = None,
        tune: bool = False,
    ):
        self._build_gated(M, N, dtype, kernel_map, tune)
