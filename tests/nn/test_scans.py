"""The convolution and both scans against their recurrences in fp64, on each of their routes."""

import subprocess
import sys

import pytest
import torch
from packaging.version import Version

from tests.nn import recurrences
from tests.nn.recurrences import Case
from varlen.nn import (
    Segments,
    _convolution,
    _fla_scan,
    _scans,
    causal_conv1d,
    gated_delta_rule,
    state_space_scan,
)

F32, F64, BF16, F16 = torch.float32, torch.float64, torch.bfloat16, torch.float16
SCANS = ["delta", "state space"]
KINDS = [*SCANS, "convolution"]


@pytest.fixture
def in_torch_ops(monkeypatch):
    """Sends CPU tensors the way that CUDA's go."""
    for module in (_scans, _convolution):
        monkeypatch.setattr(module, "_has_kernel", lambda tensor: False)


@pytest.fixture(params=["kernel", "in_torch_ops", pytest.param("cuda", marks=pytest.mark.cuda)])
def route(request):
    """The device, with the route set up."""
    if request.param == "in_torch_ops":
        request.getfixturevalue(request.param)
    return torch.device("cuda" if request.param == "cuda" else "cpu")


def assert_agree(case, found, roundings=2):
    """In 16 bits, a result is rounded once. Wider dtypes err by sums of some hundred terms."""
    dtype = case.inputs[0].dtype
    eps = torch.finfo(dtype).eps * (roundings / 2 if dtype.itemsize == 2 else 32)
    given = [case.inputs[0], *case.inputs]
    for number, (actual, exact) in enumerate(zip(found, case.expected(), strict=True)):
        assert (actual.dtype, actual.shape) == (given[number].dtype, exact.shape), number
        assert (actual - exact).norm() <= eps * max(exact.norm(), 1), number


@pytest.mark.cpu_levels
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(15))
def test_values_and_gradients_equal_the_recurrence(kind, seed, device):
    case = Case.random(kind, seed, [F32, BF16, F64, F32, F16][seed % 5], device)
    assert_agree(case, case.results(), roundings=2 if device.type == "cpu" else 8)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(100, 106))
def test_so_do_those_in_torch_ops(kind, seed, in_torch_ops):
    case = Case.random(kind, seed, [F32, F64, BF16][seed % 3])
    assert_agree(case, case.results(), roundings=8)


@pytest.mark.parametrize("kind", SCANS)
@pytest.mark.parametrize("rate", [0.0, 1e-7, 12.0, 1e4])
def test_decays_near_0_and_1_keep_even_their_own_gradients(kind, rate, route):
    tree = [70, 65, 3], [-1, 0, 0]
    case = Case.random(kind, 1, F32, route, tree, rates=[rate], sizes=(1, 2, 16, 16))
    for actual, exact in zip(case.results(), case.expected(), strict=True):
        assert (actual - exact).norm() <= 1e-5 * exact.norm()


@pytest.mark.cpu_levels
@pytest.mark.parametrize("rate", [1e-7, 0.02, 12.0])
def test_samples_that_are_one_chunk_beside_those_that_are_too_long_for_it(rate):
    tree = [384, 385, 17, 0, 70, 1, 9, 2], [-1, -1, -1, 2, -1, 4, -1, -1]
    case = Case.random("state space", 1, F32, tree=tree, rates=[rate], sizes=(1, 8, 128, 3))
    assert_agree(case, case.results())


def test_one_token_may_wipe_the_state_among_slow_decays(route):
    case = Case.random("delta", 2, F32, route, ([150], [-1]), rates=[1e-3])
    case.inputs[3][[5, 64, 100]] = torch.tensor([[-torch.inf], [-1e30], [-300.0]], device=route)
    assert_agree(case, case.results())


@pytest.mark.parametrize("kind", SCANS)
def test_16000_tokens_in_bf16_neither_overflow_nor_drift(kind, device):
    case = Case.random(kind, 0, BF16, device, ([16_000], [-1]), sizes=(1, 3, 16, 16))
    decay = case.inputs[3 if kind == "delta" else 2]
    decay[:] = torch.tensor([-1e-6, -0.01, -50])
    assert_agree(case, case.results(), roundings=2 if device.type == "cpu" else 8)


