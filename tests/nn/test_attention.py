"""Attention against a dense fp64 mask, on each of its routes."""

import subprocess
import sys

import pytest
import torch

from tests.nn.trees import Case, dense_attention, dense_mask
from varlen import _core
from varlen.nn import Segments, _attention, _fused_attention, _tiled_attention, attention

F32, F64, BF16, F16 = torch.float32, torch.float64, torch.bfloat16, torch.float16
NAMES = "output", "q", "k", "v", "sinks"


@pytest.fixture
def tiled(monkeypatch):
    """Sends CPU tensors the way that CUDA's go where no fused kernel serves, in small tiles."""
    monkeypatch.setattr(_attention, "_has_kernel", lambda tensor: False)
    monkeypatch.setattr(_tiled_attention, "_STRIPE_ROWS", 100)
    monkeypatch.setattr(_tiled_attention, "_MOST_SCORES", 100_000)


@pytest.fixture(params=["kernel", "tiled", pytest.param("cuda", marks=pytest.mark.cuda)])
def route(request):
    """The device, with the route set up."""
    if request.param == "tiled":
        request.getfixturevalue("tiled")
    return torch.device("cuda" if request.param == "cuda" else "cpu")


def assert_agree(found, expected, dtype):
    """In 16 bits: the roundings of a logit, a weight, the output and the result, at half an eps
    each and with twice that as a margin. Wider dtypes err by their sums of up to 530 terms, √530
    half-eps, and by an exponential that magnifies its argument's error a few times.

    Terms have about unit size, and a gradient that cancels, as with a window of 1, errs by theirs.
    """
    eps = torch.finfo(dtype).eps * (4 if dtype.itemsize == 2 else 32)
    for name, actual, exact in zip(NAMES, found, expected, strict=False):
        assert (actual.dtype, actual.shape) == (dtype, exact.shape), name
        terms = expected[0].numel() if name == "sinks" else exact.numel()
        assert (actual - exact).norm() <= eps * max(exact.norm(), terms**0.5 / 4), name


@pytest.mark.cpu_levels
@pytest.mark.parametrize("seed", range(56))
def test_values_and_gradients_equal_a_dense_mask(seed, device):
    dtype = [F32, BF16, F64, F16][seed % 4]
    case = Case.random(seed, dtype, device)
    assert_agree(case.results(attention), case.expected(), dtype)


@pytest.mark.parametrize("seed", range(100, 128))
def test_tiles_in_torch_ops_equal_a_dense_mask(seed, tiled):
    dtype = [F32, F64, F32, BF16][seed % 4]
    case = Case.random(seed, dtype)
    assert_agree(case.results(attention), case.expected(), dtype)


def stand_in(q, k, v, bounds, key_bounds, longest, longest_key, *, scale, window_size, **_):
    """What `varlen_attn` documents: keys aligned with the last query, and -1 for no limit."""
    assert bounds.dtype == key_bounds.dtype == torch.int32
    assert q.shape[2] == k.shape[2] == v.shape[2]
    assert all(n and n % 8 == 0 for x in (q, k, v) for n in (*x.stride()[:2], x.shape[2]))
    assert (bounds[-1], key_bounds[-1]) == (len(q), len(k))
    assert bounds.diff().max() <= longest
    assert key_bounds.diff().max() <= longest_key
    seen = torch.zeros(len(q), len(k), dtype=torch.bool)
    left, right = (len(k) if reach < 0 else reach for reach in window_size)
    for i in range(len(bounds) - 1):
        block = seen[bounds[i] : bounds[i + 1], key_bounds[i] : key_bounds[i + 1]]
        lead = block.shape[1] - block.shape[0]
        block.fill_(True).tril_(lead + right).triu_(lead - left)
    return dense_attention(q, k, v, seen, scale)


@pytest.fixture
def fused_calls(monkeypatch):
    """Sends CPU tensors to stand-ins for the 16-bit CUDA kernels, and lists those that ran."""
    calls = []

    def public(*inputs, **options):
        calls.append(("varlen_attn", options["window_size"]))
        return stand_in(*inputs, **options)

    def private(*inputs, scale, window_size_left, window_size_right):
        *inputs, _, causal, _ = inputs
        assert inputs[5] > 1
        left, right = (-1 if n is None else n for n in (window_size_left, window_size_right))
        reach = left, 0 if causal else right
        calls.append(("flash", reach))
        return [stand_in(*inputs, scale=scale, window_size=reach)]

    monkeypatch.setattr(_fused_attention, "kernel_for", lambda *_: _fused_attention.flash)
    monkeypatch.setattr(_fused_attention, "varlen_attn", public)
    monkeypatch.setattr(_fused_attention, "_flash_forward", private)
    return calls


