import math

import pytest
import torch

from tests.ragged.batches import assert_same, random_sequences, sizes_of, strided
from varlen.ragged import Ragged

INF, NAN = math.inf, math.nan


def extreme(reduce, identity):
    return lambda x: reduce(x, 0) if len(x) else x.sum(0) + identity


REDUCTIONS = {
    "sum": lambda x: x.sum(0),
    "mean": lambda x: x.sum(0) / max(len(x), 1),
    "prod": lambda x: x.prod(0),
    "max": extreme(torch.amax, -INF),
    "min": extreme(torch.amin, INF),
    "logsumexp": lambda x: x.logsumexp(0),
}
MAPS = {
    "softmax": lambda x: x.softmax(0),
    "log_softmax": lambda x: x.log_softmax(0),
    "cumsum": lambda x: x.cumsum(0),
}
OPS = [*REDUCTIONS, *MAPS]


def by_varlen(op, data, sizes):
    result = getattr(Ragged(data, sizes), op)()
    return result.data if op in MAPS else result


def by_loop(op, data, sizes):
    sequences = data.double().split(torch.as_tensor(sizes).tolist())
    if op in MAPS:
        return torch.cat([MAPS[op](x) for x in sequences]).to(data.dtype)
    return torch.stack([REDUCTIONS[op](x) for x in sequences]).to(data.dtype)


def values_for(op, shape, device, dtype=torch.float32):
    data = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return (1 + data / 512 if op == "prod" else data).to(device, dtype)


@pytest.mark.parametrize("op", OPS)
def test_values_and_gradients(op, device):
    for seed in range(14):
        dtype, tolerance = (torch.float32, 3e-5) if seed % 3 else (torch.float64, 1e-12)
        leaves = random_sequences(seed, device, dtype=dtype)
        data, sizes = torch.cat(leaves), sizes_of(leaves)
        data = 1 + data / 8 if op == "prod" else data
        actual = by_varlen(op, strided(data, seed), sizes)
        assert_same(actual, by_loop(op, data, sizes), leaves, rtol=tolerance, atol=tolerance)


@pytest.mark.cpu_levels
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("dtype", "rtol", "atol"),
    [
        (torch.float64, 1e-13, 1e-13),
        (torch.float32, 2e-6, 1e-5),
        (torch.float16, 2**-10, 1e-5),
        (torch.bfloat16, 2**-7, 1e-5),
    ],
    ids=str,
)
def test_every_width_is_within_one_rounding(op, dtype, rtol, atol, device):
    """Widths below, at and past a vector's, lengths around a batch of rows, the tensor's end."""
    sizes = [0, 1, 7, 8, 9, 70, 0, 3]
    for width in 1, 2, 3, 4, 8, 12, 16, 21, 1025:
        data = values_for(op, (sum(sizes), width), device, dtype)
        actual, expected = by_varlen(op, data, sizes), by_loop(op, data, sizes)
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol)