@pytest.mark.parametrize("kind", KINDS)
def test_nan_in_one_path_reaches_no_other(kind, route):
    tree = [5, 70, 3, 9], [-1, -1, 0, 0]
    case = Case.random(kind, 3, F32, route, tree)
    clean = case.results()[0]
    for tensor in case.inputs:
        if len(tensor) == sum(tree[0]):
            tensor[5:78] = torch.nan
    found = case.results()[0]
    assert found[5:78].isnan().all()
    assert torch.equal(found[:5], clean[:5])
    assert torch.equal(found[78:], clean[78:])


@pytest.mark.cpu_levels
@pytest.mark.parametrize("kind", KINDS)
def test_the_bits_do_not_depend_on_the_threads(kind, on_each_thread_count):
    tree = [300, 2000, 70, 1, 900], [-1, -1, 0, 0, -1]
    on_each_thread_count(Case.random(kind, 5, F32, tree=tree, sizes=(2, 8, 16, 8)).results)


@pytest.mark.parametrize("kind", KINDS)
def test_no_rows_give_no_rows(kind, route):
    output, *grads = Case.random(kind, 1, F32, route, ([0, 0], [-1, 0])).results()
    assert len(output) == 0
    assert not any(grad.any() for grad in grads)


@pytest.mark.parametrize("kind", KINDS)
def test_second_derivatives_and_forward_mode(kind, route):
    case = Case.random(kind, 1, F64, route, ([2, 1, 2], [-1, 0, 0]), [0.3], (1, 2, 2, 2))
    inputs = [x.clone().requires_grad_() for x in case.inputs]
    assert torch.autograd.gradcheck(case.ours, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(case.ours, inputs, fast_mode=True)


@pytest.mark.parametrize("kind", KINDS)
def test_new_lengths_and_trees_need_no_new_graph(kind, route):
    torch.compiler.reset()
    trees = [([4, 2, 71] * 2, [-1, 0, 0] * 2), ([90, 0, 3, 5, 2], [-1, 0, 1, -1, 2])]
    first = Case.random(kind, 1, F32, route, trees[0])
    compiled = torch.compile(first.ours, backend="aot_eager", fullgraph=True, dynamic=True)
    for number, tree in enumerate(trees):
        case, segments = Case.random(kind, 1, F32, route, tree), Segments(*tree)
        case.inputs = [x.clone(memory_format=torch.contiguous_format) for x in case.inputs]
        case.options = first.options
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            found = case.results(lambda *inputs, s=segments: compiled(*inputs, segments=s))
        torch.testing.assert_close(found, case.results())


@pytest.mark.parametrize("kind", KINDS)
def test_autocast_applies(kind, route):
    case = Case.random(kind, 1, BF16, route)
    with torch.autocast(route.type, BF16):
        found = case.ours(*(x.float() for x in case.inputs))
    assert torch.equal(found, case.ours(*case.inputs))


def stand_in(
    q, k, v, g, scale, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu, beta=None
):
    """What `chunk_gated_delta_rule` documents, and without `beta`, `chunk_simple_gla`."""
    heads, lengths = v.shape[2], cu_seqlens.diff().tolist()
    assert (len(q), cu_seqlens[0], cu_seqlens[-1]) == (1, 0, q.shape[1])
    assert min(lengths) > 0
    assert cu_seqlens_cpu.tolist() == cu_seqlens.tolist()
    assert beta is not None or q.shape[2] == heads
    inputs = [recurrences.for_each_head(x[0], heads) for x in (q * scale, k)] + [v[0], g[0]]
    step = recurrences.linear_step if beta is None else recurrences.delta_step
    inputs += [] if beta is None else [beta[0]]
    starts = [0] * len(lengths) if initial_state is None else initial_state
    runs = [
        recurrences.along_paths([length], [-1], start, step, *parts)
        for length, start, *parts in zip(
            lengths, starts, *(x.split(lengths) for x in inputs), strict=True
        )
    ]
    finals = torch.stack([run[1][0] for run in runs]) if output_final_state else None
    return torch.cat([run[0] for run in runs])[None], finals


@pytest.mark.parametrize("kind", SCANS)
@pytest.mark.parametrize("seed", range(200, 206))
def test_the_way_to_flash_linear_attention_keeps_paths(kind, seed, monkeypatch):
    monkeypatch.setattr(_fla_scan, "takes", lambda *_, delta: True)
    monkeypatch.setattr(_fla_scan, "_kernel", lambda delta: stand_in)
    monkeypatch.setattr(_scans, "_scan", None)
    case = Case.random(kind, seed, F64)
    assert_agree(case, case.results())


@pytest.mark.parametrize(
    ("installed", "capability", "runs", "cause"),
    [
        ({}, (9, 0), [], None),
        ({"fla-core": "0.6.0", "triton": "3.7.1"}, (9, 0), [True, False], None),
        ({"fla-core": "0.6.0", "triton": "3.6.0"}, (8, 0), [True, False], None),
        ({"fla-core": "0.6.0", "triton": "3.6.0"}, (9, 0), [], "needs Triton 3.7.1 on Hopper"),
        ({"fla-core": "0.6.2", "triton": "3.6.0", "tilelang": "0.1.9"}, (9, 0), [True], "Hopper"),
        ({"fla-core": "0.4.1", "triton": "3.9.0"}, (8, 0), [], "0.4.1 is too old"),
        ({"flash-linear-attention": "0.2.2"}, (8, 0), [], "0.2.2 is too old"),
    ],
)
def test_flash_linear_attention_runs_only_where_it_works(
    installed, capability, runs, cause, monkeypatch, recwarn
):
    versions = {name: Version(number) for name, number in installed.items()}
    monkeypatch.setattr(_fla_scan, "_version_of", versions.get)
    runs_on = _fla_scan._runs_on.__wrapped__
    assert [delta for delta in (True, False) if runs_on(capability, delta)] == runs
    assert {cause in str(each.message) for each in recwarn} == ({True} if cause else set())


MEMORY = """
import torch
from varlen.nn import Segments, gated_delta_rule, state_space_scan

def peak():
    return int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) >> 10

def run(rows):
    x, gate, segments = inputs[:rows], gates[:rows], Segments([rows])
    gated_delta_rule(x, x, x, -gate, gate, segments).sum().backward()
    state_space_scan(x, gate, -gate[0], x, x, segments).sum().backward()

inputs, gates = torch.full((16000, 1, 128), 0.05, requires_grad=True), torch.rand(16000, 1)
run(100)
start = peak()
run(16000)
print(peak() - start)
"""


def test_no_state_is_kept_for_each_token():
    run = subprocess.run([sys.executable, "-c", MEMORY], capture_output=True, text=True, check=True)
    assert int(run.stdout) < 150  # MiB; those states would take 1,000


X, GATE, RATE, THREE = torch.zeros(3, 4, 8), torch.zeros(3, 4), torch.zeros(4), Segments([3])


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (gated_delta_rule, (X, X[:, :2], X, GATE, GATE, THREE), r"k must have shape \[3, 4, 8\]"),
        (gated_delta_rule, (X[:, :3], X[:, :3], X, GATE, GATE, THREE), "k has 3 heads"),
        (gated_delta_rule, (X.half(), X, X, GATE, GATE, THREE), "q is torch.float16, but v"),
        (gated_delta_rule, (X, X, X, GATE, RATE, THREE), r"beta must have shape \[3, 4\]"),
        (gated_delta_rule, (X, X, X, GATE.long(), GATE, THREE), "g must be float16"),
        (gated_delta_rule, (X, X, X, GATE, GATE, Segments([2])), "segments has 2 rows, but v"),
        (gated_delta_rule, (X, X, X, GATE, GATE, THREE, torch.inf), "scale must be finite"),
        (state_space_scan, (X, GATE, GATE, X, X, THREE), r"A must have shape \[4\]"),
        (state_space_scan, (X, GATE, RATE, X, X, THREE, RATE[:2]), r"D must have shape \[4\]"),
        (state_space_scan, (X[..., :0], GATE, RATE, X, X, THREE), "x has no heads or no width"),
        (state_space_scan, (X, GATE, RATE, X, X, [3]), "segments must be a Segments"),
        (causal_conv1d, (GATE, GATE, None, THREE), r"weight must have shape \[4, K\]"),
        (causal_conv1d, (GATE, GATE.T[:, :0], None, THREE), "K > 0"),
        (causal_conv1d, (GATE, GATE.T, RATE[:2], THREE), r"bias must have shape \[4\]"),
        (causal_conv1d, (GATE, GATE.T, RATE, THREE, "relu"), "activation must be"),
        (causal_conv1d, (GATE, GATE.T, RATE, Segments([4])), "segments has 4 rows, but x"),
    ],
)
def test_a_wrong_argument_is_named(function, arguments, message):
    with pytest.raises((TypeError, ValueError), match=f"{function.__name__}: .*{message}"):
        function(*arguments)
