"""Activations beside torch eager, torch.compile, Liger and a copy of the bytes that they move."""

import argparse
import ctypes
import importlib.util
import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from benchmarks.tables import report
from benchmarks.timing import best_device, copy_of, race
from varlen.activation._table import WORKLOADS, Workload

DEVICE = best_device()
ON_GPU = DEVICE.type == "cuda"
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
COLUMNS = 4096
IN_CACHE, OUT_OF_CACHE = (1 << 21, 1 << 27) if ON_GPU else (1 << 21, 1 << 25)
EXPONENTIAL = ("sigmoid", "tanh", "silu", "gelu", "mish", "elu", "selu", "softplus")
BY_NAME = {each.name: each for each in WORKLOADS}
# The usual arguments, and one other set wherever they are not just bounds.
CHOSEN = [
    each
    for each in WORKLOADS
    if each.is_first
    or "approximate" in each.options
    or each.name in ("elu(alpha=0.3)", "softplus(beta=1.9, threshold=5.0)")
]
GATED = ("swiglu", "geglu", "geglu(approximate=tanh)", "silu_and_mul")

Function = Callable[..., Tensor]


class Case:
    """One workload's tensors, and the passes over them that are timed."""

    def __init__(self, workload: Workload, pool: Tensor, count: int) -> None:
        self.workload = workload
        self.grad = pool[-1, :count].view(-1, COLUMNS)
        self.inputs, start = [], 0
        for shape in map(torch.Size, workload.row.shapes(*self.grad.shape)):
            self.inputs.append(pool.view(-1)[start : start + shape.numel()].view(shape))
            start += shape.numel()
        self.leaves = [each.detach().requires_grad_() for each in self.inputs]
        read = sum(each.nbytes for each in self.inputs)
        forward, backward = read + self.grad.nbytes, 2 * read + self.grad.nbytes
        self.moved = {"forward": forward, "backward": backward, "both": forward + backward}

    def call(self, function: Function, direction: str) -> Callable[[], Sequence[Tensor]]:
        if direction == "forward":
            return lambda: [function(*self.inputs)]
        if direction == "both":
            return lambda: torch.autograd.grad(function(*self.leaves), self.leaves, self.grad)
        value = function(*self.leaves)
        return lambda: torch.autograd.grad(value, self.leaves, self.grad, retain_graph=True)

    def time(
        self, direction: str, peers: dict[str, Function] | None = None, rounds: int = 3
    ) -> dict[str, float]:
        functions = {"varlen": self.workload.function, "torch": self.workload.peer, **(peers or {})}
        calls = {name: self.call(function, direction) for name, function in functions.items()}
        # The first rows of the first result. Peers round several times, or reuse rounded results.
        ours, *theirs = (call()[0][:8].clone() for call in calls.values())
        tolerance = 16 * torch.finfo(ours.dtype).eps
        for other in theirs:
            torch.testing.assert_close(ours, other, rtol=tolerance, atol=tolerance)
        calls["copy"] = copy_for(self.moved[direction])
        return race(calls, DEVICE, rounds=rounds, seconds=0.005)


_copies: dict[int, Callable[[], object]] = {}


def copy_for(moved: int) -> Callable[[], object]:
    if moved not in _copies:
        if len(_copies) > 1:
            del _copies[next(iter(_copies))]
        _copies[moved] = copy_of(moved, DEVICE)
    return _copies[moved]


