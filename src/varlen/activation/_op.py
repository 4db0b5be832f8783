"""What the op classes share: building the kernel, checking a call, tuning and the roofline."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from varlen.activation._default_kernels import DEFAULT_KERNELS
from varlen.activation._table import ROWS
from varlen.activation.kernel import Kernel

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ROW_OF = {row.op: row for row in ROWS}

Shape = tuple[int, ...]


class Op:
    """A kernel built for one size and dtype, and then called like a function."""

    def _build(
        self,
        shapes: Sequence[Shape],
        result: Shape,
        dtype: torch.dtype,
        kernel_map: Mapping[str, Any] | None,
        tune: bool,
        options: dict[str, Any],
    ) -> None:
        self._name = type(self).__name__
        row = next(_ROW_OF[c.__name__] for c in type(self).__mro__ if c.__name__ in _ROW_OF)
        self._key, self._flops = row.key, row.flops
        if dtype not in _DTYPES:
            raise ValueError(
                f"{self._name}: dtype must be float16, bfloat16, float32 or float64, got {dtype}"
            )
        self.dtype = dtype
        self._shapes, self._result = shapes, result
        vars(self).update(options)

        defaults = self.default_kernel_map
        (key,) = defaults
        if unknown := [name for name in kernel_map or () if name != key]:
            raise ValueError(
                f"{self._name}: kernel_map has the key {unknown[0]!r}; the only key is {key!r}"
            )
        self.kernel_map: dict[str, type[Kernel]] = {**defaults, **(kernel_map or {})}
        chosen = self.kernel_map[key]
        if not (isinstance(chosen, type) and issubclass(chosen, Kernel)):
            raise TypeError(
                f"{self._name}: kernel_map[{key!r}] must be a subclass of Kernel, got {chosen!r}"
            )
        self.kernel = chosen(shapes, dtype, **options)
        if tune:
            self.autotune()

    @property
    def default_kernel_map(self) -> dict[str, type[Kernel]]:
        """The one key that `kernel_map` may have, and the kernel that it replaces."""
        return {self._key: DEFAULT_KERNELS[self._key]}

    def autotune(self, device: torch.device | str | None = None) -> None:
        """Times the kernel's configs and keeps the fastest; on the GPU if there is one."""
        self.kernel.autotune(*([] if device is None else [device]))

    def eval_roofline(self) -> tuple[int, int]:
        """`(flops, bytes)` of one forward call: each input read once, the result written once."""
        elements = math.prod(self._result)
        moved = elements + sum(map(math.prod, self._shapes))
        per_element = self._flops * (len(self._shapes) - 1 or 1)  # A clamp's is for each bound.
        return per_element * elements, moved * self.dtype.itemsize

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        raise NotImplementedError

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.forward(*args, **kwargs)

    def _check(self, label: str, tensor: Tensor, shape: Shape | None) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{self._name}: {label} must be a tensor, got {type(tensor).__name__}")
        if tensor.dtype != self.dtype:
            raise ValueError(
                f"{self._name}: {label} must have dtype {self.dtype}, got {tensor.dtype}"
            )
        if shape is not None and tensor.shape != shape:
            raise ValueError(
                f"{self._name}: {label} must have shape {[*shape]}, got {[*tensor.shape]}"
            )

    def _shape(self, label: str, sizes: Any) -> Shape:
        try:
            shape = tuple(map(operator.index, sizes))
        except TypeError:
            raise TypeError(
                f"{type(self).__name__}: {label} must be whole sizes, got {sizes!r}"
            ) from None
        if any(size < 0 for size in shape):
            raise ValueError(f"{type(self).__name__}: {label} must not be negative, got {[*shape]}")
        return shape


class UnaryOp(Op):
    """Takes any shape of `N_total` elements, and returns that shape."""

    inplace = False

    def _build_unary(
        self,
        N_total: int,
        dtype: torch.dtype,
        kernel_map: Mapping[str, Any] | None,
        tune: bool,
        **options: Any,
    ) -> None:
        shape = self._shape("N_total", [N_total])
        (self.N_total,) = shape
        self._build([shape], shape, dtype, kernel_map, tune, options)

    def forward(self, input: Tensor) -> Tensor:
        self._check("input", input, None)
        if input.numel() != self.N_total:
            raise ValueError(
                f"{self._name}: input must have {self.N_total} elements, got {input.numel()}"
            )
        result = self.kernel.forward(input)
        # A user's kernel need not know about `inplace`.
        return input.copy_(result) if self.inplace and result is not input else result


class GatedOp(Op):
    """`[M, 2N]` → `[M, N]`; the first half of each row is the gate."""

    def _build_gated(
        self, M: int, N: int, dtype: torch.dtype, kernel_map: Mapping[str, Any] | None, tune: bool
    ) -> None:
        self.M, self.N = self._shape("M and N", [M, N])
        self._build([(self.M, 2 * self.N)], (self.M, self.N), dtype, kernel_map, tune, {})

    def forward(self, x: Tensor) -> Tensor:
        self._check("x", x, self._shapes[0])
        return self.kernel.forward(x)


class TensorClampOp(Op):
    """x between bounds that are tensors. The result has the shape that they all broadcast to."""

    def _build_clamp(
        self,
        input: Any,
        bounds: dict[str, Any],
        dtype: torch.dtype,
        kernel_map: Mapping[str, Any] | None,
        tune: bool,
    ) -> None:
        self._bounds = {
            name: self._shape(name, shape) for name, shape in bounds.items() if shape is not None
        }
        shapes = [self._shape("input", input), *self._bounds.values()]
        try:
            result = tuple(torch.broadcast_shapes(*shapes))
        except (RuntimeError, ValueError):
            raise ValueError(
                f"{type(self).__name__}: the shapes {shapes} do not broadcast"
            ) from None
        self.N_total = math.prod(result)
        self._build(shapes, result, dtype, kernel_map, tune, dict.fromkeys(bounds) | self._bounds)

    def _clamp(self, input: Tensor, **bounds: Tensor | None) -> Tensor:
        self._check("input", input, self._shapes[0])
        given = []
        for name, bound in bounds.items():
            if (bound is None) == (name in self._bounds):
                how = "with" if bound is None else "without"
                raise ValueError(f"{self._name}: it was built {how} {name}, and must be called so")
            if bound is not None:
                self._check(name, bound, self._bounds[name])
                given.append(bound)
        return self.kernel.forward(input, *given)