@pytest.mark.parametrize("seed", range(200, 221))
def test_bounds_and_gathered_keys_for_fused_kernels_equal_a_dense_mask(
    seed, fused_calls, monkeypatch
):
    monkeypatch.setattr(_fused_attention, "_ROUND_SIZE", 1 + 1000 * (seed % 2))
    case = Case.random(seed, F64, softcap=None, sinks=False)
    assert_agree(case.results(attention), case.expected(), F64)
    assert len(fused_calls) == 1


@pytest.mark.parametrize(
    ("lengths", "window", "call"),
    [
        ([128, 100, 0, 28], None, ("varlen_attn", (-1, 0))),
        ([128, 128], 128, ("varlen_attn", (-1, 0))),
        ([128, 128], 127, ("varlen_attn", (126, 0))),
        ([128, 127], None, ("flash", (-1, 0))),
        ([129, 127], None, ("flash", (-1, 0))),
        ([128] + [1] * 128, None, ("flash", (-1, 0))),
        ([1, 0, 1], None, ("flash", (-1, 0))),
    ],
)
def test_cudnn_gets_only_round_shapes_that_pad_little(lengths, window, call, fused_calls):
    x = torch.randn(sum(lengths), 2, 8)
    shared = x[:, :1].expand_as(x)
    seen = dense_mask(lengths, [-1] * len(lengths), window=window)
    found = attention(x, shared, x, Segments(lengths), window=window)
    torch.testing.assert_close(found, dense_attention(x, shared, x, seen))
    assert fused_calls == [call]


@pytest.mark.parametrize(
    ("capabilities", "widths", "with_dropout"),
    [
        ([(7, 0), (7, 5)], [], []),
        ([(8, 0), (9, 0), (10, 0), (10, 3)], [64, 192, 224, 256], [64, 192, 224, 256]),
        ([(8, 6), (8, 9), (12, 0), (12, 1)], [64, 192, 256], [64, 192]),
    ],
)
def test_flash_attention_gets_the_heads_that_sdpa_gives_it(capabilities, widths, with_dropout):
    """As `can_use_flash_attention` decides for inputs that need gradients."""
    for capability in capabilities:
        for dropout, expected in ((0.0, widths), (0.1, with_dropout)):
            tried = (64, 192, 224, 256, 264)
            taken = [n for n in tried if _fused_attention._fits_flash(capability, n, dropout)]
            assert taken == expected


def test_keys_are_not_gathered_where_that_takes_more_than_linear_memory(fused_calls):
    x = torch.randn(60, 1, 8)
    chain = attention(x, x, x, Segments([1] * 60, range(-1, 59)))
    torch.testing.assert_close(chain, dense_attention(x, x, x, dense_mask([60], [-1])))
    assert not fused_calls


@pytest.mark.parametrize(
    ("kernel", "dtype", "dropout"),
    [("flash", BF16, 0.0), ("flash", BF16, 0.1), ("efficient", F32, 0.0)],
)
def test_torchs_cuda_kernels_take_our_arguments_and_give_our_shapes(kernel, dtype, dropout):
    paths = Segments([3, 0, 4], [-1, 0, 0])._paths_on(torch.device("meta"), 7, 100)
    q, k = (torch.empty(*shape, 8, dtype=dtype, device="meta") for shape in ((7, 4), (10, 2)))
    options = _fused_attention.AttentionOptions(True, 0, 0.5, 0.0, dropout)
    output = getattr(_fused_attention, kernel)(q.requires_grad_(), k, k, paths, options)
    assert output.shape == q.shape
    assert output.requires_grad


