"""Folds each sequence with any associative function, in a logarithmic number of batched calls."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from varlen import _core
from varlen.ragged._lengths import Integers, longer_than, on_host
from varlen.ragged._move import (
    CATTED,
    PACKED,
    converting,
    move,
    move_pieces,
    padded_layout,
    slicing,
)
from varlen.ragged._packing import unpack_sizes

_LEFTS = slicing(CATTED, CATTED, 0, -1, 2)
_RIGHTS = slicing(CATTED, CATTED, 1, None, 2)
_WITHIN = converting(CATTED, CATTED)


@dataclass(frozen=True)
class TreeReduceIndices:
    """The plan of a tree reduction. It serves any tensor with these lengths, on any device."""

    _layout: int
    _sizes: Tensor
    # For each level: the lengths, and the runs of its results followed by those of its input.
    _levels: list[tuple[Tensor, Tensor]]
    # The runs that make the next level: each sequence's results, then its odd token out.
    _kept: Tensor


def _plan(layout: int, sizes: Tensor, caller: str) -> TreeReduceIndices:
    longest = _core.ragged_measure(sizes, None, caller)[1]
    level = sizes = longer_than(sizes, 0, None, f"{caller}: sequence")
    levels = []
    for _ in range(max(longest - 1, 0).bit_length()):
        pairs, odd = level >> 1, level & 1
        levels.append((level, torch.cat([pairs, torch.stack([level - odd, odd], 1).flatten()])))
        level = pairs + odd
    numbers = torch.arange(len(sizes), device="cpu")
    kept = torch.stack([numbers, len(sizes) + 2 * numbers + 1], 1).flatten()
    return TreeReduceIndices(layout, sizes, levels, kept)


def tree_reduce_catted_indices(token_sizes: Integers) -> TreeReduceIndices:
    """The plan for a catted tensor `[T, *]`. No sequence may be empty.

    >>> tree_reduce_sequence(torch.add)(torch.ones(3), tree_reduce_catted_indices([1, 2]))
    tensor([1., 2.])
    """
    caller = "tree_reduce_catted_indices"
    return _plan(CATTED, on_host(token_sizes, caller), caller)


def tree_reduce_padded_indices(
    token_sizes: Integers, batch_first: bool = False
) -> TreeReduceIndices:
    """The plan for `[L, B, *]`, or `[B, L, *]` if `batch_first`. No sequence may be empty.

    >>> tree_reduce_sequence(torch.add)(torch.ones(3, 2), tree_reduce_padded_indices([1, 3]))
    tensor([1., 3.])
    """
    caller = "tree_reduce_padded_indices"
    return _plan(padded_layout(batch_first, "right", caller), on_host(token_sizes, caller), caller)


def tree_reduce_packed_indices(batch_sizes: Integers) -> TreeReduceIndices:
    """The plan for the `data` of a packed batch. The result has the longest sequence first.

    >>> tree_reduce_sequence(torch.add)(torch.ones(3), tree_reduce_packed_indices([2, 1]))
    tensor([2., 1.])
    """
    caller = "tree_reduce_packed_indices"
    batch_sizes = on_host(batch_sizes, caller, "batch_sizes")
    return _plan(PACKED, unpack_sizes(batch_sizes, None, None, None, False, caller)[0], caller)


def tree_reduce_sequence(
    fn: Callable[[Tensor, Tensor], Tensor],
) -> Callable[[Tensor, TreeReduceIndices], Tensor]:
    """Makes `reduce(tensor, indices)`, which folds each sequence to one row: `[B, *]`.

    `fn(left, right)` takes two batches `[N, *]` and returns one. It must be associative, but need
    not commute. It is called ⌈log₂ L⌉ times.

    >>> indices = tree_reduce_catted_indices([3, 1])
    >>> tree_reduce_sequence(torch.add)(torch.tensor([1, 2, 3, 4]), indices)
    tensor([6, 4])
    """
    caller = "tree_reduce_sequence"

    @functools.wraps(fn)
    def reduce(tensor: Tensor, indices: TreeReduceIndices) -> Tensor:
        if indices._layout != CATTED or not indices._levels:
            route = converting(indices._layout, CATTED)
            tensor = move(tensor, indices._sizes, None, None, route, None, 0, caller)
        for sizes, runs in indices._levels:
            left = move(tensor, sizes, None, None, _LEFTS, None, 0, caller)
            right = move(tensor, sizes, None, None, _RIGHTS, left.shape[0], 0, caller)
            joined = fn(left, right)
            if joined.shape != left.shape:
                found = f"{list(left.shape)}, got {list(joined.shape)}"
                raise ValueError(f"{caller}: fn must return the shape that it takes, {found}")
            # Under autocast, fn may return another dtype than it took.
            pieces = [joined, tensor.to(joined.dtype)]
            rows = tensor.shape[0] - left.shape[0]
            tensor = move_pieces(pieces, runs, None, indices._kept, _WITHIN, rows, 0, caller)
        return tensor

    return reduce
