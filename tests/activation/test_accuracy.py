import itertools
import math
import re

import pytest
import torch
from torch.nn import functional as F

from scripts import fit_coefficients
from scripts.activation_errors import (
    SLOPE_FLOOR,
    UNARY,
    errors,
    inputs_for,
    truth,
    ulp_errors,
    value_and_slopes,
)
from tests.activation.cases import (
    SIXTEEN_BITS,
    USUAL,
    assert_same,
    each_dtype,
    each_workload,
    forward_and_backward,
    inputs_of,
    randn,
)
from varlen import activation
from varlen.activation._table import WORKLOADS

INF, NAN = math.inf, math.nan
GATED = [each for each in WORKLOADS if each.row.key in ("swiglu", "geglu")]


def assert_within(limit, found, x):
    worst = found.argmax()
    assert found[worst] <= limit, f"{found[worst]:.3g} ULP at {x[worst].item()!r}"


@pytest.mark.cpu_levels
@each_dtype(SIXTEEN_BITS)
@each_workload(UNARY)
def test_every_16_bit_input_is_within_one_ulp(workload, dtype, device):
    x = inputs_for(dtype).to(device)
    value, slope = errors(workload, workload.function, x)
    assert_within(0.6, value, x)
    assert_within(1, slope.masked_fill(x.isnan(), 0), x)


@pytest.mark.cpu_levels
@each_workload(UNARY)
def test_float32_is_within_four_ulp(workload, device):
    count = 1 << 24 if device.type == "cuda" else 1 << 17
    x = inputs_for(torch.float32, count).to(device)
    value, slope = errors(workload, workload.function, x)
    assert_within(4, value, x)
    assert_within(4, slope.masked_fill(x.isnan(), 0), x)


@pytest.mark.cpu_levels
@each_workload(UNARY)
def test_float64_keeps_its_precision(workload, device):
    x = torch.cat([inputs_for(torch.float64, 4096), torch.linspace(-800, 800, 999)]).to(device)
    x = x[~x.isnan()]
    value, slope = value_and_slopes(workload.function, [x])
    true_value, true_slope = truth(workload, x)
    if workload.row.key != "nan_to_num":
        true_value = torch.where(true_value.abs() > 1e90, true_value * INF, true_value)
    torch.testing.assert_close(value, true_value, rtol=1e-12, atol=1e-300)
    torch.testing.assert_close(slope, true_slope, rtol=1e-12, atol=1e-15)


@pytest.mark.cpu_levels
@each_dtype(SIXTEEN_BITS)
@each_workload(GATED)
def test_gated_results_are_rounded_once_for_every_gate(workload, dtype, device):
    gate = inputs_for(dtype).to(device)
    gate = gate[gate.isfinite()]
    up, grad = (randn(len(gate), dtype=dtype, device=device, seed=seed) for seed in (1, 2))
    got = forward_and_backward(workload.function, [gate, up], grad)
    wanted = forward_and_backward(workload.reference, [gate.double(), up.double()], grad.double())
    assert_within(0.6, ulp_errors(got[0], wanted[0]), gate)
    assert_within(0.6, ulp_errors(got[2], wanted[2]), gate)
    allowed = SLOPE_FLOOR * (up.double() * grad).abs()
    found = ulp_errors(got[1], wanted[1]).masked_fill((got[1] - wanted[1]).abs() <= allowed, 0)
    assert_within(1, found, gate)


@pytest.mark.cpu_levels
@each_dtype(SIXTEEN_BITS)
@each_workload([*UNARY, *GATED])
def test_a_result_does_not_depend_on_the_size_of_its_tensor(workload, dtype):
    """Large tensors are looked up in tables, and small ones computed."""
    count = len(workload.row.shapes(1, 1))
    *inputs, grad = [
        inputs_for(dtype),
        *(randn(1 << 16, dtype=dtype, seed=i) for i in range(count)),
    ]
    whole = forward_and_backward(workload.function, inputs, grad)
    halves = [
        forward_and_backward(workload.function, [each[part] for each in inputs], grad[part])
        for part in (slice(0, 1 << 15), slice(1 << 15, None))
    ]
    assert_same(whole, [torch.cat(pair) for pair in zip(*halves, strict=True)])