@pytest.mark.parametrize(("kernel", "dtype"), [("flash", BF16), ("efficient", F32)])
def test_the_way_to_torchs_cuda_kernels_compiles(kernel, dtype, monkeypatch):
    chosen = getattr(_fused_attention, kernel)
    monkeypatch.setattr(_fused_attention, "kernel_for", lambda *_: chosen)
    torch.compiler.reset()
    compiled = torch.compile(attention, backend="eager", fullgraph=True)
    for number, lengths in enumerate([[128, 128], [100, 31, 7], [128] * 4]):
        x = torch.empty(sum(lengths), 2, 8, dtype=dtype, device="meta")
        with torch.compiler.set_stance("fail_on_recompile" if number == 2 else "default"):
            assert compiled(x, x, x, Segments(lengths)).shape == x.shape


def test_the_fp32_kernel_gets_no_bound_past_the_rows():
    bounds = torch.empty(3, dtype=torch.int32, device="meta")
    paths = Segments._from_bounds(bounds, 512)._paths_on(bounds.device, 7, 100)
    x = torch.empty(7, 2, 8, device="meta", requires_grad=True)
    options = _fused_attention.AttentionOptions(True, 0, 0.5, 0.0, 0.0)
    node = _fused_attention.efficient(x, x, x, paths, options).grad_fn.next_functions[0][0]
    assert (node._saved_max_seqlen_batch_q, node._saved_max_seqlen_batch_k) == (7, 7)


@pytest.mark.cuda
@pytest.mark.parametrize("causal", [True, False])
def test_the_kernel_for_round_shapes_equals_a_dense_mask(causal):
    lengths, generator = [256, 0, 1, 130, 125, 0], torch.Generator().manual_seed(0)
    *inputs, grad = (
        torch.randn(512, heads, 64, generator=generator).to("cuda", BF16) for heads in (6, 2, 2, 6)
    )
    options = {"causal": causal, "window": None, "scale": None, "softcap": None}
    case = Case(lengths, [-1] * 6, inputs, grad, options)
    assert_agree(case.results(attention), case.expected(), BF16)


@pytest.mark.cuda
@pytest.mark.parametrize("seed", range(300, 328))
def test_fused_cuda_kernels_equal_a_dense_mask(seed):
    dtype = [BF16, F32, F16, BF16][seed % 4]
    case = Case.random(seed, dtype, "cuda", softcap=None, sinks=False, scale=0.11)
    assert_agree(case.results(attention), case.expected(), dtype)


@pytest.mark.cpu_levels
@pytest.mark.parametrize("dtype", [F32, BF16, F64], ids=str)
@pytest.mark.parametrize("causal", [True, False])
def test_dropouts_backward_uses_its_forwards_mask(causal, dtype, route):
    lengths, parents = [9, 0, 150, 1, 32], [-1, 0, 1, -1, 0] if causal else [-1] * 5
    if route.type == "cpu":
        lengths[2] += 370  # into a second stripe, and past the widest heads of CUDA's kernels
    rows, generator = sum(lengths), torch.Generator().manual_seed(0)
    q, k, v, grad = (
        torch.randn(rows, heads, width, generator=generator).to(route, dtype)
        for heads, width in ((4, 16), (2, 16), (2, rows), (4, rows))
    )
    options = {"causal": causal, "window": None, "scale": None, "softcap": None}
    # Values that are one-hot in their row show each weight.
    torch.manual_seed(1)
    eye = torch.eye(rows, dtype=dtype, device=route)[:, None].repeat(1, 2, 1)
    weights = attention(q, k, eye, Segments(lengths, parents), causal=causal, dropout=0.25)
    kept, seen = weights.transpose(0, 1) > 0, dense_mask(lengths, parents, causal).to(route)
    assert not kept[:, ~seen].any()
    draws = kept[:, seen].double()
    assert abs(draws.mean() - 0.75) < 5 * (0.1875 / draws.numel()) ** 0.5
    for others in (kept.roll(1, 0), kept.roll(1, 1), kept.roll(1, 2)):  # head, query, key
        both = seen & seen.roll(1, 0) & seen.roll(1, 1)
        pairs = (kept & others)[:, both].double()
        assert abs(pairs.mean() - 0.75**2) < 5 * (0.5 / pairs.numel()) ** 0.5

    case = Case(lengths, parents, [q, k, v], grad, options)
    torch.manual_seed(1)
    assert_agree(case.results(attention, dropout=0.25), case.expected(kept.double() / 0.75), dtype)
    again = attention(q, k, eye, Segments(lengths, parents), causal=causal, dropout=0.25)
    assert not torch.equal(again, weights)