@pytest.mark.cpu_levels
@pytest.mark.parametrize("op", ["softmax", "log_softmax", "cumsum"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_the_backward_kernels(op, dtype, device):
    sizes, tolerance = [0, 1, 9, 30, 3], 16 * torch.finfo(dtype).eps
    for width in 1, 3, 8, 21:
        data = values_for(op, (sum(sizes), width), device, dtype).requires_grad_()
        actual, expected = by_varlen(op, data, sizes), by_loop(op, data, sizes)
        assert_same(actual, expected, [data], rtol=tolerance, atol=tolerance)


@pytest.mark.cpu_levels
@pytest.mark.parametrize("op", MAPS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_results_of_megabytes(op, dtype, device):
    """A CPU may stream over 12 MiB past its caches. A GPU keeps only some rows in shared memory."""
    sizes, tolerance = [1100, 0, 3, 600, 301] * 3, 2 * torch.finfo(dtype).eps + 1e-4
    data = values_for(op, (sum(sizes), 2112 // dtype.itemsize), device, dtype)
    expected = by_loop(op, data, sizes)
    torch.testing.assert_close(by_varlen(op, data, sizes), expected, rtol=tolerance, atol=1e-4)


LONG = [(1, [3, 40_000, 0, 16_384, 16_385, 2]), (3, [17_000, 5] * 2), (520, [2, 4100, 2049, 0])]


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(("width", "sizes"), [*LONG, (8, [1] * 900 + [20_000])])
def test_sequences_longer_than_a_chunk(op, width, sizes, device):
    data = values_for(op, (sum(sizes), width), device).requires_grad_()
    atol = 1e-3 if op in ("sum", "cumsum", "log_softmax") else 1e-7
    assert_same(by_varlen(op, data, sizes), by_loop(op, data, sizes), [data], rtol=1e-4, atol=atol)


@pytest.mark.cpu_levels
@pytest.mark.parametrize(("width", "sizes"), [*LONG, (2100, [70, 3, 40])])
def test_the_same_bits_on_every_run_and_thread_count(width, sizes, device):
    before = torch.get_num_threads()
    try:
        for op in "sum", "prod", "logsumexp", "softmax", "cumsum":
            data, results = values_for(op, (sum(sizes), width), device), []
            for threads in 1, 2, 7:
                torch.set_num_threads(threads)
                results.append(by_varlen(op, data, sizes))
            assert all(torch.equal(result, results[0]) for result in results), op
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sums_are_kept_in_float32(dtype, device):
    batch = Ragged(torch.ones(2**17, 1, dtype=dtype, device=device, requires_grad=True), [2**17])
    assert batch.mean().item() == 1
    assert batch.cumsum().data[2**15 - 1].item() == 2**15
    for result in batch.mean(), batch.max():
        (grad,) = torch.autograd.grad(result * 1024, batch.data)
        assert grad.unique().tolist() == [2**-7]


@pytest.mark.cpu_levels
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("width", [1, 3, 16])
def test_infinities_nan_and_extremes(op, width, device):
    lowest = torch.finfo(torch.float32).min
    rows = [[-INF, -INF], [-INF] * 20 + [1.0], [INF, 1.0], [INF, INF], [INF, NAN], [NAN, INF]]
    rows += [[1.0] * 9 + [NAN] + [1.0] * 9, [lowest], [-1e4, 1e4, 0.0], [-100.0, 0.0], []]
    sizes = list(map(len, rows))
    data = torch.tensor([x for row in rows for x in row], device=device)[:, None].repeat(1, width)
    actual, expected = by_varlen(op, data, sizes), by_loop(op, data, sizes)
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-37, equal_nan=True)


@pytest.mark.cpu_levels
@pytest.mark.parametrize("op", ["logsumexp", "softmax", "log_softmax"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("length", [7, 601, 17_000], ids=["one block", "blocks", "chunks"])
def test_extremes_early_and_late_in_a_sequence(op, dtype, length, device):
    """Each column has another pair of values near its ends. Half are -inf in between."""
    values = torch.tensor([-INF, INF, NAN, 40, -3])
    data = values_for(op, (length, 50), "cpu")
    data[:, 25:] = -INF
    data[1], data[-1] = torch.cartesian_prod(values, values).repeat(2, 1).T
    data = data.to(device, dtype)
    actual, expected = by_varlen(op, data, [length]), by_loop(op, data, [length])
    # 40 - x rounds by up to 16 eps, the exponential adds 14, and the sum some more.
    rtol = 2**-7 if dtype is torch.bfloat16 else 64 * torch.finfo(dtype).eps
    rtol += length * 2**-53  # The oracle adds one term after another, and so loses the small ones.
    atol = 1e-37 if op == "softmax" else rtol
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)


@pytest.mark.cpu_levels
@pytest.mark.parametrize("width", [1, 3, 16, 21])
def test_a_token_beside_masked_ones_is_exact(width, device):
    tokens = 100 * values_for("softmax", (300, width), device)
    kept = torch.arange(300, device=device)[:, None] == 270
    batch = Ragged(tokens.masked_fill(~kept, -INF), [300])
    assert torch.equal(batch.logsumexp()[0], tokens[270])
    assert torch.equal(batch.softmax().data, kept.float().expand_as(tokens))


@pytest.mark.parametrize("op", ["max", "min", "prod"])
def test_gradients_at_ties_and_zeros(op, device):
    data = torch.tensor([2.0, 2, 1, 1, 1, 0, 3, 4, 0, 0, 5, 0], device=device, requires_grad=True)
    sizes = [5, 3, 3, 0, 1]
    assert_same(by_varlen(op, data, sizes), by_loop(op, data, sizes), [data], rtol=1e-6, atol=0)


@pytest.mark.cpu_levels
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8, torch.bool], ids=str)
def test_integers_are_exact(dtype, device):
    generator = torch.Generator().manual_seed(0)
    data = torch.randint(-(2**62), 2**62, (17_031, 2), generator=generator) | 1
    data, sizes = (data > 0 if dtype is torch.bool else data.to(dtype)), [30, 1, 17_000]
    batch, sequences = Ragged(data.to(device), sizes), data.split(sizes)
    for op in "sum", "prod", "max", "min":
        expected = torch.stack([REDUCTIONS[op](x) for x in sequences])
        torch.testing.assert_close(getattr(batch, op)().cpu(), expected)
    expected = torch.cat([x.cumsum(0) for x in sequences])
    torch.testing.assert_close(batch.cumsum().data.cpu(), expected)


def test_empty_sequences_give_the_identity(device):
    batch = Ragged(torch.zeros(0, device=device), [0])
    assert [getattr(batch, op)().item() for op in REDUCTIONS] == [0, 0, 1, -INF, INF, -INF]
    batch = batch.to(torch.int8)
    assert (batch.max().item(), batch.min().item()) == (-128, 127)
    assert Ragged(torch.zeros(0, 4, device=device), []).sum().shape == (0, 4)


@pytest.mark.parametrize("op", REDUCTIONS)
def test_empty_replaces_only_the_empty_sequences(op, device):
    """Not a result that merely equals the identity."""
    identity = REDUCTIONS[op](torch.zeros(0)).item()
    data = torch.tensor([[2.0, 3], [2, 1], [identity, 5]], device=device, requires_grad=True)
    actual, plain = getattr(Ragged(data, [0, 2, 0, 1]), op)(empty=7), by_varlen(op, data, [2, 1])
    sevens = data.new_full((2,), 7)
    assert torch.equal(actual, torch.stack([sevens, plain[0], sevens, plain[1]]))
    gradients = [torch.autograd.grad(result.sum(), data) for result in (actual, plain)]
    torch.testing.assert_close(*gradients, rtol=0, atol=0, equal_nan=True)


def test_empty_takes_any_value_of_the_results_dtype(device):
    batch = Ragged(torch.ones(1, device=device), [0, 1])
    assert batch.to(torch.half).mean(empty=NAN).isnan().tolist() == [True, False]
    assert batch.sum(empty=-INF).tolist() == [-INF, 1]
    assert batch.to(torch.int8).sum(empty=2**62 + 1).tolist() == [2**62 + 1, 1]
    assert batch.to(torch.bool).min(empty=0).tolist() == [False, True]


def test_more_than_two_billion_elements(device):
    """An expanded row, so that this takes no memory."""
    rows = 2**21 + 3
    data = torch.ones(1, 1024, device=device).expand(rows, -1)
    assert Ragged(data, [rows - 2, 2]).sum()[:, -1].tolist() == [rows - 2, 2]


@pytest.mark.cpu_levels
@pytest.mark.parametrize("seed", range(7))
def test_broadcast(seed, device):
    sequences = random_sequences(seed, device)
    sizes = sizes_of(sequences)
    values = torch.randn(len(sizes), *sequences[0].shape[1:], device=device, requires_grad=True)
    actual = Ragged(torch.cat(sequences), sizes).broadcast(strided(values, seed)).data
    expected = values.repeat_interleave(sizes.to(device), 0)
    assert torch.equal(actual, expected)
    assert_same(actual, expected, [values], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "oracle", "values"),
    [
        ("max", torch.amax, [1, NAN, 2, 3, 3]),
        ("min", torch.amin, [1, NAN, 2, -INF, -INF]),
        ("prod", torch.prod, [0, 1e30, 1e30, 0, 2]),
    ],
)
def test_gradients_beside_nan_and_overflow(name, oracle, values, device):
    data = torch.tensor(values, device=device, requires_grad=True)
    actual = getattr(Ragged(data, [3, 0, 2]), name)()[::2]
    expected = torch.stack([oracle(part, 0) for part in data.split([3, 2])])
    gradients = [torch.autograd.grad(result.sum(), data) for result in (actual, expected)]
    torch.testing.assert_close(*gradients, equal_nan=True)
