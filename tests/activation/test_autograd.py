import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.activation.cases import (
    assert_same,
    each_workload,
    forward_and_backward,
    inputs_of,
    randn,
)
from varlen import activation
from varlen.activation._table import WORKLOADS

IN_PLACE = [each for each in WORKLOADS if "inplace" in each.row.signature]


@each_workload(WORKLOADS)
def test_first_and_second_derivatives(workload, device):
    inputs = [
        each.requires_grad_()
        for each in inputs_of(workload, 2, 3, dtype=torch.float64, device=device)
    ]
    assert torch.autograd.gradcheck(workload.function, inputs)
    assert torch.autograd.gradgradcheck(workload.function, inputs)


@each_workload()
def test_create_graph_gives_the_same_gradients(workload, device):
    inputs = [each.requires_grad_() for each in inputs_of(workload, 4, 9, device=device)]
    value = workload.function(*inputs).square().sum()
    torch.testing.assert_close(
        torch.autograd.grad(value, inputs, create_graph=True), torch.autograd.grad(value, inputs)
    )


@pytest.mark.parametrize("learned", range(3))
def test_only_some_inputs_need_gradients(learned, device):
    inputs = [randn(5, 300, device=device, seed=seed) for seed in range(3)]
    inputs[learned].requires_grad_()
    assert_same(
        *(
            torch.autograd.grad(clamp(*inputs).sum(), inputs[learned])
            for clamp in (activation.clamp, torch.clamp)
        )
    )


@each_workload([each for each in WORKLOADS if "glu" in each.name or "mul" in each.name])
def test_gated_ops_save_only_their_inputs(workload):
    inputs = [each.requires_grad_() for each in inputs_of(workload, 2, 4)]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.append(x.data_ptr()), lambda x: x
    ):
        workload.function(*inputs)
    assert saved == [each.data_ptr() for each in inputs]


@each_workload(IN_PLACE)
def test_in_place_gives_the_same_values_and_gradients(workload, device):
    def on_part(x):
        x = x * 1
        part = x[:, 1:]
        assert workload.function(part, inplace=True) is part
        return x

    def out_of_place(x):
        return torch.cat([x[:, :1], workload.function(x[:, 1:])], 1)

    (x,) = inputs_of(workload, 2, 4, dtype=torch.float64, device=device)
    wanted = forward_and_backward(out_of_place, [x])
    assert_same(forward_and_backward(on_part, [x]), wanted)
    assert_same(
        forward_and_backward(lambda x: checkpoint(on_part, x, use_reentrant=False), [x]), wanted
    )
    assert_same(on_part(x), wanted[0])
    assert torch.autograd.gradgradcheck(on_part, [x.requires_grad_()])


def test_in_place_allocates_nothing():
    x = randn(100, 100)[:, ::2]
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        activation.silu(x, inplace=True)
        torch.empty(3, dtype=torch.uint8)
    assert [each.cpu_memory_usage for each in profile.events() if each.cpu_memory_usage > 0] == [3]


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad])
def test_in_place_on_a_saved_tensor_makes_backward_raise(grad_mode, device):
    saved = randn(4, device=device).requires_grad_().exp()
    loss = saved.sum()
    with grad_mode():
        activation.silu(saved, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_in_place_on_a_leaf_is_refused_before_anything_is_written():
    x = randn(4).requires_grad_()
    for target in (x, x[1:]):
        with pytest.raises(RuntimeError, match="leaf Variable"):
            activation.silu(target, inplace=True)
    assert_same(x.detach(), randn(4))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_in_place_on_an_expanded_tensor_is_refused(requires_grad, device):
    x = (randn(4, device=device).requires_grad_(requires_grad) * 1).expand(3, 4)
    with pytest.raises(RuntimeError, match="memory location"):
        activation.silu(x, inplace=True)
    assert_same(x[0].detach().cpu(), randn(4))


def test_inference_tensors_change_only_in_inference_mode():
    with torch.inference_mode():
        x = activation.relu(randn(4), inplace=True)
    assert_same(x, F.relu(randn(4)))
    with pytest.raises(RuntimeError, match="inference"):
        activation.relu(x, inplace=True)


def test_out(device):
    x, out = randn(3, 5, device=device), torch.empty(0, device=device)
    for call in (
        lambda module, **out: module.sigmoid(x, **out),
        lambda module, **out: module.tanh(x, **out),
        lambda module, **out: module.nan_to_num(x / 0, **out),
        lambda module, **out: module.clamp(x, max=1, **out),
        lambda module, **out: module.clamp_min(x[0], x[:, :1], **out),
    ):
        version = out._version
        assert call(activation, out=out) is out
        assert out._version > version
        torch.testing.assert_close(out, call(torch))
    wanted = activation.tanh(x)
    assert_same(activation.tanh(x, out=x), wanted)


def test_out_refuses_what_it_cannot_do():
    x = randn(8)
    with pytest.raises(RuntimeError, match="overlaps part of an input"):
        activation.tanh(x[1:], out=x[:-1])
    with pytest.raises(ValueError, match=r"out has shape \[3\], the result \[8\]"):
        activation.tanh(x, out=torch.empty(3))
    with pytest.raises(ValueError, match="one dtype"):
        activation.tanh(x, out=x.half())
    with pytest.raises(RuntimeError, match="does not support autograd"):
        activation.tanh(x.requires_grad_(), out=torch.empty(8))
