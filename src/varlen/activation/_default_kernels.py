"""The kernel that each op class runs unless told otherwise, by its key."""

from collections.abc import Callable
from typing import Any

from varlen.activation import _formulas
from varlen.activation._formulas import Formula
from varlen.activation.kernel import ClampTensorKernel, GatedKernel, Kernel, UnaryKernel

DEFAULT_KERNELS: dict[str, type[Kernel]] = {"clamp_tensor": ClampTensorKernel}


def _define(
    key: str, formula: Formula | Callable[..., Formula], base: type[Kernel] = UnaryKernel
) -> None:
    """`formula` is a constant, or a function of the dtype and the op's options."""

    def _formula(self: Any) -> Formula:
        return formula(dtype=self.dtype, **self.options) if callable(formula) else formula

    name = key.title().replace("_", "") + "Kernel"
    # Under its name in this module, where pickle looks for it.
    DEFAULT_KERNELS[key] = globals()[name] = type(name, (base,), {"_formula": _formula})


for _key in ("relu", "silu", "mish", "sigmoid", "tanh", "hardswish", "hardsigmoid"):
    _define(_key, (_key, ()))
_define("selu", _formulas.SELU)
_define("leaky_relu", lambda negative_slope, **_: ("leaky_relu", (negative_slope,)))
_define("elu", lambda alpha, **_: ("elu", (alpha, 1.0)))
_define("softplus", lambda beta, threshold, **_: ("softplus", (beta, threshold)))
_define("gelu", lambda approximate, **_: _formulas.gelu(approximate))
_define("hardtanh", lambda min_val, max_val, **_: _formulas.hardtanh(min_val, max_val))
_define("clamp", lambda min, max, **_: _formulas.clamp(min, max))
_define("nan_to_num", _formulas.nan_to_num)
_define("silu_and_mul", ("silu", ()), GatedKernel)
_define("gelu_and_mul", _formulas.gelu("none"), GatedKernel)
_define("gelu_tanh_and_mul", _formulas.gelu("tanh"), GatedKernel)
