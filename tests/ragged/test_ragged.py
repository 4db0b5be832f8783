import copy
import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from torch.nn.utils import rnn

from tests.ragged.batches import assert_same, random_sequences, sizes_of, strided
from varlen.ragged import Ragged

SEEDS = range(8)


def random_batch(seed, device, **options):
    leaves = random_sequences(seed, device, **options)
    return leaves, Ragged(strided(torch.cat(leaves), seed), sizes_of(leaves))


def assert_holds(batch, sequences, leaves, **tolerances):
    assert batch.host_sizes.tolist() == [len(x) for x in sequences]
    assert_same(batch.data, torch.cat(sequences), leaves, **tolerances)


def test_what_it_knows_of_the_lengths(device):
    batch = Ragged(torch.zeros(5, 2, device=device), [2, 0, 3])
    data, token_sizes = batch
    assert data is batch.data is batch[0]
    assert token_sizes is batch.token_sizes is batch[1]
    torch.testing.assert_close(token_sizes, torch.tensor([2, 0, 3], device=device))
    torch.testing.assert_close(batch.offsets, torch.tensor([0, 2, 2, 5], device=device))
    torch.testing.assert_close(batch.cu_seqlens, batch.offsets.int())
    assert (batch.batch_size, batch.max_length, batch.host_sizes.device.type) == (3, 3, "cpu")
    assert batch.softmax().with_data(data[:, 0]).offsets is batch.offsets
    assert batch.to("cpu").offsets.device.type == "cpu"
    assert [x.shape for x in batch.unbind()] == [(2, 2), (0, 2), (3, 2)]


def test_copies_and_pickles():
    batch = Ragged(torch.arange(3), [1, 2])
    for other in copy.deepcopy(batch), pickle.loads(pickle.dumps(batch)):
        assert other.sum().tolist() == [0, 3]
        assert repr(other) == "Ragged(data=tensor([0, 1, 2]), token_sizes=tensor([1, 2]))"


def test_a_batch_first_used_in_inference_mode_can_be_trained_on(device):
    batch = Ragged(torch.ones(3, device=device, requires_grad=True), [1, 2])
    with torch.inference_mode():
        assert batch.mean().tolist() == [1, 1]
        assert not batch.cu_seqlens.is_inference()
    batch.mean().sum().backward()
    assert batch.data.grad.tolist() == [1, 0.5, 0.5]


@pytest.mark.cpu_levels
@pytest.mark.parametrize("seed", SEEDS)
def test_reverse_and_roll(seed, device):
    leaves, batch = random_batch(seed, device)
    assert_holds(batch.reverse(), [x.flip(0) for x in leaves], leaves)
    for shifts in 0, 2, -5, np.int64(41), 7**40:
        expected = [x.roll(int(shifts % max(len(x), 1)), 0) for x in leaves]
        assert_holds(batch.roll(shifts), expected, leaves)


@pytest.mark.parametrize("seed", SEEDS)
def test_head_and_last(seed, device):
    leaves, batch = random_batch(seed, device, empty=False)
    assert_same(batch.head(), torch.stack([x[0] for x in leaves]), leaves)
    assert_same(batch.last(), torch.stack([x[-1] for x in leaves]), leaves)


@pytest.mark.cpu_levels
def test_slices_are_those_of_lists(device):
    sizes = [0, 1, 2, 5, 0, 6]
    data = torch.arange(14.0, device=device).requires_grad_()
    lists = [x.long().tolist() for x in data.split(sizes)]
    bounds = [None, -(10**30), -3, -1, 0, 1, 4, 10**30]
    for ends in itertools.product(bounds, bounds, [1, 2, -1, -3, 10**30, -(10**30)]):
        result = Ragged(data, sizes).slice(*ends)
        expected = [x[slice(*ends)] for x in lists]
        assert [x.tolist() for x in result.unbind()] == expected
        taken = set(itertools.chain(*expected))
        (grad,) = torch.autograd.grad(result.data, data, result.data.detach() + 1)
        assert grad.tolist() == [i + 1 if i in taken else 0 for i in range(14)]