@pytest.mark.cpu_levels
@each_dtype()
def test_sigmoid_keeps_the_order_of_scores(dtype, device):
    scores = (torch.arange(-2000, 2000, device=device) / 100).to(dtype)
    assert (activation.sigmoid(scores).diff() >= 0).all()


def test_tables_of_many_parameters_do_not_mix():
    x = inputs_for(torch.bfloat16)
    for alpha in [*range(1, 20), 1, 19]:
        assert activation.elu(x, alpha)[x == -INF].item() == -alpha


@each_dtype()
@each_workload(USUAL)
def test_agrees_with_float64_on_ordinary_inputs(workload, dtype, device):
    inputs = inputs_of(workload, 3, 50, dtype=dtype, device=device)
    got = forward_and_backward(workload.function, inputs)
    wanted = forward_and_backward(workload.reference, [each.double() for each in inputs])
    tolerance = (
        {"rtol": 0.02, "atol": 0.1} if workload.name == "prelu" and dtype.itemsize == 2 else {}
    )
    torch.testing.assert_close(got, [each.to(dtype) for each in wanted], **tolerance)


@each_dtype()
def test_limits(dtype, device):
    x = torch.tensor([-INF, INF, NAN], dtype=dtype, device=device)
    rectified = torch.tensor([0, INF, NAN]).to(x)
    for name in ("relu", "gelu", "silu", "mish", "softplus", "hardswish"):
        assert_same(getattr(activation, name)(x), rectified)
    assert_same(activation.gelu(x, "tanh"), rectified)
    assert_same(activation.leaky_relu(x, 0.0), rectified)
    assert_same(activation.prelu(x, x.new_zeros(1)), rectified)
    assert_same(activation.swiglu(x, torch.ones_like(x)), rectified)
    for function in (activation.gelu, activation.silu, activation.mish, activation.softplus):
        assert_same(value_and_slopes(function, [x])[1], torch.tensor([0, 1, NAN]).to(x))


@pytest.mark.cpu_levels
@each_dtype()
@pytest.mark.parametrize(
    "name", ["relu", "leaky_relu", "hardtanh", "hardsigmoid", "hardswish", "elu", "selu"]
)
def test_kinks_and_flat_pieces_are_torchs(name, dtype, device):
    x = torch.tensor([-4, -3, -1, -0.0, 0, 1, 3, 4], dtype=dtype, device=device)
    for grad in (torch.ones_like(x), torch.full_like(x, INF)):
        got = forward_and_backward(getattr(activation, name), [x], grad)
        wanted = forward_and_backward(getattr(F, name), [x.double()], grad.double())
        torch.testing.assert_close(got, [each.to(dtype) for each in wanted], atol=1e-7, rtol=0.01)


@pytest.mark.cpu_levels
@each_dtype()
@pytest.mark.parametrize("name", ["clamp", "clamp_min", "clamp_max"])
def test_clamp_between_tensors_is_torchs_at_every_tie_and_nan(name, dtype, device):
    count = 3 if name == "clamp" else 2
    cases = torch.tensor([*itertools.product([-INF, 0, 1, 2, INF, NAN], repeat=count)])
    inputs = [*cases.to(device, dtype).T]
    wanted = forward_and_backward(getattr(torch, name), inputs)
    assert_same(forward_and_backward(getattr(activation, name), inputs), wanted)
    leaves = [each.requires_grad_() for each in inputs]
    ours, theirs = (
        torch.autograd.grad(getattr(home, name)(*leaves).sum(), leaves, create_graph=True)
        for home in (activation, torch)
    )
    assert_same(ours, theirs)


def test_the_committed_coefficients_are_what_the_script_fits():
    def polynomials(text):
        lists = re.findall(r"polynomial\(x,([^)]*)\)", text)
        return [
            torch.tensor([float(c) for c in each.split(",")], dtype=torch.float64) for each in lists
        ]

    committed = polynomials(fit_coefficients.HEADER.read_text())
    assert len(committed) == 10
    # Another LAPACK may round one coefficient the other way, and the later ones make up for it.
    torch.testing.assert_close(
        committed, polynomials(fit_coefficients.header_text()), rtol=0, atol=2e-3
    )
