"""Attention over catted samples: each token sees its own sample and no other."""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from varlen.model.length_groups import LengthGroups


@dataclass(frozen=True)
class Options:
    causal: bool
    scale: float | None = None
    window: int | None = None  # a token sees those fewer than this many places away
    dropout: float = 0.0
    softcap: float | None = None


def attend(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, longest: int, options: Options
) -> Tensor:
    """`[T, heads, D]` from a query of that shape; keys and values may have fewer heads."""
    device = query.device.type
    if torch.is_autocast_enabled(device) and query.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if options.softcap is not None or not flash_takes(query, query.shape[-1]):
        return _attend_by_groups(query, key, value, cu_seqlens, options)  # type: ignore[no-any-return]
    # This is the kernel behind torch.nn.attention.varlen.varlen_attn, which itself has no dropout
    # and reaches it through a Python op in each direction.
    reach = None if options.window is None else options.window - 1
    output: Tensor = torch.ops.aten._flash_attention_forward.default(
        query,
        key,
        value,
        cu_seqlens,
        cu_seqlens,
        longest,
        longest,
        options.dropout,
        options.causal,
        False,
        scale=options.scale,
        window_size_left=reach,
        window_size_right=0 if options.causal and reach is not None else reach,
    )[0]
    return output


def flash_takes(like: Tensor, head_width: int) -> bool:
    """Whether the FlashAttention kernel takes such heads, with the dtype and device of `like`."""
    return (
        like.is_cuda
        and like.dtype in (torch.float16, torch.bfloat16)
        and head_width % 8 == 0
        and head_width <= _widest_flash_head(like.device.index)
    )


@torch.compiler.assume_constant_result
def _widest_flash_head(device: int) -> int:
    return _widest_for(device)


@functools.cache
def _widest_for(device: int) -> int:
    capability = torch.cuda.get_device_capability(device)
    if capability < (8, 0) or not torch.backends.cuda.is_flash_attention_available():
        return 0
    # Wider heads need more shared memory in backward than other GPUs have.
    return 256 if capability in ((8, 0), (9, 0)) else 192


@torch.compiler.disable  # the groups' shapes depend on the batch's lengths
def _attend_by_groups(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, options: Options
) -> Tensor:
    groups = LengthGroups.of(cu_seqlens)
    blocks = zip(groups.pad(query), groups.pad(key), groups.pad(value), groups.lengths, strict=True)
    return groups.cat([_attend_padded(*block, options) for block in blocks])


def _attend_padded(
    query: Tensor, key: Tensor, value: Tensor, lengths: Tensor, options: Options
) -> Tensor:
    """Attention over `[B, L, heads, D]`, padded on the right."""
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    mask = _mask(lengths, query.shape[2], options)
    repeats = query.shape[1] // key.shape[1]
    if repeats > 1 and (query.is_cuda or options.softcap is not None):
        # Of SDPA's lean CUDA kernels, only the 16-bit ones take grouped heads.
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    if options.softcap is None:
        output = F.scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask=mask,
            dropout_p=options.dropout,
            is_causal=mask is None,
            scale=options.scale,
            enable_gqa=query.shape[1] != key.shape[1],
        )
    else:
        scale = query.shape[-1] ** -0.5 if options.scale is None else options.scale
        scores = torch.tanh(query @ key.mT * (scale / options.softcap)) * options.softcap
        weights = scores.masked_fill(~mask, -torch.inf).softmax(-1, torch.float32)  # type: ignore[operator]
        output = F.dropout(weights.to(value.dtype), options.dropout) @ value
    return output.transpose(1, 2)


def _mask(lengths: Tensor, padded: int, options: Options) -> Tensor | None:
    """Which keys each query sees, or None where SDPA's own causal mask is the right one."""
    window = options.window if options.window is not None and options.window < padded else None
    if options.causal and window is None and options.softcap is None:
        return None
    places = torch.arange(padded, device=lengths.device)
    real = (places < lengths[:, None])[:, None, None, :]
    if not options.causal and window is None:
        return real
    behind = places[:, None] - places
    near = behind.abs() < (window or padded)
    # No real token sees padding under a causal mask. Padding sees itself, so no row is all -inf.
    return near & (behind >= 0) if options.causal else near & real | (behind == 0)
