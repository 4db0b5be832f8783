"""The gated delta rule and Mamba 2's scan: their arguments, and the one op behind both."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from varlen import _core
from varlen._dispatch import define_op
from varlen.nn import _chunked_scan, _fla_scan
from varlen.nn._arguments import (
    autocast,
    dense_rows,
    require_dtype,
    require_floats,
    require_shape,
    wide,
)
from varlen.nn._derivatives import Plain, first_backward, second_backward
from varlen.nn._products import column_sums
from varlen.nn._segments import Segments, require_segments

# Heads that share q and k run together, but no more of them than have their states in a cache.
_TEAM_SIZES = (4, 3, 2, 1)
# A task is a team on one prefix tree. From this many trees on, teams of 8 give enough tasks.
_MANY_TREES = 8


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    segments: Segments,
    scale: float | None = None,
) -> Tensor:
    """Gated DeltaNet's recurrence along each path, as in Qwen 3.5.

    `q` and `k` are `[T, Hk, K]`, `v` is `[T, H, V]` where `Hk` divides `H`, and `g` and `beta` are
    `[T, H]`; the result is `[T, H, V]`. From `S = 0`, a token does `S ← exp(g) S`, then
    `S ← S + k ⊗ beta (v − Sᵀk)`, and gives `scale Sᵀq`. `scale` defaults to `K ** -0.5`.

        output = gated_delta_rule(q, k, v, g, beta, Segments([120, 75]))
    """
    caller = "gated_delta_rule"
    require_floats(caller, q=q, k=k, v=v, g=g, beta=beta)
    q, k, v = _checked(caller, segments, {"q": q, "k": k, "v": v}, {"g": g, "beta": beta})
    if scale is not None and not -math.inf < scale < math.inf:
        raise ValueError(f"{caller}: scale must be finite, got {scale}")
    scale = q.shape[2] ** -0.5 if scale is None else float(scale)
    g, beta = g.to(wide(q.dtype)), beta.to(wide(q.dtype))
    if _fla_scan.takes(q, k, v, g, beta, delta=True):
        return _fla_scan.scan(q, k, v, g, beta, segments, True, scale)
    return _scan(q, k, v, g, beta, None, segments.lengths, segments._parents, scale)


def state_space_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    segments: Segments,
    D: Tensor | None = None,
) -> Tensor:
    """Mamba 2's recurrence along each path.

    `x` is `[T, H, P]`, `dt` `[T, H]`, `A` and `D` are `[H]`, and `B` and `C` `[T, G, N]` where `G`
    divides `H`; the result is `[T, H, P]`. From `S = 0`, a token does
    `S ← exp(dt A) S + dt x ⊗ B`, and gives `S C`, plus `D x` if there is a `D`.

        output = state_space_scan(x, dt, A, B, C, Segments([120, 75]))
    """
    caller, per_head = "state_space_scan", {"A": A} if D is None else {"A": A, "D": D}
    require_floats(caller, x=x, dt=dt, B=B, C=C, **per_head)
    C, B, x = _checked(caller, segments, {"C": C, "B": B, "x": x}, {"dt": dt})
    for name, tensor in per_head.items():
        require_shape(caller, name, tensor, x.shape[1])
    dt, A, D = dt.to(wide(x.dtype)), A.to(wide(x.dtype)), None if D is None else D.to(wide(x.dtype))
    if _fla_scan.takes(C, B, x, dt, A, delta=False):
        output = _fla_scan.scan(C, B, x, dt * A, dt, segments, False, 1.0)
        return output if D is None else output.addcmul(x, D[:, None].to(x.dtype))
    return _scan(C, B, x, A, dt, D, segments.lengths, segments._parents, 1.0)


def _checked(
    caller: str, segments: Any, heads: dict[str, Tensor], gates: dict[str, Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """`heads` has the queries, keys and values under the caller's names for them."""
    (q_name, k_name, v_name), (q, k, v) = heads, [autocast(each) for each in heads.values()]
    require_shape(caller, v_name, v, "T", "H", "width")
    require_shape(caller, q_name, q, v.shape[0], "heads", "width")
    require_shape(caller, k_name, k, *q.shape)
    for name, tensor in zip(heads, (q, k, v), strict=True):
        require_dtype(caller, name, tensor, v_name, v.dtype)
        if tensor.shape[1] == 0 or tensor.shape[2] == 0:
            raise ValueError(f"{caller}: {name} has no heads or no width: {list(tensor.shape)}")
    if v.shape[1] % k.shape[1]:
        raise ValueError(
            f"{caller}: {k_name} has {k.shape[1]} heads, which does not divide {v_name}'s "
            f"{v.shape[1]}"
        )
    for name, tensor in gates.items():
        require_shape(caller, name, tensor, *v.shape[:2])
    require_segments(caller, segments, v_name, v.shape[0])
    return q, k, v


