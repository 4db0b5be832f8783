"""Conversions between the four layouts. Each is one pass over the result."""

from collections.abc import Iterable

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from varlen.ragged._lengths import Integers, Lengths, list_sizes, on_host, owned_on_host
from varlen.ragged._move import (
    CATTED,
    PACKED,
    Device,
    Fill,
    Side,
    converting,
    delivered,
    move,
    move_pieces,
    padded_layout,
)
from varlen.ragged._packing import packed, rank_sizes, unpack
from varlen.ragged._ragged import Ragged


def _listed(sequences: Iterable[Tensor], caller: str) -> list[Tensor]:
    listed = list(sequences)
    if not listed:
        raise ValueError(f"{caller}: expected at least one sequence")
    return listed


def cat_sequence(sequences: Iterable[Tensor], device: Device = None) -> Ragged:
    """Tensors `[len_i, *]` to a catted batch `[T, *]`.

    >>> cat_sequence([torch.tensor([1, 2]), torch.tensor([3])]).data
    tensor([1, 2, 3])
    """
    caller = "cat_sequence"
    pieces = _listed(sequences, caller)
    sizes = list_sizes(pieces, caller)
    data = move_pieces(pieces, sizes, None, None, converting(CATTED, CATTED), None, 0, caller)
    return Ragged(delivered(data, device), Lengths(sizes))


def cat_packed_sequence(sequence: PackedSequence, device: Device = None) -> Ragged:
    """A packed batch to a catted one `[T, *]`, in the original order.

    >>> cat_packed_sequence(pack_sequence([torch.tensor([1]), torch.tensor([2, 3])])).data
    tensor([1, 2, 3])
    """
    caller = "cat_packed_sequence"
    sizes, ranks = unpack(sequence, True, caller)
    data = move(sequence.data, sizes, ranks, None, converting(PACKED, CATTED), None, 0, caller)
    return Ragged(delivered(data, device), Lengths(sizes))


def cat_padded_sequence(
    sequence: Tensor,
    token_sizes: Integers,
    batch_first: bool = False,
    device: Device = None,
    *,
    padding_side: Side = "right",
) -> Ragged:
    """`[L, B, *]`, or `[B, L, *]` if `batch_first`, to a catted batch `[T, *]`.

    >>> cat_padded_sequence(torch.tensor([[1, 2], [3, 0]]), [2, 1], batch_first=True).data
    tensor([1, 2, 3])
    """
    caller = "cat_padded_sequence"
    sizes = owned_on_host(token_sizes, caller)
    route = converting(padded_layout(batch_first, padding_side, caller), CATTED)
    data = move(sequence, sizes, None, None, route, None, 0, caller)
    return Ragged(delivered(data, device), Lengths(sizes))


def pack_sequence(sequences: Iterable[Tensor], device: Device = None) -> PackedSequence:
    """Tensors `[len_i, *]`, in any order and none empty, to a packed batch.

    >>> pack_sequence([torch.tensor([1]), torch.tensor([2, 3])]).data
    tensor([2, 1, 3])
    """
    caller = "pack_sequence"
    pieces = _listed(sequences, caller)
    sizes = list_sizes(pieces, caller)
    ranks = rank_sizes(sizes)
    data = move_pieces(pieces, sizes, ranks, None, converting(CATTED, PACKED), None, 0, caller)
    return packed(delivered(data, device), sizes, ranks)


def pack_catted_sequence(
    sequence: Tensor, token_sizes: Integers, device: Device = None
) -> PackedSequence:
    """A catted batch `[T, *]` to a packed one.

    >>> pack_catted_sequence(torch.tensor([1, 2, 3]), [1, 2]).data
    tensor([2, 1, 3])
    """
    return _pack(sequence, token_sizes, CATTED, device, "pack_catted_sequence")


def pack_padded_sequence(
    sequence: Tensor,
    token_sizes: Integers,
    batch_first: bool = False,
    device: Device = None,
    *,
    padding_side: Side = "right",
) -> PackedSequence:
    """`[L, B, *]`, or `[B, L, *]` if `batch_first`, to a packed batch.

    >>> pack_padded_sequence(torch.tensor([[1, 0], [2, 3]]), [1, 2], batch_first=True).data
    tensor([2, 1, 3])
    """
    caller = "pack_padded_sequence"
    layout = padded_layout(batch_first, padding_side, caller)
    return _pack(sequence, token_sizes, layout, device, caller)


def _pack(
    sequence: Tensor, token_sizes: Integers, layout: int, device: Device, caller: str
) -> PackedSequence:
    sizes = on_host(token_sizes, caller)
    ranks = rank_sizes(sizes)
    data = move(sequence, sizes, ranks, None, converting(layout, PACKED), None, 0, caller)
    return packed(delivered(data, device), sizes, ranks)


def pad_sequence(
    sequences: Iterable[Tensor],
    batch_first: bool = False,
    padding_value: Fill = 0,
    device: Device = None,
    *,
    padding_side: Side = "right",
    total_length: int | None = None,
) -> Tensor:
    """Tensors `[len_i, *]` to `[L, B, *]`, or `[B, L, *]` if `batch_first`.

    `L` is `total_length`, by default the longest length.

    >>> pad_sequence([torch.tensor([1, 2]), torch.tensor([3])], batch_first=True).tolist()
    [[1, 2], [3, 0]]
    """
    caller = "pad_sequence"
    pieces = _listed(sequences, caller)
    route = converting(CATTED, padded_layout(batch_first, padding_side, caller))
    padded = move_pieces(pieces, None, None, None, route, total_length, padding_value, caller)
    return delivered(padded, device)


def pad_catted_sequence(
    sequence: Tensor,
    token_sizes: Integers,
    batch_first: bool = False,
    padding_value: Fill = 0,
    device: Device = None,
    *,
    padding_side: Side = "right",
    total_length: int | None = None,
) -> Tensor:
    """A catted batch `[T, *]` to `[L, B, *]`, or `[B, L, *]` if `batch_first`.

    >>> pad_catted_sequence(torch.tensor([1, 2, 3]), [2, 1], True, padding_side="left").tolist()
    [[1, 2], [0, 3]]
    """
    caller = "pad_catted_sequence"
    sizes = on_host(token_sizes, caller)
    route = converting(CATTED, padded_layout(batch_first, padding_side, caller))
    padded = move(sequence, sizes, None, None, route, total_length, padding_value, caller)
    return delivered(padded, device)


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: Fill = 0,
    device: Device = None,
    *,
    padding_side: Side = "right",
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """A packed batch to `[L, B, *]` or `[B, L, *]`, and its lengths `[B]` on the CPU.

    >>> pad_packed_sequence(pack_sequence([torch.tensor([1]), torch.tensor([2, 3])]))[1]
    tensor([1, 2])
    """
    caller = "pad_packed_sequence"
    sizes, ranks = unpack(sequence, True, caller)
    route = converting(PACKED, padded_layout(batch_first, padding_side, caller))
    padded = move(sequence.data, sizes, ranks, None, route, total_length, padding_value, caller)
    return delivered(padded, device), sizes
