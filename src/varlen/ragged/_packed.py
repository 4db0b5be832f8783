"""Ops on torch's PackedSequence."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from varlen.ragged._lengths import list_sizes, longer_than
from varlen.ragged._move import (
    CATTED,
    PACKED,
    Device,
    Route,
    converting,
    delivered,
    move,
    move_pieces,
    rolling,
    slicing,
)
from varlen.ragged._packing import packed, rank_sizes, unpack
from varlen.ragged._ragged import Catted, require_alike, split_batches


def _rearranged(sequence: PackedSequence, route: Route, caller: str) -> PackedSequence:
    sizes, _ = unpack(sequence, False, caller)
    data, batch_sizes, order, ranks = sequence
    data = move(data, sizes, None, None, route, data.shape[0], 0, caller)
    return PackedSequence(data, batch_sizes, order, ranks)


def reverse_packed_sequence(sequence: PackedSequence) -> PackedSequence:
    """Flips each sequence.

    >>> reverse_packed_sequence(pack_sequence([torch.tensor([1, 2]), torch.tensor([3])])).data
    tensor([2, 3, 1])
    """
    route = slicing(PACKED, PACKED, None, None, -1)
    return _rearranged(sequence, route, "reverse_packed_sequence")


def roll_packed_sequence(sequence: PackedSequence, shifts: int) -> PackedSequence:
    """Rotates each sequence: `out[t] = in[(t - shifts) % len]`.

    >>> roll_packed_sequence(pack_sequence([torch.tensor([1, 2, 3])]), 1).data
    tensor([3, 1, 2])
    """
    return _rearranged(sequence, rolling(PACKED, shifts), "roll_packed_sequence")


def _one_each(sequence: PackedSequence, route: Route, unsort: bool, caller: str) -> Tensor:
    sizes, ranks = unpack(sequence, unsort, caller)
    return move(sequence.data, sizes, ranks, None, route, sizes.shape[0], 0, caller)


def select_head(sequence: PackedSequence, unsort: bool = True) -> Tensor:
    """The first token of each sequence, `[B, *]`; longest sequence first unless `unsort`.

    >>> select_head(pack_sequence([torch.tensor([1]), torch.tensor([2, 3])]))
    tensor([1, 2])
    """
    return _one_each(sequence, slicing(PACKED, CATTED, 0, 1, 1), unsort, "select_head")


def select_last(sequence: PackedSequence, unsort: bool = True) -> Tensor:
    """The last token of each sequence, `[B, *]`; longest sequence first unless `unsort`.

    >>> select_last(pack_sequence([torch.tensor([1]), torch.tensor([2, 3])]))
    tensor([1, 3])
    """
    return _one_each(sequence, slicing(PACKED, CATTED, -1, None, 1), unsort, "select_last")


def _shortened(sequence: PackedSequence, by: int, route: Route, caller: str) -> PackedSequence:
    if by < 0:
        raise ValueError(f"{caller}: the number of tokens to drop must be at least 0, got {by}")
    sizes, _ = unpack(sequence, False, caller)
    data, batch_sizes, order, ranks = sequence
    sizes = longer_than(sizes, by, order, f"{caller}: sequence")
    data = move(data, sizes, None, None, route, None, 0, caller)
    return PackedSequence(data, batch_sizes[by:], order, ranks)


def select_tail(sequence: PackedSequence, drop_first_n: int = 1) -> PackedSequence:
    """Drops the first tokens of each sequence. Every length must exceed `drop_first_n`.

    >>> select_tail(pack_sequence([torch.tensor([1, 2, 3]), torch.tensor([4, 5])])).data
    tensor([2, 5, 3])
    """
    route = slicing(PACKED, PACKED, drop_first_n, None, 1)
    return _shortened(sequence, drop_first_n, route, "select_tail")


def select_init(sequence: PackedSequence, drop_last_n: int = 1) -> PackedSequence:
    """Drops the last tokens of each sequence. Every length must exceed `drop_last_n`.

    >>> select_init(pack_sequence([torch.tensor([1, 2, 3]), torch.tensor([4, 5])])).data
    tensor([1, 4, 2])
    """
    route = slicing(PACKED, PACKED, 0, -drop_last_n if drop_last_n else None, 1)
    return _shortened(sequence, drop_last_n, route, "select_init")


def reduce_catted_sequences(sequences: Iterable[Catted], device: Device = None) -> PackedSequence:
    """Packs the sentences of many documents, each a catted batch, for a two-level RNN.

    The `unsorted_indices` are packed by document, so the final states of an RNN come out as the
    `data` of a packed batch of documents.

    >>> documents = [(torch.tensor([1, 2]), [2]), (torch.tensor([3, 4, 5, 6]), [1, 3])]
    >>> reduce_catted_sequences(documents).unsorted_indices
    tensor([2, 1, 0])
    """
    caller = "reduce_catted_sequences"
    pieces, sentence_sizes = split_batches(sequences, caller, "document")
    sizes = torch.cat(sentence_sizes)
    counts = longer_than(list_sizes(sentence_sizes, caller), 0, None, f"{caller}: document")
    ranks = rank_sizes(sizes)
    route = converting(CATTED, PACKED)
    try:
        data = move_pieces(pieces, sizes, ranks, None, route, None, 0, caller)
    except ValueError:
        require_alike(pieces, caller, "document")
        for number, lengths in enumerate(sentence_sizes):
            if not lengths.all():
                place = f"document {number}: sentence {int(lengths.argmin())}"
                raise ValueError(f"{caller}: {place} is empty") from None
        raise
    by_document = move(ranks, counts, rank_sizes(counts), None, route, None, 0, caller)
    return packed(delivered(data, device), sizes, by_document)
