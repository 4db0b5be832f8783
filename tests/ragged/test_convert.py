import numpy as np
import pytest
import torch
from torch.nn.utils import rnn

from tests.ragged.batches import (
    assert_same,
    assert_same_packed,
    random_sequences,
    sizes_of,
    strided,
)
from varlen import ragged

SEEDS = range(14)


def torch_pack(sequences):
    return rnn.pack_sequence(sequences, enforce_sorted=False)


def padding_options(seed):
    side = "left" if seed % 3 == 0 else "right"
    return {"batch_first": seed % 4 < 2, "padding_side": side}


@pytest.mark.cpu_levels
@pytest.mark.parametrize("seed", SEEDS)
def test_list_catted_and_padded(seed, device):
    leaves = random_sequences(seed, device)
    pieces = [strided(leaf, seed + i) for i, leaf in enumerate(leaves)]
    sizes, catted, options = sizes_of(leaves), torch.cat(leaves), padding_options(seed)
    padded = rnn.pad_sequence(leaves, padding_value=-2.5, **options)

    data, token_sizes = ragged.cat_sequence(pieces)
    assert_same(data, catted, leaves)
    torch.testing.assert_close(token_sizes, sizes.to(device))
    assert_same(ragged.pad_sequence(pieces, padding_value=-2.5, **options), padded, leaves)
    result = ragged.pad_catted_sequence(strided(catted, seed), sizes, padding_value=-2.5, **options)
    assert_same(result, padded, leaves)
    data, token_sizes = ragged.cat_padded_sequence(strided(padded, seed), sizes, **options)
    assert_same(data, catted, leaves)
    torch.testing.assert_close(token_sizes, sizes.to(device))


@pytest.mark.cpu_levels
@pytest.mark.parametrize("seed", [seed for seed in SEEDS if seed % 7 != 5])
def test_packed(seed, device):
    leaves = random_sequences(seed, device, empty=False)
    sizes, catted, options = sizes_of(leaves), torch.cat(leaves), padding_options(seed)
    padded, packed = rnn.pad_sequence(leaves, padding_value=7, **options), torch_pack(leaves)

    assert_same_packed(ragged.pack_sequence(leaves), packed, leaves)
    assert_same_packed(ragged.pack_catted_sequence(strided(catted, seed), sizes), packed, leaves)
    result = ragged.pack_padded_sequence(strided(padded, seed), sizes, **options)
    assert_same_packed(result, packed, leaves)

    packed = packed._replace(data=strided(packed.data, seed))
    data, token_sizes = ragged.cat_packed_sequence(packed)
    assert_same(data, catted, leaves)
    torch.testing.assert_close(token_sizes, sizes.to(device))
    result, lengths = ragged.pad_packed_sequence(packed, padding_value=7, **options)
    assert_same(result, padded, leaves)
    torch.testing.assert_close(lengths, sizes)


@pytest.mark.parametrize("count", [16, 17, 18, 100])
def test_equal_lengths_come_in_torchs_order(count, device):
    leaves = random_sequences(2, device, lengths=[2] * count + [3, 1, 3])
    assert_same_packed(ragged.pack_sequence(leaves), torch_pack(leaves), leaves)


def test_a_packed_batch_without_indices(device):
    leaves = random_sequences(2, device, lengths=[4, 4, 2, 1])
    assert_same(
        ragged.cat_packed_sequence(rnn.pack_sequence(leaves)).data, torch.cat(leaves), leaves
    )


