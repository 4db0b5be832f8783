"""Matrix products by each library at hand. The best rate sets a training step's limit."""

import functools
from collections.abc import Callable

import torch

from benchmarks.tables import report
from benchmarks.timing import race
from varlen.nn._products import multiply

# The inputs and outputs of SmolLM2-135M's linear layers.
WIDTHS = [(576, 576), (576, 192), (576, 1536), (1536, 576)]


def torch_has_kernel(dtype: torch.dtype, device: torch.device) -> bool:
    """Without one, a bf16 step of a stock model takes a CPU minutes."""
    on_gpu = device.type == "cuda"
    return on_gpu or dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def fair_dtype(device: torch.device) -> str:
    """bf16, unless the peers would have no kernel for it."""
    return "bf16" if torch_has_kernel(torch.bfloat16, device) else "fp32"


def libraries(dtype: torch.dtype, device: torch.device) -> dict[str, Callable]:
    found = {"torch": torch.mm}
    if device.type == "cuda":
        return found
    found["varlen"] = lambda a, b: multiply(a, b, a.new_empty(len(a), b.shape[1]), repeatable=True)
    if torch_has_kernel(dtype, device):
        linear = torch.ops.mkldnn._linear_pointwise
        found["oneDNN"] = lambda a, b: linear(a, b.T, None, "none", [], "")
    if dtype == torch.float32:
        found["NumPy"] = lambda a, b: torch.from_numpy(a.numpy() @ b.numpy())
    return found


def rates(pairs: list[tuple[torch.Tensor, torch.Tensor]], skip: str = "") -> dict[str, float]:
    """FLOP/s of each library over all of `pairs`."""
    dtype, device = pairs[0][0].dtype, pairs[0][0].device
    expected = pairs[-1][0].float() @ pairs[-1][1].float()

    def run(product: Callable) -> torch.Tensor:
        return [product(*pair) for pair in pairs][-1]

    calls = {n: functools.partial(run, f) for n, f in libraries(dtype, device).items() if n != skip}
    for name, call in calls.items():
        error = (call() - expected).norm() / expected.norm()
        assert error < (1e-5 if dtype == torch.float32 else 1e-2), name
    # NumPy's idle threads spin for a while, and would slow whoever came next.
    apart = {name: calls.pop(name) for name in ["NumPy"] if name in calls}
    seconds = race(calls, device, seconds=0.2) | race(apart, device, seconds=0.2)
    flops = sum(2 * left.numel() * right.shape[1] for left, right in pairs)
    return {name: flops / each for name, each in seconds.items()}


def large(dtype: torch.dtype, device: torch.device) -> list[tuple[torch.Tensor, torch.Tensor]]:
    size = 8192 if device.type == "cuda" else 2048
    left, right = torch.randn(2, size, size, dtype=dtype, device=device)
    return [(left, right.T)]


def best_rate(dtype: torch.dtype, device: torch.device) -> float:
    """For one large product. A 16-bit one can be widened, so fp32's rate counts for it too."""
    skip = "" if torch_has_kernel(dtype, device) else "torch"
    best = max(rates(large(dtype, device), skip).values())
    widens = dtype != torch.float32 and device.type == "cpu"
    return max(best, best_rate(torch.float32, device)) if widens else best


def report_products(device: torch.device) -> None:
    names, rows = ["varlen", "torch", "oneDNN", "NumPy"], []
    for dtype in (torch.float32, torch.bfloat16):
        count = 2048 if torch_has_kernel(dtype, device) else 256
        layers = []
        for inputs, outputs in WIDTHS:
            shapes = (count, inputs), (outputs, inputs), (count, outputs)
            x, weight, grad = (torch.randn(shape, dtype=dtype) for shape in shapes)
            layers += [(x, weight.T), (grad, weight), (grad.T, x)]
        works = {f"A linear layer's three, {count:,} rows": layers}
        if torch_has_kernel(dtype, device):
            works = {"2,048 cubed": large(dtype, device)} | works
        for work, pairs in works.items():
            found = {name: rate / 1e9 for name, rate in rates(pairs).items()}
            rows.append([work, str(dtype).removeprefix("torch."), *map(found.get, names)])
    report("products", "Matrix products, in GFLOP/s", ["Work", "dtype", *names], rows, device)
