import math

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from tests.activation.cases import (
    DTYPES,
    assert_same,
    each_dtype,
    each_workload,
    forward_and_backward,
    inputs_of,
    randn,
)
from varlen import activation


@st.composite
def views(draw, shape, broadcast=True):
    """A function that makes a tensor of `shape` with gaps, an offset and strides in any order."""
    order = draw(st.permutations(range(len(shape))))
    gaps = [draw(st.sampled_from([0, 0, 0, 1, 8])) for _ in shape]
    repeated = [broadcast and draw(st.integers(0, 5)) == 0 for _ in shape]
    offset, extent = draw(st.sampled_from([0, 0, 1, 8])), draw(st.sampled_from([1, 1, 1, 2]))
    strides = [0] * len(shape)
    for dim in order:
        if not repeated[dim]:
            strides[dim], extent = extent, extent * (shape[dim] + gaps[dim])
    return lambda **where: randn(offset + extent, **where).as_strided(shape, strides, offset)


shapes = st.lists(st.sampled_from([1, 2, 3, 8, 33, 64, 200, 1100]), max_size=4).filter(
    lambda shape: math.prod(shape) < 30_000
)


@pytest.mark.cpu_levels
@settings(max_examples=120)
@given(data=st.data(), shape=shapes, dtype=st.sampled_from(DTYPES))
def test_any_strides_give_what_contiguous_copies_give(data, shape, dtype, device):
    function, count = data.draw(
        st.sampled_from([(activation.gelu, 1), (activation.swiglu, 2), (activation.clamp, 3)])
    )
    *inputs, grad = (
        data.draw(views(shape))(dtype=dtype, device=device, seed=seed) for seed in range(count + 1)
    )
    assert_same(
        forward_and_backward(function, inputs, grad),
        forward_and_backward(function, [each.contiguous() for each in inputs], grad.contiguous()),
    )


@settings(max_examples=60)
@given(data=st.data(), shape=shapes, dtype=st.sampled_from(DTYPES))
def test_in_place_writes_the_view_and_nothing_around_it(data, shape, dtype, device):
    view = data.draw(views(shape, broadcast=False))
    x, wanted = view(dtype=dtype, device=device), view(dtype=dtype, device=device)
    F.leaky_relu(wanted, 0.5, inplace=True)
    assert activation.leaky_relu(x, 0.5, inplace=True) is x
    assert_same(x._base, wanted._base)


def test_many_dimensions_that_cannot_be_joined(device):
    x = randn(*[3] * 8, device=device)[(slice(0, 3, 2),) * 8]
    assert_same(activation.relu(x), F.relu(x))


@each_dtype()
@pytest.mark.parametrize("shape", [(1, 6840), (5, 6840), (70, 2), (2, 3, 66), (4096,), (3, 0)])
def test_halves_need_no_alignment(shape, dtype, device):
    x = randn(math.prod(shape) + 1, dtype=dtype, device=device)
    for view in (x[:-1].view(shape), x[1:].view(shape)):
        assert_same(
            forward_and_backward(activation.silu_and_mul, [view]),
            forward_and_backward(
                lambda x: activation.swiglu(*(half.contiguous() for half in x.tensor_split(2, -1))),
                [view],
            ),
        )


def test_halves_of_a_transposed_tensor(device):
    x = randn(6, 40, device=device).T
    assert_same(
        forward_and_backward(activation.gelu_and_mul, [x]),
        forward_and_backward(activation.gelu_and_mul, [x.contiguous()]),
    )


@each_workload()
def test_empty(workload, device):
    inputs = inputs_of(workload, 0, 8, device=device)
    value, *grads = forward_and_backward(workload.function, inputs)
    assert value.shape == (0, 8)
    assert_same(grads, [torch.zeros_like(each) for each in inputs])


@each_workload()
def test_the_expanded_gradient_of_a_sum(workload, device):
    inputs = [each.requires_grad_() for each in inputs_of(workload, 9, 1100, device=device)]
    grads = torch.autograd.grad(workload.function(*inputs).sum(), inputs)
    assert_same(
        list(grads),
        forward_and_backward(workload.function, inputs, torch.ones(9, 1100, device=device))[1:],
    )


def test_the_result_keeps_channels_last(device):
    x = randn(2, 8, 5, 5, device=device).contiguous(memory_format=torch.channels_last)
    assert activation.silu(x).stride() == x.stride()
    assert activation.prelu(x, x.new_ones(8)).stride() == x.stride()


def test_a_negated_view(device):
    x = torch.complex(randn(40), randn(40, seed=1)).to(device).conj().imag
    assert x.is_neg()
    wanted = F.relu(x)
    assert_same(activation.relu(x), wanted)
    assert_same(activation.swiglu(wanted, x), activation.swiglu(wanted, x.resolve_neg()))
    assert activation.relu(x, inplace=True) is x
    assert_same(x, wanted)


