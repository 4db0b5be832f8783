"""Measures the activations' errors against float64, for the tests and for the docs.

`python -m scripts.activation_errors` makes a table of docs/activations.md, for the GPU if there is
one, and `python -m benchmarks.publish` puts it there.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from benchmarks.tables import report
from varlen.activation._table import WORKLOADS, Workload

# Near a slope's zero, its ULP is far below what any formula in float32 can resolve.
SLOPE_FLOOR = 2.0**-22

UNARY = [each for each in WORKLOADS if each.row.shapes(1, 1) == [(1, 1)]]


def inputs_for(dtype: torch.dtype, count: int = 1 << 17) -> Tensor:
    """Every value of a 16-bit type. Otherwise all exponents, and denser where the curves bend."""
    if dtype.itemsize == 2:
        return torch.arange(1 << 16, dtype=torch.int32).to(torch.int16).view(dtype)
    part = count // 4
    patterns = (torch.arange(part) * 2654435761).to(torch.int32).view(torch.float32)
    sweeps = [torch.linspace(-end, end, part, dtype=torch.float64) for end in (4, 16, 120)]
    special = torch.tensor([0.0, -0.0, 3, -3, 1, -1, torch.inf, -torch.inf, torch.nan])
    return torch.cat([each.to(dtype) for each in (patterns, *sweeps, special)])


def value_and_slopes(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    leaves = [each.detach().requires_grad_() for each in inputs]
    value = function(*leaves)
    return [value.detach(), *torch.autograd.grad(value, leaves, torch.ones_like(value))]


def truth(workload: Workload, x: Tensor) -> list[Tensor]:
    """The value and the slope in float64. At ±inf they are the limits."""
    if workload.row.key == "nan_to_num":  # Its defaults depend on the dtype.
        return [each.double() for each in value_and_slopes(workload.reference, [x])]
    return value_and_slopes(workload.reference, [x.double().clamp(-1e100, 1e100)])


def ulp_errors(got: Tensor, wanted: Tensor, floor: float = 0.0) -> Tensor:
    """In units of `wanted`'s last place in `got`'s dtype, or of `floor` where that is larger."""
    info = torch.finfo(got.dtype)
    exponent = torch.frexp(wanted.abs().clamp(info.tiny, info.max)).exponent - 1
    unit = (torch.exp2(exponent.double()) * info.eps).clamp(min=floor)
    errors = ((got.double() - wanted).abs() / unit).nan_to_num(nan=torch.inf, posinf=torch.inf)
    same = (got.isinf() & (got == wanted.to(got.dtype))) | (got.isnan() & wanted.isnan())
    return errors.masked_fill(same, 0)


def errors(workload: Workload, function: Callable[..., Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    """Those of the value and of the slope, at each input.

    A slope's unit is at least its allowance over the ULPs allowed: 1 in 16 bits, 4 in float32.
    """
    value, slope = value_and_slopes(function, [x])
    true_value, true_slope = truth(workload, x)
    floor = SLOPE_FLOOR if x.itemsize == 2 else SLOPE_FLOOR / 4
    return ulp_errors(value, true_value), ulp_errors(slope, true_slope, floor)


def worst_errors(workload: Workload, dtype: torch.dtype, device: str) -> list[str]:
    """Ours and torch's over the finite inputs: a cell for the value, and one for the slope."""
    x = inputs_for(dtype, 1 << 20).to(device)
    x = x[x.isfinite()]
    ours, theirs = (errors(workload, each, x) for each in (workload.function, workload.peer))
    return [" / ".join(map(_worst, pair)) for pair in zip(ours, theirs, strict=True)]


def _worst(found: Tensor) -> str:
    worst = found.max().item()
    return f"{worst:.2f}" if worst < 10 else f"{worst:.0f}" if worst < 1e4 else f"{worst:.0e}"


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
    header = [f"{label} {kind}" for label in dtypes for kind in ("value", "slope")]
    rows = [
        [each.name, *(c for dtype in dtypes.values() for c in worst_errors(each, dtype, device))]
        for each in UNARY
        if each.is_first or "approximate" in each.options
    ]
    report("activation-errors", "Worst error in ULP, varlen / torch", ["", *header], rows, device)


if __name__ == "__main__":
    main()
