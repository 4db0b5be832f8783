import functools
import math

import pytest
import torch
from torch.nn.utils import rnn

from tests.ragged.batches import assert_same, random_lengths, sizes_of
from varlen import ragged


def layouts(sequences):
    """Each layout's tensor and indices, and the order of its results."""
    sizes, order = sizes_of(sequences), slice(None)
    yield torch.cat(sequences), ragged.tree_reduce_catted_indices(sizes), order
    for batch_first in False, True:
        padded = rnn.pad_sequence(sequences, batch_first, math.nan)
        yield padded, ragged.tree_reduce_padded_indices(sizes, batch_first), order
    packed = rnn.pack_sequence(sequences, enforce_sorted=False)
    yield packed.data, ragged.tree_reduce_packed_indices(packed.batch_sizes), packed.sorted_indices


@pytest.mark.parametrize(
    "lengths",
    [[1], [1, 1], [2], [8, 1], [9, 3], *(random_lengths(s, empty=False) for s in range(5))],
)
def test_products_of_matrices_keep_their_order(lengths, device):
    torch.manual_seed(0)
    eye = torch.eye(2, dtype=torch.float64, device=device)
    leaves = [(eye + torch.randn(n, 2, 2).to(eye) / 9).requires_grad_() for n in lengths]
    expected = torch.stack([functools.reduce(torch.matmul, x) for x in leaves])
    multiplied = []

    def multiply(left, right):
        multiplied.append(len(left))
        return left @ right

    for tensor, indices, order in layouts(leaves):
        multiplied.clear()
        actual = ragged.tree_reduce_sequence(multiply)(tensor, indices)
        assert_same(actual, expected[order], leaves, rtol=1e-9, atol=1e-9)
        assert len(multiplied) == math.ceil(math.log2(max(lengths)))
        assert sum(multiplied) == sum(lengths) - len(lengths)


def test_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        reduce = ragged.tree_reduce_sequence(torch.matmul)
        result = reduce(torch.full((4, 1, 1), 2.0), ragged.tree_reduce_catted_indices([3, 1]))
    assert result.flatten().tolist() == [8, 2]
