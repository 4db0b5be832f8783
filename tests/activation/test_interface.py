import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.activation.cases import forward_and_backward, randn
from varlen import activation

MODULES = {
    "ReLU": (), "LeakyReLU": (0.3,), "PReLU": (6, 0.1), "ELU": (0.4,), "SELU": (), "SiLU": (),
    "GELU": ("tanh",), "Mish": (), "Softplus": (2, 3), "Sigmoid": (), "Tanh": (), "Hardswish": (),
    "Hardsigmoid": (), "Hardtanh": (-2, 0.5),
}  # fmt: skip


@pytest.mark.parametrize(
    "name", [n for n in activation.__all__ if inspect.isfunction(getattr(F, n, None))]
)
def test_signatures_are_torchs(name):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]

    assert positional(getattr(activation, name)) == positional(getattr(F, name))


@pytest.mark.parametrize("name", MODULES)
def test_modules_stand_in_for_torchs(name):
    ours, theirs = (getattr(home, name)(*MODULES[name]) for home in (activation, nn))
    ours.load_state_dict(theirs.state_dict())
    ours = pickle.loads(pickle.dumps(ours))
    x = randn(4, 6).requires_grad_()
    assert repr(ours) == repr(theirs)
    assert "Activation" in type(ours(x).grad_fn).__name__
    torch.testing.assert_close(forward_and_backward(ours, [x]), forward_and_backward(theirs, [x]))
    if hasattr(ours, "inplace"):
        ours.inplace, x = True, x.detach()
        assert ours(x) is x


def test_gated_modules():
    x = randn(4, 6)
    gate, up = x.chunk(2, -1)
    torch.testing.assert_close(activation.SwiGLU()(gate, up), F.silu(gate) * up)
    torch.testing.assert_close(activation.SiluAndMul()(x), F.silu(gate) * up)
    for approximate in ("none", "tanh"):
        wanted = F.gelu(gate, approximate=approximate) * up
        torch.testing.assert_close(activation.GeGLU(approximate)(gate, up), wanted)
        torch.testing.assert_close(activation.GeluAndMul(approximate)(x), wanted)


X = torch.zeros(2, 3)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (
            lambda: activation.relu(X.long()),
            TypeError,
            "relu: the dtype must be .* got torch.int64",
        ),
        (lambda: activation.tanh(X.cfloat()), TypeError, "got torch.complex64"),
        (lambda: activation.silu(X.to(torch.float8_e4m3fn)), TypeError, "got torch.float8_e4m3fn"),
        (lambda: activation.silu(X[:0].int()), TypeError, "got torch.int32"),
        (lambda: activation.silu([1.0]), TypeError, "must be Tensor, not list"),
        (
            lambda: activation.silu(X.to_sparse()),
            ValueError,
            "got the layout torch.sparse_coo",
        ),
        (lambda: activation.elu(X, "1"), TypeError, "must be real number, not str"),
        (lambda: activation.gelu(X, "fast"), ValueError, "approximate must be .* got 'fast'"),
        (lambda: activation.GeGLU("fast"), ValueError, "approximate"),
        (lambda: activation.hardtanh(X, 2, 1), ValueError, "min_val is 2, .* max_val, 1"),
        (lambda: activation.clamp(X), ValueError, "at least one of min and max"),
        (lambda: activation.clamp(X, X.T), RuntimeError, "must match the size"),
        (lambda: activation.prelu(X, X[:, 0]), ValueError, r"1 or 3 values.*got shape \[2\]"),
        (lambda: activation.prelu(X, X[0].half()), ValueError, "one dtype"),
        (lambda: activation.swiglu(X, X[0]), ValueError, r"\[2, 3\] torch.float32 and \[3\]"),
        (lambda: activation.geglu(X, X.half()), ValueError, "float32 and .*float16"),
        (lambda: activation.silu_and_mul(X), ValueError, r"must be even, got shape \[2, 3\]"),
        (lambda: activation.gelu_and_mul(X[0, 0]), ValueError, r"got shape \[\]"),
    ],
)
def test_bad_arguments_are_named(call, error, text):
    with pytest.raises(error, match=text):
        call()


@pytest.mark.cuda
def test_tensors_on_two_devices_are_refused():
    with pytest.raises(ValueError, match="one device"):
        activation.swiglu(X.cuda(), X)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float16])
def test_a_number_beside_a_tensor_bound_takes_the_promoted_dtype(dtype):
    x, low = torch.tensor([-1, 2, 3], dtype=dtype), torch.zeros(3)
    assert torch.equal(activation.clamp(x, low, 2.5001), x.float().clamp(0, 2.5001))
    with pytest.raises(TypeError, match="complex"):
        activation.clamp(x.float(), low.cfloat())