@pytest.mark.cpu_levels
@pytest.mark.parametrize("width", [1, 3, 40])
@pytest.mark.parametrize(
    "dtype",
    [
        *(torch.bool, torch.uint8, torch.int16, torch.int64, torch.float8_e4m3fn),
        *(torch.bfloat16, torch.float16, torch.float64, torch.complex64, torch.complex128),
    ],
    ids=str,
)
def test_every_dtype_keeps_its_bits(dtype, width, device):
    lengths, size = [5, 0, 70, 1], torch.empty((), dtype=dtype).element_size()
    top = 2 if dtype is torch.bool else 256
    raw = torch.randint(top, (77, width * size), dtype=torch.uint8, device=device)[1:]
    fill = torch.full((width,), 1, dtype=dtype).view(torch.uint8)
    expected = fill.repeat(4, 70, 1).to(device)
    for row, piece in zip(expected, raw.split(lengths), strict=True):
        row[: len(piece)] = piece
    for batch_first in (True, False):
        padded = ragged.pad_catted_sequence(raw.view(dtype), lengths, batch_first, 1)
        assert padded.dtype is dtype
        found = padded.view(torch.uint8)
        assert torch.equal(found if batch_first else found.transpose(0, 1), expected)
        back = ragged.cat_padded_sequence(padded, lengths, batch_first).data
        assert torch.equal(back.view(torch.uint8), raw)


