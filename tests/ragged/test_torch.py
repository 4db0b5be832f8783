"""The ops as torch sees them: derivatives, registration, compilation, the GPU's stream."""

import contextlib

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from tests.ragged.calls import CALLS, EAGER_CALLS, LIST_CALLS
from varlen import ragged
from varlen.ragged import Ragged


def inputs(sizes, device, dtype=torch.float32):
    data = torch.randn(sum(sizes), 2, generator=torch.Generator().manual_seed(sum(sizes)))
    return data.to(device, dtype).requires_grad_(), torch.tensor(sizes)


def with_gradient(call, *args, leaves):
    results = call(*args)
    loss = sum((result * result).sum() for result in results)
    return results, torch.autograd.grad(loss, leaves)


@pytest.mark.parametrize("name", EAGER_CALLS)
def test_first_and_second_derivatives(name, device):
    data, sizes = inputs([2, 3, 2], device, torch.float64)
    call = lambda data: EAGER_CALLS[name](data, sizes)  # noqa: E731
    assert torch.autograd.gradcheck(call, data, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(call, data, nondet_tol=1e-12)


def test_second_derivatives_of_a_product_with_zeros(device):
    data = torch.tensor([0, 2, 3, 0, 0, 5, 0, 0, 0], dtype=torch.float64, device=device)
    assert torch.autograd.gradgradcheck(lambda x: Ragged(x, [3] * 3).prod(), data.requires_grad_())


def test_complex_derivatives(device):
    data = torch.randn(5, dtype=torch.complex128, device=device, requires_grad=True)
    for name in "pad", "broadcast":
        assert torch.autograd.gradcheck(EAGER_CALLS[name], (data, torch.tensor([2, 3]).int()))


class Recorder(TorchDispatchMode):
    """Keeps one call of each varlen op."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "varlen":
            self.calls.setdefault(op.name(), (op, args))
        return op(*args, **(kwargs or {}))


def as_leaf(value):
    if isinstance(value, list):
        return [as_leaf(entry) for entry in value]
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.detach().requires_grad_()
    return value


def test_opcheck_of_every_op(device):
    data, sizes = inputs([2, 3, 2], device)
    with Recorder() as recorder:
        for call in EAGER_CALLS.values():
            call(data, sizes).sum().backward()
    registered = {n for n in torch._C._dispatch_get_all_op_names() if "varlen::ragged_" in n}
    gpu_only = {"varlen::ragged_to_device"} if device.type == "cpu" else set()
    assert set(recorder.calls) == registered - gpu_only
    for op, args in recorder.calls.values():
        torch.library.opcheck(op, tuple(map(as_leaf, args)))


def twenty_batches():
    generator = torch.Generator().manual_seed(0)
    for number in range(20):
        yield torch.randint(2, 12, (3 + number % 5,), generator=generator).tolist()


@pytest.fixture
def compiler():
    torch.compiler.reset()
    yield CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()


def test_every_op_compiles_whole_and_once(compiler, device):
    def everything(data, sizes):
        return [call(data, sizes) for call in CALLS.values()]

    compiled = torch.compile(everything, fullgraph=True, backend=compiler)
    for lengths in twenty_batches():
        data, sizes = inputs(lengths, device)
        torch._dynamo.mark_dynamic(data, 0)
        torch._dynamo.mark_dynamic(sizes, 0)
        actual = with_gradient(compiled, data, sizes, leaves=data)
        expected = with_gradient(everything, data, sizes, leaves=data)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)
    assert compiler.frame_count == 1


def test_lists_compile(compiler, device):
    def everything(pieces):
        return [call(pieces) for call in LIST_CALLS.values()]

    compiled = torch.compile(everything, fullgraph=True, backend=compiler)
    for number in range(20):
        pieces = [inputs([2 + number + i * number % 3], device)[0] for i in range(3)]
        actual = with_gradient(compiled, pieces, leaves=pieces)
        torch.testing.assert_close(actual, with_gradient(everything, pieces, leaves=pieces))
    assert compiler.frame_count == 2  # the first shapes, then any


def test_batches_go_in_and_out_of_the_default_compiler(device):
    def attend(batch, packed):
        weights = batch.softmax()
        return weights, weights.slice(1).sum(), ragged.reverse_packed_sequence(packed)

    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(attend, fullgraph=True, backend=counter, dynamic=True)
    for lengths in twenty_batches():
        batch = Ragged(*inputs([*lengths, 13], device))
        arguments = batch, ragged.pack_catted_sequence(*batch)
        with torch.no_grad():
            (weights, *actual), (expected_weights, *expected) = (
                compiled(*arguments),
                attend(*arguments),
            )
        torch.testing.assert_close([*weights, *actual], [*expected_weights, *expected])
    assert counter.frame_count <= 2


def test_compiled_code_still_checks_the_lengths(compiler):
    total = torch.compile(lambda *pair: Ragged(*pair).sum(), fullgraph=True, backend=compiler)
    with pytest.raises(ValueError, match="token_sizes sum to 4, but the data has 3 rows"):
        total(torch.ones(3), torch.tensor([2, 2]))


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.cuda
@pytest.mark.parametrize("lengths", [[2, 3, 2], [2] * 600 + [900], [2] * 6000])
def test_nothing_waits_for_the_gpu(lengths):
    """torch's debug mode sees only torch's waits, so a busy stream is there to show any of ours."""
    data, sizes = inputs(lengths, "cuda")
    for name, call in EAGER_CALLS.items():
        if name in LIST_CALLS and len(lengths) > 1000:
            continue
        with no_waiting():
            call(data, sizes).sum().backward()
            torch.cuda._sleep(100_000_000)
            asleep = torch.cuda.Event()
            asleep.record()
            call(data, sizes).sum().backward()
        assert not asleep.query(), name
        torch.cuda.synchronize()


@pytest.mark.cuda
def test_an_lstm_hands_back_indices_that_need_no_wait():
    packed = ragged.pack_catted_sequence(*inputs([2, 5, 3], "cuda"))
    output, _ = torch.nn.LSTM(2, 2).cuda()(packed)
    with no_waiting():
        assert ragged.pad_packed_sequence(output)[1].tolist() == [2, 5, 3]


@pytest.mark.cuda
def test_lengths_written_to_on_the_gpu_are_read_again():
    data, sizes = Ragged(torch.ones(3, device="cuda"), [1, 2])
    sizes.copy_(sizes.flip(0))
    assert Ragged(data, sizes).sum().tolist() == [2, 1]


@pytest.mark.cuda
@pytest.mark.parametrize("count", [3, 6000])
def test_a_cuda_graph_replays_on_new_data(count):
    data, sizes = inputs([2] * count + [300], "cuda")
    data = data.detach()

    def run():
        return [CALLS[name](data, sizes) for name in ("softmax", "cat_packed", "to_padded")]

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run()
    data.normal_()
    graph.replay()
    torch.testing.assert_close(results, run(), rtol=0, atol=0)


@pytest.mark.cuda
def test_a_batch_first_used_in_a_capture_is_right_before_the_replay():
    batch = Ragged(torch.ones(5, device="cuda"), [2, 3])
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        batch.sum()
    assert batch.sum().tolist() == [2, 3]


def test_the_caller_may_write_to_lengths_afterwards(device):
    data, sizes = inputs([2, 3], device)
    padded = ragged.pad_catted_sequence(data, sizes)
    chosen = torch.tensor([1, 0])
    batches = Ragged(data, sizes), ragged.cat_padded_sequence(padded, sizes)
    unpacked, returned = ragged.pad_packed_sequence(ragged.pack_padded_sequence(padded, sizes))
    results = [padded, unpacked, batches[0].select(chosen).data]
    for written in sizes, returned, chosen:
        written.copy_(written.flip(0))
    assert [batch.token_sizes.tolist() for batch in batches] == [[2, 3]] * 2
    for result in results:
        (gradient,) = torch.autograd.grad(result.square().sum(), data, retain_graph=True)
        torch.testing.assert_close(gradient, 2 * data)


def test_lengths_from_inference_mode_serve_in_training(device):
    with torch.inference_mode():
        batch = Ragged(torch.ones(5, device=device), [2, 3])
        batch.sum()
    data, _ = inputs([2, 3], device)
    batch.with_data(data).reverse().sum().sum().backward()
    assert data.grad.eq(1).all()