def pool_of(dtype: torch.dtype, count: int) -> Tensor:
    """Normal values for up to three inputs and a gradient."""
    block = torch.randn(4, 1, min(count, 1 << 21), device=DEVICE).to(dtype)
    return block.expand(4, count // block.shape[2], -1).reshape(4, count)


def power(count: int) -> str:
    return f"2^{count.bit_length() - 1}"


def against_torch(
    key: str, count: int, workloads: Sequence[Workload], dtypes: Sequence[str]
) -> None:
    cells: dict[str, list[str]] = {each.name: [] for each in workloads}
    means = []
    for label in dtypes:
        pool = pool_of(DTYPES[label], count)
        for direction in ("forward", "backward"):
            ratios = []
            for workload in workloads:
                times = Case(workload, pool, count).time(direction)
                ratio = times["torch"] / times["varlen"]
                cells[workload.name].append(f"{ratio:.1f}× {times['copy'] / times['varlen']:.0%}")
                if workload.row.key in EXPONENTIAL:
                    ratios.append(ratio)
            means.append(f"{statistics.geometric_mean(ratios):.1f}×")
    report(
        f"activation-{key}",
        f"Activations on {power(count)} elements: speed as a multiple of torch's, and as % of copy",
        ["", *(f"{label} {way}" for label in dtypes for way in ("forward", "backward"))],
        [*([name, *row] for name, row in cells.items()), ["geometric mean, exponentials", *means]],
        DEVICE,
    )


def liger(name: str) -> dict[str, Function]:
    if not ON_GPU or importlib.util.find_spec("liger_kernel") is None:
        return {}
    from liger_kernel.ops.geglu import LigerGELUMulFunction
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    kernels = {"swiglu": LigerSiLUMulFunction, "geglu(approximate=tanh)": LigerGELUMulFunction}
    return {"Liger": kernels[name].apply} if name in kernels else {}


def against_fused(cases: Sequence[tuple[str, str, int]]) -> None:
    rows = []
    for name, label, count in cases:
        workload, pool = BY_NAME[name], pool_of(DTYPES[label], count)
        torch.compiler.reset()
        peer = workload.peer
        compiled = torch.compile(lambda *inputs, peer=peer: peer(*inputs), dynamic=False)
        # Liger comes last: its backward pass overwrites the inputs.
        times = Case(workload, pool, count).time("both", {"compile": compiled}, 5)
        for other, function in liger(name).items():
            case = Case(workload, pool_of(DTYPES[label], count), count)
            times[other] = case.time("both", {other: function}, 5)[other]
        columns = [times.get(each) for each in ("varlen", "torch", "compile", "Liger", "copy")]
        share = f"{times['copy'] / times['varlen']:.0%}"
        rows.append([name, label, power(count), *(t and t * 1e3 for t in columns), share])
    report(
        "activation-fused",
        "Activations, forward + backward, in ms",
        ["", "dtype", "elements", "varlen", "torch", "torch.compile", "Liger", "copy", "% of copy"],
        rows,
        DEVICE,
    )


def small_calls() -> None:
    rows = []
    for workload in CHOSEN:
        if workload.is_first:
            inputs = [torch.randn(shape, device=DEVICE) for shape in workload.row.shapes(4, 16)]
            options, row = workload.options, workload.row
            calls = {
                name: lambda f=function, inputs=inputs, options=options: f(*inputs, **options)
                for name, function in (("varlen", row.function), ("torch", row.peer))
            }
            ours, theirs = race(calls, DEVICE, rounds=15, seconds=0.004).values()
            rows.append([workload.name, ours * 1e6, theirs * 1e6, ours / theirs])
    title = "Activations on 64 elements with no gradient, µs a call"
    report("activation-calls", title, ["", "varlen", "torch", "ratio"], rows, DEVICE)


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks, as CUDA's allocator does, or we would time page faults."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, 2**31 - 1)


def fused_cases() -> list[tuple[str, str, int]]:
    if ON_GPU:
        gated = [(name, "bf16") for name in GATED] + [("swiglu", "fp16"), ("swiglu", "fp32")]
        cases = [(*each, OUT_OF_CACHE) for each in [*gated, ("silu", "bf16"), ("gelu", "bf16")]]
        return [*cases, ("swiglu", "bf16", IN_CACHE)]
    cases = [("swiglu", "bf16"), ("swiglu", "fp32"), ("gelu", "bf16")]
    return [*((*each, IN_CACHE) for each in cases), ("swiglu", "bf16", OUT_OF_CACHE)]


def out_of_cache() -> None:
    if ON_GPU:
        against_torch("large", OUT_OF_CACHE, CHOSEN, list(DTYPES))
    else:  # The rest would only repeat these, for minutes.
        names = ("relu", "hardswish", "sigmoid", "silu", "gelu", "softplus", "swiglu", "geglu")
        against_torch("large", OUT_OF_CACHE, [BY_NAME[name] for name in names], list(DTYPES))


PARTS = {
    "calls": small_calls,
    "in-cache": lambda: against_torch("small", IN_CACHE, CHOSEN, list(DTYPES)),
    "out-of-cache": out_of_cache,
    "fused": lambda: against_fused(fused_cases()),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    chosen = parser.parse_args().only
    keep_freed_memory()
    for part in chosen:
        PARTS[part]()