@pytest.mark.cpu_levels
@pytest.mark.parametrize("width", [1, 5, 64, 5000])
@pytest.mark.parametrize("count", [3, 700, 5000])
def test_work_that_is_split_among_threads(width, count, device):
    """Also tables of each size class: in the launch, sent by a launch, and from pinned memory."""
    sizes = torch.randint(1, 6, (count,), generator=torch.Generator().manual_seed(count))
    sizes[count // 2] = 400_000 // (count * width) + 6
    data = torch.randint(100, (int(sizes.sum()), min(width, 200_000 // count)), device=device).int()
    mask = (torch.arange(int(sizes.max())) < sizes[:, None]).to(device)
    padded = data.new_full((*mask.shape, data.shape[1]), -1)
    padded[mask] = data
    packed = rnn.pack_padded_sequence(padded, sizes, batch_first=True, enforce_sorted=False)

    assert torch.equal(ragged.pad_catted_sequence(data, sizes, True, -1), padded)
    time_major = ragged.pad_catted_sequence(data, sizes, False, -1)
    assert torch.equal(time_major, padded.transpose(0, 1))
    assert torch.equal(ragged.cat_padded_sequence(time_major, sizes).data, data)
    assert torch.equal(ragged.pack_catted_sequence(data, sizes).data, packed.data)
    assert torch.equal(ragged.cat_packed_sequence(packed).data, data)
    assert torch.equal(ragged.pad_packed_sequence(packed, True, -1)[0], padded)


@pytest.mark.cpu_levels
@pytest.mark.parametrize("width", [256, 257])
def test_results_of_megabytes(width, device):
    """A CPU streams over 12 MiB past its caches, if the rows are whole cache lines."""
    sequences = [torch.randn(n, width, device=device) for n in (4500, 1, 8100)]
    for batch_first in True, False:
        padded = ragged.pad_sequence(sequences, batch_first, -1)
        assert torch.equal(padded, rnn.pad_sequence(sequences, batch_first, -1))
    flipped = ragged.cat_packed_sequence(ragged.pack_sequence(sequences)).reverse()
    assert torch.equal(flipped.data, torch.cat([x.flip(0) for x in sequences]))


@pytest.mark.cpu_levels
def test_rows_of_every_size_around_a_cache_line(device):
    generator = torch.Generator().manual_seed(0)
    for width in [*range(1, 132), 4097]:
        data = torch.randint(256, (6, width), generator=generator).to(device, torch.uint8)
        sequences = data.split([2, 3, 1])
        packed = ragged.pack_sequence(sequences)
        assert torch.equal(packed.data, rnn.pack_sequence(sequences, enforce_sorted=False).data)
        for batch_first in True, False:
            padded = ragged.pad_packed_sequence(packed, batch_first, 7)[0]
            assert torch.equal(padded, rnn.pad_sequence(sequences, batch_first, 7))


def test_total_length(device):
    data = torch.tensor([1, 2, 3], device=device)
    right, left = [[1, 2, 0, 0], [3, 0, 0, 0]], [[0, 0, 1, 2], [0, 0, 0, 3]]
    for side, expected in ("right", right), ("left", left):
        options = {"batch_first": True, "padding_side": side, "total_length": 4}
        packed = ragged.pack_catted_sequence(data, [2, 1])
        assert ragged.pad_sequence(data.split([2, 1]), **options).tolist() == expected
        assert ragged.pad_catted_sequence(data, [2, 1], **options).tolist() == expected
        assert ragged.pad_packed_sequence(packed, **options)[0].tolist() == expected


def test_padding_values_are_exact():
    pad = lambda data, value: ragged.pad_catted_sequence(data, [0, 1], True, value)[0, 0]  # noqa: E731
    assert pad(torch.tensor([1]), 2**62 + 1).item() == 2**62 + 1
    assert pad(torch.ones(1), -0.0).signbit()
    assert pad(torch.ones(1), float("nan")).isnan()
    assert pad(torch.ones(1, dtype=torch.complex64), 1 + 2j).item() == 1 + 2j


def test_lengths_in_any_form(device):
    data, sizes = torch.tensor([1, 2, 3], device=device), torch.tensor([2, 0, 1])
    forms = [[2, 0, 1], (2, 0, 1), np.array([2, 0, 1], np.uint16), sizes.int(), sizes.to(device)]
    for form in [*forms, sizes.to(device).int(), sizes.repeat_interleave(2)[::2]]:
        assert ragged.pad_catted_sequence(data, form, True).tolist() == [[1, 2], [0, 0], [3, 0]]


def test_batches_of_nothing(device):
    nothing = torch.zeros(0, 3, device=device)
    assert ragged.pad_catted_sequence(nothing, []).shape == (0, 0, 3)
    assert ragged.pad_sequence([nothing, nothing], batch_first=True).shape == (2, 0, 3)
    assert ragged.pad_sequence([nothing], padding_value=4, total_length=1).tolist() == [[[4] * 3]]
    assert ragged.cat_padded_sequence(torch.ones(5, 2, 3, device=device), [0, 0]).data.shape == (
        0,
        3,
    )


def test_lazily_conjugated_and_expanded_inputs(device):
    data = torch.tensor([1 + 1j, 2 + 2j], device=device)
    assert ragged.pad_catted_sequence(data.conj(), [2]).tolist() == [[1 - 1j], [2 - 2j]]
    assert ragged.pad_sequence([data.conj().imag]).tolist() == [[-1], [-2]]
    expanded = torch.tensor([[1, 2]], device=device).expand(3, 2)
    assert ragged.pad_catted_sequence(expanded, [1, 2]).tolist() == [[[1, 2]] * 2, [[0, 0], [1, 2]]]


def test_a_list_is_one_autograd_node(device):
    leaves = random_sequences(2, device, lengths=[3, 1, 2])
    for result in ragged.pad_sequence(leaves), ragged.pack_sequence(leaves).data:
        inputs = [node.variable for node, _ in result.grad_fn.next_functions if node is not None]
        assert list(map(id, inputs)) == list(map(id, leaves))


def test_the_result_goes_to_the_device_asked_for(device):
    leaves = random_sequences(2, "cpu", lengths=[3, 1, 2])
    expected = torch_pack(leaves).to(device)
    assert_same_packed(ragged.pack_sequence(leaves, device=device), expected, leaves)
    assert ragged.cat_sequence(leaves, device=device).token_sizes.device.type == device.type
    assert ragged.pad_sequence(leaves, device=device).device.type == device.type
    assert_same(ragged.cat_packed_sequence(expected, device="cpu").data, torch.cat(leaves), leaves)


def test_a_result_of_more_than_two_billion_elements(device):
    width, length = 2**10, 2**20 + 1
    data = torch.arange(1, 4, dtype=torch.uint8, device=device)[:, None].repeat(1, width)
    padded = ragged.pad_catted_sequence(
        data, [1, 2], True, 9, padding_side="left", total_length=length
    )
    assert padded.numel() > 2**31
    assert padded[:, -3:, -1].tolist() == [[9, 9, 1], [9, 2, 3]]
    assert torch.equal(
        ragged.cat_padded_sequence(padded, [1, 2], True, padding_side="left")[0], data
    )
    # The same memory as more than 2³¹ rows of one byte.
    assert ragged.Ragged(padded.view(-1), [padded.numel()]).slice(-width - 1).data[:2].tolist() == [
        2,
        3,
    ]
