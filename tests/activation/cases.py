import pytest
import torch

from varlen.activation._table import WORKLOADS

SIXTEEN_BITS = [torch.float16, torch.bfloat16]
DTYPES = [*SIXTEEN_BITS, torch.float32, torch.float64]
USUAL = [each for each in WORKLOADS if each.is_first or "approximate" in each.options]


def each_workload(workloads=USUAL):
    return pytest.mark.parametrize("workload", workloads, ids=lambda each: each.name)


def each_dtype(dtypes=DTYPES):
    return pytest.mark.parametrize("dtype", dtypes, ids=lambda dtype: str(dtype)[6:])


def randn(*shape, dtype=torch.float32, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    return (2 * torch.randn(shape, generator=generator, dtype=torch.float64)).to(device, dtype)


def inputs_of(workload, rows, columns, **where):
    shapes = workload.row.shapes(rows, columns)
    return [randn(*shape, seed=seed, **where) for seed, shape in enumerate(shapes)]


def forward_and_backward(function, inputs, grad=None):
    leaves = [each.detach().requires_grad_() for each in inputs]
    value = function(*leaves)
    grad = randn(*value.shape, dtype=torch.bfloat16, seed=9).to(value) if grad is None else grad
    return [value.detach(), *torch.autograd.grad(value, leaves, grad)]


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)