def test_dropping_everything_gives_zeros(route):
    case = Case.random(1, F32, route)
    assert not any(x.any() for x in case.results(attention, dropout=1.0))


@pytest.mark.cpu_levels
@pytest.mark.parametrize("seed", range(400, 408))
def test_the_bits_do_not_depend_on_the_run_or_the_threads(seed, on_each_thread_count):
    case = Case.random(seed, [F32, BF16][seed % 2], sinks=True)
    case.parents = [
        min(i - 1, 0) if case.options["causal"] else -1 for i in range(len(case.lengths))
    ]
    on_each_thread_count(lambda: case.results(attention, dropout=0.1))


def test_gradcheck(route):
    generator = torch.Generator().manual_seed(0)
    inputs = [
        torch.randn(shape, generator=generator, dtype=F64).to(route).requires_grad_()
        for shape in ((6, 2, 3), (6, 1, 3), (6, 1, 2), (2,))
    ]
    segments = Segments([2, 0, 3, 1], [-1, 0, 1, 0])
    assert torch.autograd.gradcheck(
        lambda q, k, v, sinks: attention(q, k, v, segments, window=4, softcap=2.0, sinks=sinks),
        inputs,
        fast_mode=True,
    )


def test_huge_logits_do_not_overflow_and_nan_stays_in_its_sample(route):
    x = torch.randn(40, 2, 8, generator=torch.Generator().manual_seed(0)).to(route)
    segments, seen = Segments([25, 15]), dense_mask([25, 15], [-1, -1])
    expected = dense_attention(*(x.double() * 1e3,) * 2, x.double(), seen).float()
    torch.testing.assert_close(attention(x * 1e3, x * 1e3, x, segments), expected)
    x[3] = torch.nan
    output = attention(x.requires_grad_(), x, x, segments)
    output.sum().backward()
    assert output[3:25].isnan().all()
    assert output[25:].isfinite().all()
    assert x.grad[25:].isfinite().all()


def test_a_sink_of_minus_infinity_is_none(route):
    x = torch.randn(9, 2, 8, device=route)
    sinks = torch.full([2], -torch.inf, device=route, requires_grad=True)
    output = attention(x, x, x, Segments([9]), sinks=sinks)
    torch.testing.assert_close(output, attention(x, x, x, Segments([9])))
    assert not torch.autograd.grad(output.sum(), sinks)[0].any()


@pytest.mark.parametrize("lengths", [[], [0, 0]])
def test_no_rows(lengths, route):
    x, sinks = (torch.ones(s, device=route, requires_grad=True) for s in ((0, 2, 8), (2,)))
    attention(x, x, x, Segments(lengths), sinks=sinks).sum().backward()
    assert x.grad.shape == x.shape
    assert not sinks.grad.any()


MEMORY = """
import torch
from varlen.nn import Segments, _attention, attention

def peak_after(rows, **options):
    x = torch.randn(rows, 1, 8, requires_grad=True)
    attention(x, x, x, Segments([rows]), **options).sum().backward()
    return int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) >> 10

torch.set_num_threads(1)
print(peak_after(10), peak_after(20_000, window=128), peak_after(20_000, dropout=0.1))
_attention._has_kernel = lambda tensor: False
print(peak_after(20_000, window=128, softcap=30.0, sinks=torch.zeros(1)))
"""


def test_20000_tokens_take_linear_memory():
    run = subprocess.run([sys.executable, "-c", MEMORY], capture_output=True, text=True, check=True)
    start, window, dropout, in_torch_ops = map(int, run.stdout.split())
    # One byte for each pair of tokens would be 381 MiB.
    assert max(window, dropout) - start < 30
    assert in_torch_ops - start < 350


def test_the_work_is_linear_in_the_tokens_and_no_round_has_a_stripe_twice():
    def scores(lengths, parents, window):
        segments, total = Segments(lengths, parents), 0
        rounds = _core.TileRounds(segments.lengths, segments.parents, True, window, 64)
        while tiles := rounds.next():
            assert (
                len({tile[0] for tile in tiles}) == len({tile[2] for tile in tiles}) == len(tiles)
            )
            total += sum(tile[1] * tile[3] for tile in tiles)
        return total

    assert scores([150, 70] * 50, None, 0) == 10 * scores([150, 70] * 5, None, 0)
    assert scores([64_000], None, 128) <= 64_000 * (128 + 64)
    assert scores([100] + [5] * 30, [-1] + [0] * 30, 0) <= 100**2 + 30 * 5 * 105