def _has_kernel(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _is_delta(decay: Tensor) -> bool:
    """The op's `decay` is the delta rule's `g`, or else `A`."""
    return decay.ndim == 2


def _plain(lengths: Tensor, parents: Tensor | None, scale: float) -> Plain:
    def plain(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, *skip: Tensor) -> Any:
        g = decay if _is_delta(decay) else beta * decay
        output = _chunked_scan.scan(q, k, v, g, beta, lengths, parents, _is_delta(decay)) * scale
        return (output + skip[0][:, None] * v if skip else output).to(v.dtype)

    return plain


def _given(inputs: Any) -> list[Tensor]:
    return [each for each in inputs if each is not None]


def _for_core(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, skip: Tensor | None
) -> Any:
    g = decay if _is_delta(decay) else beta * decay
    skip = None if skip is None else skip.contiguous()
    return dense_rows(q), dense_rows(k), dense_rows(v), g.contiguous(), beta.contiguous(), skip


def _team_size(q: Tensor, v: Tensor, lengths: Tensor, parents: Tensor | None) -> int:
    trees = (lengths if parents is None else lengths[parents < 0]).count_nonzero()
    sizes = (8, *_TEAM_SIZES) if trees >= _MANY_TREES else _TEAM_SIZES
    return next(size for size in sizes if v.shape[1] // q.shape[1] % size == 0)


def _allocate(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return v.new_empty(v.shape)


def _run(*args: Any) -> Tensor:
    *inputs, lengths, parents, scale = args
    q, _, v, decay, _, _ = inputs
    if not _has_kernel(q):
        with torch.autocast(q.device.type, enabled=False):
            return _plain(lengths, parents, scale)(*_given(inputs))
    output, size = _allocate(*inputs), _team_size(q, v, lengths, parents)
    _core.scan(_for_core(*inputs), output, lengths, parents, _is_delta(decay), scale, size, None)
    return output


def _allocate_grads(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """The last is left as it is if there is no `skip`."""
    return *(each.new_empty(each.shape) for each in args[:5]), args[4].new_empty(grad.shape[1])


def _run_backward(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    *inputs, lengths, parents, scale = args
    q, _, v, decay, beta, skip = inputs
    (rows, groups, width), heads = q.shape, v.shape[1]
    d_skip = beta.new_empty(heads)
    if not _has_kernel(q):
        found = first_backward(_plain(lengths, parents, scale), grad, *_given(inputs))
        return (*(each.clone(memory_format=torch.contiguous_format) for each in found), d_skip)[:6]
    size = _team_size(q, v, lengths, parents)
    parts = heads // groups // size
    shape, dtype = (rows, groups * parts, width), q.dtype if parts == 1 else beta.dtype
    d_q, d_k = (q.new_empty(shape, dtype=dtype) for _ in "qk")
    d_v, d_g, d_beta = v.new_empty(v.shape), beta.new_empty(beta.shape), beta.new_empty(beta.shape)
    d_skips = None if skip is None else beta.new_empty(beta.shape)
    wanted, options = (d_q, d_k, d_v, d_g, d_beta, d_skips), (_is_delta(decay), scale, size)
    _core.scan(_for_core(*inputs), dense_rows(grad), lengths, parents, *options, wanted)
    if parts > 1:
        by_part = (each.view(rows, groups, parts, width).unbind(2) for each in (d_q, d_k))
        d_q, d_k = (functools.reduce(torch.add, each).to(q.dtype) for each in by_part)
    if not _is_delta(decay):
        d_g, d_beta = column_sums(d_g * beta), d_beta.add_(d_g * decay)
    return d_q, d_k, d_v, d_g, d_beta, d_skip if d_skips is None else column_sums(d_skips)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:-1])
    ctx.scale = inputs[-1]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    *grads, d_skip = _scan_backward(grad, *saved, ctx.scale)
    return *grads, None if saved[5] is None else d_skip, None, None, None


def _second_backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, lengths, parents = ctx.saved_tensors
    found = second_backward(_plain(lengths, parents, ctx.scale), cotangents, *_given(tensors))
    return *found, *(None,) * (10 - len(found))


_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor decay, Tensor beta, Tensor? skip, Tensor lengths, "
    "Tensor? parents, float scale"
)
_scan = define_op(
    "scan", f"({_ARGUMENTS}) -> Tensor", _run, fake=_allocate, save=_save, backward=_backward
)
_scan_backward = define_op(
    "scan_backward",
    f"(Tensor grad, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run_backward,
    fake=_allocate_grads,
    save=_save,
    backward=_second_backward,
)
