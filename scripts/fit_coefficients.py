"""Fits the activations' polynomials, and writes csrc/activation/coefficients.h.

Run it as `python scripts/fit_coefficients.py`, then `make format`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
HEADER = Path(__file__).resolve().parents[1] / "csrc" / "activation" / "coefficients.h"
GELU_ROOT = 0.7517915246935645  # GELU's slope is zero at minus this.
HALF_LN2 = math.log(2) / 2


@dataclass(frozen=True)
class Fit:
    name: str
    comment: str
    function: Callable[[Array], Array]
    interval: tuple[float, float]
    degrees: tuple[int | None, int | None]  # for 16-bit results, and for float32
    leading: tuple[float, ...] = ()  # the first coefficients, where they must be exact
    remainder: bool = False  # The caller adds the leading 1 itself, which saves a rounding.


def scaled_tail(a: Array) -> Array:
    """Φ(-a) exp(a² / 2)."""
    return np.vectorize(math.erfc)(a / math.sqrt(2)) / 2 * np.exp(a * a / 2)


def gelu_value(w: Array) -> Array:
    a = 2 * w / (1 - w)
    return scaled_tail(a) * (a + 2)


def gelu_slope(w: Array) -> Array:
    a = 2 * w / (1 - w)
    return (scaled_tail(a) - a / math.sqrt(2 * math.pi)) / (GELU_ROOT - a)


FITS = (
    Fit("exp2", "2ˣ", np.exp2, (-0.5, 0.5), (4, None)),
    Fit("exp", "eˣ", np.exp, (-HALF_LN2, HALF_LN2), (None, 6), (1, 1)),
    Fit(
        "expm1",
        "(eˣ - 1) / x",
        lambda x: np.expm1(x) / x,
        (-HALF_LN2, HALF_LN2),
        (3, 5),
        (1,),
        True,
    ),
    Fit("log1p", "log(1 + x) / x", lambda x: np.log1p(x) / x, (0, 1), (5, 9), (1,), True),
    Fit(
        "gelu_value",
        "(a + 2) Φ(-a) exp(a² / 2), in x = a / (a + 2)",
        gelu_value,
        (0, 14.5 / 16.5),
        (5, 11),
        (1,),
        True,
    ),
    Fit(
        "gelu_slope",
        "gelu'(-a) exp(a² / 2) / (kGeluRoot - a), in x = a / (a + 2)",
        gelu_slope,
        (0, 14.5 / 16.5),
        (4, 8),
        (0.5 / GELU_ROOT,),
    ),
)


def minimax(fit: Fit, degree: int) -> tuple[list[float], float]:
    """The float32 coefficients of least worst relative error, and that error.

    Each coefficient is rounded before the higher ones are fitted again, so they make up for it.
    """
    low, high = fit.interval
    x = (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(400) + 0.5) / 400)
    basis = np.vander(x, degree + 1, increasing=True) / fit.function(x)[:, None]
    fixed = [float(np.float32(value)) for value in fit.leading]
    while (count := len(fixed)) <= degree:
        free, target = basis[:, count:], 1 - basis[:, :count] @ fixed
        weights = np.ones_like(x)
        for _ in range(60):  # Lawson's iteration: weight moves to where the error is largest.
            root = np.sqrt(weights / weights.sum())
            solution = np.linalg.lstsq(free * root[:, None], target * root)[0]
            weights = root**2 * np.abs(free @ solution - target)
        fixed.append(float(np.float32(solution[0])))
    return fixed, float(np.abs(basis @ fixed - 1).max())


def function_text(fit: Fit) -> str:
    calls, errors = [], []
    for degree, label in zip(fit.degrees, ("16 bits", "float"), strict=True):
        if degree is not None:
            coefficients, error = minimax(fit, degree)
            coefficients = coefficients[fit.remainder :]
            calls.append(f"return polynomial(x, {', '.join(f'{c:.9g}' for c in coefficients)});")
            errors.append(f"{error:.1e} for {label}")
    both = len(calls) == 2
    subject = "1 + x times this is " * fit.remainder + fit.comment
    return (
        f"// {subject}, on [{fit.interval[0]:.3g}, {fit.interval[1]:.3g}].\n"
        f"// Relative error: {', '.join(errors)}.\n"
        f"template <{'class T, ' * both}Lane V>\n"
        f"VARLEN_INLINE V fitted_{fit.name}(V x) {{\n"
        + ("if constexpr (sizeof(T) == 2) {{ {} }} else {{ {} }}" if both else "{}").format(*calls)
        + "\n}\n"
    )


def header_text() -> str:
    return (
        "// Written by scripts/fit_coefficients.py. T is the type that the result is stored as.\n"
        '#pragma once\n\n#include "base/math.h"\n\n'
        "namespace varlen::activation {\ninline namespace VARLEN_LANES {\n\n"
        f"inline constexpr double kGeluRoot = {GELU_ROOT};\n\n"
        + "\n".join(map(function_text, FITS))
        + "\n}  // namespace VARLEN_LANES\n}  // namespace varlen::activation\n"
    )


if __name__ == "__main__":
    HEADER.write_text(header_text())