def test_autocast_applies(device):
    x = torch.randn(9, 2, 8, device=device)
    with torch.autocast(device.type, BF16):
        output = attention(x, x.bfloat16(), x, Segments([4, 5]))
    assert torch.equal(output, attention(*[x.bfloat16()] * 3, Segments([4, 5])))


@pytest.mark.parametrize(
    ("parents", "options"),
    [
        ([-1, 0, 1, 0], {"window": 4, "softcap": 2.0, "dropout": 0.3}),
        (None, {"causal": False, "window": 2}),
    ],
)
def test_second_and_forward_derivatives_equal_finite_differences(parents, options, route):
    generator = torch.Generator().manual_seed(0)
    shapes = (6, 2, 3), (6, 1, 3), (6, 1, 2), (2,)
    inputs = [
        torch.randn(shape, generator=generator, dtype=F64).to(route).requires_grad_()
        for shape in shapes[: 4 if parents else 3]
    ]

    def run(q, k, v, sinks=None):
        torch.manual_seed(0)
        return attention(q, k, v, Segments([2, 0, 3, 1], parents), sinks=sinks, **options)

    assert torch.autograd.gradcheck(run, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_a_hessian_under_torch_func_equals_a_dense_masks(dtype):
    x = torch.randn(5, 1, 2, generator=torch.Generator().manual_seed(0)).to(dtype)
    segments, seen = Segments([2, 3], [-1, 0]), dense_mask([2, 3], [-1, 0])
    found = torch.func.hessian(lambda x: attention(x, x, x, segments).square().sum())(x)
    exact = torch.func.hessian(lambda x: dense_attention(x, x, x, seen).square().sum())(x.double())
    assert_agree([found], [exact], dtype)


X = torch.zeros(5, 4, 8)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": X[0]}, ValueError, r"q must have shape \[T, H, D\], got \[4, 8\]"),
        ({"k": X[:4]}, ValueError, r"k must have shape \[5, Hk, 8\], got \[4, 4, 8\]"),
        ({"k": X[..., :6]}, ValueError, r"k must have shape \[5, Hk, 8\]"),
        ({"v": X[:, :2]}, ValueError, r"v must have shape \[5, 4, Dv\]"),
        ({"k": X[:, :3], "v": X[:, :3]}, ValueError, "k has 3 heads, which does not divide q's 4"),
        ({"v": X[..., :0]}, ValueError, "v has no heads or no width"),
        ({"v": X.half()}, TypeError, "v is torch.float16, but q is torch.float32"),
        ({"q": X.long()}, TypeError, "q must be float16, .* got torch.int64"),
        ({"k": X.numpy()}, TypeError, "k must be a tensor, got ndarray"),
        ({"v": X.to("meta")}, ValueError, "v is on meta, but q on cpu"),
        ({"sinks": torch.zeros(3)}, ValueError, r"sinks must have shape \[4\]"),
        ({"segments": [2, 3]}, TypeError, "segments must be a Segments, got list"),
        ({"segments": Segments([2, 2])}, ValueError, "segments has 4 rows, but q has 5"),
        ({"segments": Segments([2, 3], [-1, 0]), "causal": False}, ValueError, "need causal"),
        ({"window": 0}, ValueError, "window must be"),
        ({"window": 2.5}, ValueError, "window must be"),
        ({"scale": float("nan")}, ValueError, "scale must be finite"),
        ({"softcap": 0.0}, ValueError, "softcap must be positive"),
        ({"dropout": 1.5}, ValueError, "dropout must be from 0 to 1"),
    ],
)
def test_a_wrong_argument_is_named(change, error, message):
    with pytest.raises(error, match=f"attention: .*{message}"):
        attention(**{"q": X, "k": X, "v": X, "segments": Segments([2, 3])} | change)


def test_segments_that_were_written_to_cannot_reach_past_the_tensors():
    segments = Segments([2, 3])
    segments.lengths[1] = 1000
    with pytest.raises(ValueError, match="segments has 1002 rows, but q has 5"):
        attention(X, X, X, segments)
