"""Whole training steps: varlen's trainer beside stock `transformers` on the same model.

Each contender runs in a process of its own, so that peak memory is its own and Liger's changes to
`transformers` reach nobody else.
"""

import argparse
import gc
import importlib.util
import itertools
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import varlen
from benchmarks import stock_training as stock
from benchmarks.llamas import SHAPES, Shape
from benchmarks.memory import peak_bytes
from benchmarks.products import best_rate, report_products, torch_has_kernel
from benchmarks.tables import report
from benchmarks.timing import best_device
from benchmarks.workloads import gsm8k_ids, long_tail_lengths
from varlen.config import get_dtype
from varlen.train.learner import Learner
from varlen.train.sections import OptimizerSection, TrainSection
from varlen.train.steps import steps_of
from varlen.train.world import World

OURS = "varlen"
GRAPHED = "varlen, cuda_graphs"
RANDOM = "padded, random order"
GROUPED = "padded, grouped by length"
FLAT = "flat, sdpa"
FLEX = "flat, flex_attention"
LIGER = "grouped by length, with Liger"


@dataclass(frozen=True)
class Run:
    shape: Shape
    dtype: str
    samples: int  # a step
    steps: int


def build_model(shape: Shape, contender: str, device: torch.device):
    if contender == LIGER:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    torch.manual_seed(0)
    with device:
        attention = "flex_attention" if contender == FLEX else "sdpa"
        return AutoModelForCausalLM.from_config(shape.config(), attn_implementation=attention)


def make_stores(folder: Path, vocabulary: int, names: list[str], offline: bool) -> dict[str, Path]:
    rng = np.random.default_rng(0)
    workloads = {
        "GSM8K": gsm8k_ids(offline),
        "long tail": [rng.zipf(1.2, length) for length in long_tail_lengths(6400)],
    }
    workloads = {name: workloads[name] for name in names}
    for name, samples in workloads.items():
        rows = ({"ids": (np.asarray(ids) % vocabulary).tolist()} for ids in samples)
        varlen.prepare(rows, folder / name, tokens="ids", quiet=True)
    return {name: folder / name for name in workloads}


def measure(setup: Run, contender: str, paths: dict[str, Path]) -> dict[str, dict]:
    """For each workload: the fresh model's loss in fp32, tokens a second, fill and peak memory."""
    if contender == FLAT:  # its mask over a row of 20,000 tokens takes minutes a step on a CPU
        paths = {"GSM8K": paths["GSM8K"]}
    return {name: measure_one(setup, contender, path) for name, path in paths.items()}