@pytest.mark.parametrize(
    ("shape", "weights"),
    [
        ((), ()),
        ((), (1,)),
        ((5,), (1,)),
        ((4, 3), (3,)),
        ((2, 3, 7, 7), (3,)),
        ((2, 3, 2500), (3,)),
        ((2, 3, 9), ()),
    ],
)
def test_prelu_has_one_slope_a_channel(shape, weights, device):
    inputs = [
        randn(*each, dtype=torch.float64, device=device, seed=len(each))
        for each in (shape, weights)
    ]
    torch.testing.assert_close(
        forward_and_backward(activation.prelu, inputs), forward_and_backward(F.prelu, inputs)
    )


@pytest.mark.cpu_levels
@each_dtype()
@pytest.mark.parametrize(
    ("shape", "weights", "order"),
    [
        ((70, 4096), 4096, (0, 1)),
        ((12_320, 3), 3, (0, 1)),
        ((9, 32, 13, 11), 32, (0, 1, 2, 3)),
        ((8, 20, 16, 17), 20, (0, 3, 1, 2)),
        ((1100, 32), 1, (1, 0)),
    ],
)
def test_large_prelu_sums_its_weights_gradient_unrounded(shape, weights, order, dtype, device):
    stored = [shape[order.index(dim)] for dim in range(len(shape))]
    x, grad = (randn(*stored, dtype=dtype, device=device, seed=i).permute(order) for i in (0, 1))
    weight = randn(weights + 1, dtype=dtype, device=device, seed=2)[1:]
    _, x_grad, weight_grad = forward_and_backward(activation.prelu, [x, weight], grad)
    _, *wanted = forward_and_backward(F.prelu, [x.double(), weight.double()], grad.double())
    assert x_grad.stride() == x.stride()
    assert_same(x_grad, wanted[0].to(dtype))
    # Products rounded to 16 bits before the sum would be much further off.
    torch.testing.assert_close(
        weight_grad, wanted[1].to(dtype), atol=1e-3, rtol=torch.finfo(dtype).eps
    )


@pytest.mark.parametrize("columns", [slice(1, 4097), slice(0, 4096), slice(0, 8192, 2)])
def test_large_prelu_on_a_tensor_with_gaps(columns, device):
    x, grad = (randn(9, 8192, device=device, seed=seed)[:, columns] for seed in (0, 1))
    inputs = [x, randn(4096, device=device, seed=2)]
    torch.testing.assert_close(
        *(forward_and_backward(prelu, inputs, grad) for prelu in (activation.prelu, F.prelu))
    )


@pytest.mark.cuda
@pytest.mark.parametrize("extra", [1, 7])
def test_a_long_row_that_ends_in_part_of_a_pack(extra):
    x = torch.randn(2**22 + 8, dtype=torch.bfloat16, device="cuda")
    wanted = torch.cat([F.relu(x[: 2**22 + extra]), x[2**22 + extra :]])
    activation.relu(x[: 2**22 + extra], inplace=True)
    assert_same(x, wanted)


@pytest.mark.parametrize(
    "shapes", [[(4, 8), (8,), ()], [(8,), (4, 1), (3, 1, 1)], [(), (5,), (5,)]]
)
def test_clamp_broadcasts_all_three(shapes, device):
    inputs = [randn(*shape, device=device, seed=seed) for seed, shape in enumerate(shapes)]

    def plain(*tensors):  # torch 2.11 cannot itself broadcast all three in backward
        return torch.clamp(*torch.broadcast_tensors(*tensors))

    torch.testing.assert_close(
        forward_and_backward(activation.clamp, inputs), forward_and_backward(plain, inputs)
    )


def test_clamp_promotes_as_torch_does(device):
    x = randn(6, dtype=torch.float16, device=device)
    for bound in (
        randn(6, seed=1).to(device),
        torch.tensor(0.5, device=device),
        torch.arange(6, device=device),
    ):
        assert_same(activation.clamp_min(x, bound), torch.clamp_min(x, bound))
    assert_same(activation.clamp(x, torch.tensor(-0.5), 0.5), torch.clamp(x, -0.5, 0.5))


def test_more_than_2_to_the_31_elements(device):
    count = 2**31 + 77
    free = (
        torch.cuda.mem_get_info()[0] if device.type == "cuda" else psutil.virtual_memory().available
    )
    if free < 3 * count:
        pytest.skip("needs 6.5 GB of free memory")
    ends = randn(2, 100, dtype=torch.bfloat16, device=device)
    # The result of an expanded input is the one large allocation.
    x = activation.relu(ends.new_ones(1).expand(count))
    x[:100], x[-100:] = ends
    activation.leaky_relu(x, 0.5, inplace=True)
    assert_same(torch.stack([x[:100], x[-100:]]), F.leaky_relu(ends, 0.5))
    assert (x[100:-100:4099] == 1).all()


@pytest.mark.cuda
def test_more_packs_than_one_launch_counts():
    if torch.cuda.mem_get_info()[0] < 2**34:
        pytest.skip("needs 17 GB of free memory")
    rows = 2**31 + 5
    bounds = torch.tensor([2.0, 3.0], dtype=torch.float16, device="cuda")
    result = activation.clamp_min(bounds.new_ones(1, 1).expand(rows, 1), bounds)
    assert_same(torch.cat([result[::65537], result[-3:]]).unique(dim=0), bounds[None])