@pytest.mark.parametrize("seed", SEEDS)
def test_slice_and_select(seed, device):
    leaves, batch = random_batch(seed, device)
    count, rng = len(leaves), random.Random(seed)
    assert_holds(batch.slice(1, -1, 2), [x[1:-1:2] for x in leaves], leaves)
    once = rng.sample(range(count), (count + 1) // 2)
    assert_holds(batch.select(torch.tensor(once)), [leaves[i] for i in once], leaves)
    again = [0, -count, *rng.choices(range(-count, count), k=count)]
    assert_holds(batch.select(again), [leaves[i] for i in again], leaves, rtol=0, atol=1e-5)
    assert_holds(batch.select(slice(None, None, -2)), leaves[::-2], leaves)
    flags = [i in once for i in range(count)]
    for form in flags, torch.tensor(flags, device=device):
        assert_holds(batch.select(form), list(itertools.compress(leaves, flags)), leaves)
    assert batch.select([]).data.shape == (0, *batch.data.shape[1:])


@pytest.mark.parametrize("seed", SEEDS)
def test_join(seed, device):
    leaves, batch = random_batch(seed, device)
    others, other = random_batch(seed, device, lengths=[i % 3 for i in range(len(leaves))])
    expected = [torch.cat([a, b, a]) for a, b in zip(leaves, others, strict=True)]
    assert_holds(batch.join(tuple(other), batch), expected, leaves + others)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("seed", SEEDS)
def test_attention_masks(seed, side, device):
    leaves, batch = random_batch(seed, device)
    padded, mask = batch.to_padded(-1, padding_side=side)
    assert_same(padded, rnn.pad_sequence(leaves, True, -1, side), leaves)
    real = [x.new_ones(len(x), dtype=torch.bool) for x in leaves]
    torch.testing.assert_close(mask, rnn.pad_sequence(real, True, 0, side))
    assert_holds(Ragged.from_padded(strided(padded, seed), mask.long()), leaves, leaves)
    assert_same(batch.to_masked(mask.cpu(), -1), padded, leaves)


def test_a_mask_with_holes(device):
    padded = torch.randn(9, 30, 3, device=device, requires_grad=True)
    mask = torch.rand(9, 30, generator=torch.Generator().manual_seed(0)).to(device) < 0.6
    batch = Ragged.from_padded(padded, mask)
    assert_holds(batch, [row[kept] for row, kept in zip(padded, mask, strict=True)], [padded])
    assert_same(batch.to_masked(mask, 5), torch.where(mask[..., None], padded, 5), [padded])


def test_jagged_tensors_share_the_data(device):
    leaves, batch = random_batch(4, device, lengths=[2, 0, 3])
    jagged = batch.to_jagged()
    assert jagged.values().data_ptr() == batch.data.data_ptr()
    assert_same(jagged.to_padded_tensor(0), rnn.pad_sequence(leaves, True), leaves)

    jagged = torch.nested.as_nested_tensor(leaves, layout=torch.jagged)
    batch = Ragged.from_jagged(jagged)
    assert batch.data.data_ptr() == jagged.values().data_ptr()
    assert_holds(batch, leaves, leaves)
    total = Ragged.from_jagged(jagged + batch.reverse().to_jagged())
    assert_holds(total, [x + x.flip(0) for x in leaves], leaves)


def test_a_jagged_tensor_with_holes(device):
    padded = torch.arange(8.0, device=device).view(2, 4, 1)
    starts, lengths = torch.tensor([[1, 0], [2, 3]], device=device)
    jagged = torch.nested.narrow(padded, 1, starts, lengths, layout=torch.jagged)
    assert [x.flatten().tolist() for x in Ragged.from_jagged(jagged).unbind()] == [
        [1, 2],
        [4, 5, 6],
    ]


def test_cu_seqlens(device):
    leaves, batch = random_batch(3, device, lengths=[2, 0, 3])
    for form in [0, 2, 2, 5], batch.cu_seqlens, batch.offsets.clone():
        assert_holds(Ragged.from_cu_seqlens(batch.data, form), leaves, leaves)
