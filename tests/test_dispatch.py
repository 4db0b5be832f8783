import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from varlen import activation
from varlen._dispatch import AUTOGRAD, DIRECT, REGISTERED, define_op, route

weighted_sum = define_op(
    "test_weighted_sum",
    "(Tensor[] parts, float[] unused, float weight) -> Tensor",
    lambda parts, _, weight: weight * torch.stack([part.detach() for part in parts]).sum(0),
    fake=lambda parts, *_: torch.empty_like(parts[0]),
    save=lambda ctx, args, _: setattr(ctx, "args", (len(args[0]), args[2])),
    backward=lambda ctx, grad: ([grad * ctx.args[1]] * ctx.args[0], None, None),
)


class Subclass(torch.Tensor):
    pass


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(op)
        return op(*args, **(kwargs or {}))


def test_each_call_takes_the_cheapest_right_route():
    x, learned = torch.ones(2), torch.nn.Parameter(torch.ones(2))
    assert route((x, None, "name", 1.5, (1, 2), torch.float16)) == DIRECT
    assert route((x, learned)) == route(([x, learned], 1)) == AUTOGRAD
    with torch.no_grad():
        assert route((learned,)) == DIRECT
    lazy = x.cfloat().conj()
    for odd in (x.as_subclass(Subclass), x.to("meta"), lazy, lazy.imag):
        assert route((learned, odd)) == route(([odd, learned],)) == REGISTERED


def test_a_dispatch_mode_sees_the_op():
    x = torch.ones(2)
    with Recorder() as recorder:
        activation.relu(x)
        weighted_sum([x], [], 2.0)
    assert recorder.seen == [
        torch.ops.varlen.activation.default,
        torch.ops.varlen.test_weighted_sum.default,
    ]


@pytest.mark.parametrize("cls", [torch.Tensor, Subclass])
def test_lists_get_their_gradients_on_both_routes(cls):
    parts = [torch.ones(2, requires_grad=True) for _ in range(3)]
    total = weighted_sum([part.as_subclass(cls) for part in parts], [], 2.0)
    assert type(total) is cls
    assert [grad.tolist() for grad in torch.autograd.grad(total.sum(), parts)] == [[2, 2]] * 3


def test_a_tangent_is_refused_not_dropped():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        activation.relu(forward_ad.make_dual(torch.ones(2), torch.ones(2)))


@pytest.mark.filterwarnings("ignore")
def test_vmap_reaches_the_registered_op():
    x = torch.tensor([[-1.0, 2.0], [3.0, -4.0]])
    assert torch.equal(torch.vmap(activation.relu)(x), x.relu())


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
@pytest.mark.filterwarnings("ignore")
def test_jit_tracing_reaches_the_registered_op():
    x = torch.tensor([-1.0, 2.0])
    assert torch.equal(torch.jit.trace(activation.ReLU(), x)(-x), (-x).relu())
