import itertools

import pytest
import torch

from tests.model.tiny import relative_error
from varlen.model.attention import Options, attend

LENGTHS = [33, 1, 0, 150, 35, 7, 0]


def one_sample(query, key, value, options):
    query, key, value = (tensor.transpose(0, 1) for tensor in (query, key, value))
    key, value = (tensor.repeat_interleave(len(query) // len(tensor), 0) for tensor in (key, value))
    scores = query @ key.mT * options.scale
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    size = scores.shape[-1]
    seen = [
        [
            abs(i - j) < (options.window or size) and (j <= i or not options.causal)
            for j in range(size)
        ]
        for i in range(size)
    ]
    seen = torch.tensor(seen, dtype=torch.bool, device=scores.device).view(size, size)
    return (scores.masked_fill(~seen, -torch.inf).softmax(-1) @ value).transpose(0, 1)


def inputs(dtype, device):
    torch.manual_seed(0)
    tensors = [torch.randn(sum(LENGTHS), heads, 16).to(device, dtype) for heads in (4, 2, 2)]
    bounds = torch.tensor([0, *itertools.accumulate(LENGTHS)], dtype=torch.int32, device=device)
    return [tensor.requires_grad_() for tensor in tensors], bounds


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize(("window", "softcap"), [(None, None), (1, None), (9, None), (34, 1.5)])
@pytest.mark.parametrize("causal", [True, False])
def test_each_sample_attends_to_itself_alone(causal, window, softcap, dtype, bound, device):
    options = Options(causal, scale=0.3, window=window, softcap=softcap)
    tensors, bounds = inputs(dtype, device)
    exact = [tensor.detach().double().requires_grad_() for tensor in tensors]
    samples = zip(*(tensor.split(LENGTHS) for tensor in exact), strict=True)
    expected = torch.cat([one_sample(*sample, options) for sample in samples])
    actual = attend(*tensors, bounds, max(LENGTHS), options)
    assert relative_error(actual.detach(), expected.detach()) < bound
    grad = torch.randn_like(actual)
    actual.backward(grad)
    expected.backward(grad.double())
    grads = [torch.cat([tensor.grad.flatten() for tensor in side]) for side in (tensors, exact)]
    assert relative_error(*grads) < bound


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_drops_weights_and_backward_drops_the_same(dtype, device):
    (query, key, value), bounds = inputs(dtype, device)
    ones = torch.ones_like(value).requires_grad_()
    kept = attend(query, key, ones, bounds, max(LENGTHS), Options(False, dropout=0.5)).float()
    assert kept.mean().item() == pytest.approx(1, abs=0.05)
    assert kept.std().item() > 0.1
    # The output is linear in the values, so both sides sum the same weights.
    grad = torch.randn_like(kept[..., :1]).abs() * (kept[..., :1].detach() > 1)
    total = (kept * grad).sum()
    total.backward()
    assert ones.grad.float().sum().item() == pytest.approx(total.item(), rel=0.01)
