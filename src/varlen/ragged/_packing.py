"""Between lengths and the bookkeeping of torch's PackedSequence."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from varlen import _core
from varlen._dispatch import define_op
from varlen.ragged._lengths import (
    fetch,
    new_integers,
    remember,
    require_integers,
    rows_of,
    send,
    unknown_size,
)

# Each sequence's place in the sorted batch. The sort is torch's own, since the order in which it
# leaves equal lengths is the one to match; inside an op, the compiler cannot swap it for another.
rank_sizes = define_op(
    "ragged_rank_sizes",
    "(Tensor sizes) -> Tensor",
    lambda sizes: _core.ragged_invert(torch.sort(sizes, descending=True)[1]),
    fake=lambda sizes: new_integers(sizes.shape[0]),
)


def _describe(sizes: Tensor, ranks: Tensor, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    order = _core.ragged_invert(ranks)
    return _core.ragged_batch_sizes(sizes), send(order, device), send(ranks.clone(), device)


def _fake_describe(sizes: Tensor, ranks: Tensor, device: torch.device) -> tuple[Tensor, ...]:
    count = ranks.shape[0]
    return new_integers(unknown_size()), new_integers(count, device), new_integers(count, device)


_describe_packed = define_op(
    "ragged_describe_packed",
    "(Tensor sizes, Tensor ranks, Device device) -> (Tensor, Tensor, Tensor)",
    _describe,
    fake=_fake_describe,
)


def packed(data: Tensor, sizes: Tensor, ranks: Tensor) -> PackedSequence:
    """Wraps packed rows, given lengths that the move has checked."""
    return PackedSequence(data, *_describe_packed(sizes, ranks, data.device))


def _read(indices: Tensor | None, needed: bool, caller: str, name: str) -> Tensor | None:
    if indices is None or (not needed and not indices.is_cpu):
        return None
    if indices.is_cpu and indices.dtype is torch.int64:
        return indices.contiguous()
    require_integers(indices, caller, name)
    # An RNN hands the same tensors on, so those that torch made cost one wait and no more.
    host = fetch(indices)
    remember(indices, host)
    return host


def _unpack(
    batch_sizes: Tensor,
    rows: int | None,
    order: Tensor | None,
    ranks: Tensor | None,
    unsort: bool,
    caller: str,
) -> tuple[Tensor, Tensor]:
    order = _read(order, unsort, caller, "sorted_indices")
    ranks = _read(ranks, unsort, caller, "unsorted_indices")
    return _core.ragged_unpack_sizes(batch_sizes.contiguous(), rows, order, ranks, unsort, caller)


def _fake_unpack(_: Tensor, rows: Any, order: Any, ranks: Any, *rest: Any) -> tuple[Tensor, Tensor]:
    indices = ranks if order is None else order
    count = unknown_size() if indices is None else indices.shape[0]
    return new_integers(count), new_integers(count)


unpack_sizes = define_op(
    "ragged_unpack_sizes",
    "(Tensor batch_sizes, SymInt? rows, Tensor? order, Tensor? ranks, bool unsort, str caller)"
    " -> (Tensor, Tensor)",
    _unpack,
    fake=_fake_unpack,
)


def unpack(sequence: PackedSequence, unsort: bool, caller: str) -> tuple[Tensor, Tensor]:
    """Checks a packed batch. Returns its lengths and ranks, in sorted order unless `unsort`."""
    if not isinstance(sequence, PackedSequence):
        raise TypeError(f"{caller}: expected a PackedSequence, got {type(sequence).__name__}")
    data, batch_sizes, order, ranks = sequence
    return unpack_sizes(batch_sizes, rows_of(data, caller), order, ranks, unsort, caller)
