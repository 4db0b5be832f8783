"""Sequences of different lengths: list, catted, padded and packed, and the ops on them."""

from varlen.ragged._convert import (
    cat_packed_sequence,
    cat_padded_sequence,
    cat_sequence,
    pack_catted_sequence,
    pack_padded_sequence,
    pack_sequence,
    pad_catted_sequence,
    pad_packed_sequence,
    pad_sequence,
)
from varlen.ragged._packed import (
    reduce_catted_sequences,
    reverse_packed_sequence,
    roll_packed_sequence,
    select_head,
    select_init,
    select_last,
    select_tail,
)
from varlen.ragged._ragged import Ragged
from varlen.ragged._tree import (
    TreeReduceIndices,
    tree_reduce_catted_indices,
    tree_reduce_packed_indices,
    tree_reduce_padded_indices,
    tree_reduce_sequence,
)

__all__ = [
    "Ragged",
    "TreeReduceIndices",
    "cat_packed_sequence",
    "cat_padded_sequence",
    "cat_sequence",
    "pack_catted_sequence",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_catted_sequence",
    "pad_packed_sequence",
    "pad_sequence",
    "reduce_catted_sequences",
    "reverse_packed_sequence",
    "roll_packed_sequence",
    "select_head",
    "select_init",
    "select_last",
    "select_tail",
    "tree_reduce_catted_indices",
    "tree_reduce_packed_indices",
    "tree_reduce_padded_indices",
    "tree_reduce_sequence",
]