def measure_one(setup: Run, contender: str, path: Path) -> dict:
    gc.collect()
    torch.cuda.empty_cache()
    device, store = best_device(), varlen.Store(path)
    lengths, steps, dtype = store.lengths, setup.steps, get_dtype(setup.dtype)
    budget = -(-int(lengths.mean() * setup.samples) // 128) * 128
    loader = varlen.Loader(store, max_tokens=budget, device=device)
    batches = [batch.sample_ids.numpy() for batch in itertools.islice(loader, steps)]
    model = build_model(setup.shape, contender, device)
    probe = np.argsort(lengths)[len(lengths) // 4 :: 400][:4]
    with torch.no_grad():
        exact = model(**stock.padded(store, probe, device), use_cache=False).loss.item()

    if contender in (OURS, GRAPHED):
        train = TrainSection(dtype=setup.dtype, cuda_graphs=contender == GRAPHED)
        learner = Learner(model, "causal_lm", OptimizerSection(), train, World(device))
        learner.feed(loader)
        slots = sum(int(lengths[ids].sum()) for ids in batches)

        def run(count: int) -> None:
            loader.set_epoch(0)
            for number, step in enumerate(itertools.islice(steps_of(loader), count), start=1):
                learner.step(number, step)
    else:
        learner = stock.StockLearner(model, device, dtype, most_slots=32768)
        if contender not in (FLAT, FLEX):
            batches = stock.typical_batches(lengths, contender != RANDOM, setup.samples, steps)
        collate = stock.flat if contender in (FLAT, FLEX) else stock.padded
        ready = [collate(store, ids, device) for ids in batches]
        slots = sum(batch["labels"].numel() for batch in ready)

        def run(count: int) -> None:
            for batch in ready[:count]:
                learner.step(batch)

    with torch.no_grad():
        collate = stock.flat if contender in (OURS, GRAPHED, FLAT, FLEX) else stock.padded
        loss = model(**collate(store, probe, device), use_cache=False).loss.item()
    torch.testing.assert_close(loss, exact, rtol=1e-5 if setup.dtype == "fp32" else 2e-3, atol=0)
    seconds, peak = timed(run, steps, device)
    tokens = sum(int(lengths[ids].sum()) for ids in batches)
    return {"loss": exact, "speed": tokens / seconds, "fill": tokens / slots, "peak": peak}


def timed(run, steps: int, device: torch.device) -> tuple[float, float]:
    """Seconds for the steps, and the peak GiB. A GPU first sees every shape, and a CPU one step."""
    on_gpu = device.type == "cuda"
    run(steps if on_gpu else 1)
    if on_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak resident size
    start = time.perf_counter()
    run(steps)
    if on_gpu:
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        # What a graph allocates while it replays counts as free, but nothing else can use it.
        pools = [each for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"])]
        held = sum(each["total_size"] - each["allocated_size"] for each in pools)
        return seconds, (torch.cuda.max_memory_allocated() + held) / 2**30
    seconds = time.perf_counter() - start
    return seconds, peak_bytes() / 2**30


def compare(name: str, setup: Run, contenders: list[str], paths: dict[str, Path]) -> None:
    device, results = best_device(), {}
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.stock_training", "varlen.train.learner"])

    def alone(function, *arguments):
        with ProcessPoolExecutor(1, context) as pool:
            return pool.submit(function, *arguments).result()

    # A shared machine's speed drifts, so the limit is the higher one from before and after.
    rate = alone(best_rate, get_dtype(setup.dtype), device)
    for contender in contenders:
        results[contender] = alone(measure, setup, contender, paths)
        if contender == OURS:
            rate = max(rate, alone(best_rate, get_dtype(setup.dtype), device))
    limit, rows = rate / setup.shape.flops_a_token, []
    for workload, contender in itertools.product(paths, results):
        ours, theirs = results[OURS][workload], results[contender].get(workload)
        if theirs is not None:
            torch.testing.assert_close(ours["loss"], theirs["loss"], rtol=1e-4, atol=0)
            speed = theirs["speed"]
            figures = [
                ours["speed"] / speed,
                f"{speed / limit:.0%}",
                theirs["fill"],
                theirs["peak"],
            ]
            rows.append([workload, contender, speed, *figures])
    rows.append(["", f"the limit, at {rate / 1e9:,.0f} GFLOP/s", limit, *[None] * 4])
    header = ["Workload", "Set-up", "Real tokens/s", "varlen is ×", "Of the limit", "Fill"]
    title = f"Training a {name} Llama in {setup.dtype}, {setup.samples} samples a step"
    report(f"train_{name}_{setup.dtype}", title, [*header, "Peak GiB"], rows, device)


def main() -> None:
    device = best_device()
    on_gpu = device.type == "cuda"
    everyone = [OURS, GRAPHED, RANDOM, GROUPED, FLAT, FLEX, LIGER]
    parser = argparse.ArgumentParser(description=__doc__)
    models = ["135M", "1B"] if on_gpu else ["5M", "135M"]
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=models)
    parser.add_argument("--dtypes", nargs="+", choices=["fp32", "bf16"])
    parser.add_argument("--contenders", nargs="+", choices=everyone)
    parser.add_argument("--steps", type=int, default=6 if on_gpu else 3)
    options = parser.parse_args()

    for name in options.models:
        # SmolLM2's shape takes a CPU seconds a step: it gets 2,048 tokens, and the best peer alone.
        slow = not on_gpu and name != "5M"
        workloads = ["GSM8K"] if slow else ["GSM8K", "long tail"]
        usual = everyone if on_gpu else [GROUPED] if slow else [RANDOM, GROUPED, FLAT]
        if slow:
            report_products(device)
        with tempfile.TemporaryDirectory() as folder:
            paths = make_stores(Path(folder), SHAPES[name].vocabulary, workloads, offline=on_gpu)
            for dtype in options.dtypes or ["fp32"] * (not on_gpu) + ["bf16"] * (on_gpu or slow):
                peers = usual if torch_has_kernel(get_dtype(dtype), device) else []
                contenders = list(dict.fromkeys([OURS, *(options.contenders or peers)]))
                if LIGER in contenders and importlib.util.find_spec("liger_kernel") is None:
                    print("skipped: Liger, since liger-kernel is not installed")
                    contenders.remove(LIGER)
                setup = Run(SHAPES[name], dtype, 11 if slow else 64, options.steps)
                compare(name, setup, contenders, paths)


if __name__ == "__main__":
    main()
