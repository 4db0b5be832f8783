"""Whole training steps: varlen's trainer beside stock `transformers` on the same model.

Each contender runs in a process of its own, so that peak memory is its own and Liger's changes to
`transformers` reach nobody else.
"""

import argparse
import gc
import itertools
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import varlen
from benchmarks import stock_training as stock
from benchmarks.llamas import SHAPES, Shape
from benchmarks.tables import report
from benchmarks.timing import best_device, race
from benchmarks.workloads import GPT2, gsm8k_texts, long_tail_lengths
from varlen.train.learner import Learner, steps_of
from varlen.train.sections import OptimizerSection, TrainSection
from varlen.train.world import World

OURS = "varlen"
GRAPHED = "varlen, cuda_graphs"
RANDOM = "padded, random order"
GROUPED = "padded, grouped by length"
FLAT = "flat, sdpa"
FLEX = "flat, flex_attention"
LIGER = "grouped by length, with Liger"


def build_model(shape: Shape, contender: str, device: torch.device):
    if contender == LIGER:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    torch.manual_seed(0)
    with device:
        attention = "flex_attention" if contender == FLEX else "sdpa"
        return AutoModelForCausalLM.from_config(shape.config(), attn_implementation=attention)


def make_stores(folder: Path, vocabulary: int) -> dict[str, Path]:
    rng = np.random.default_rng(0)
    workloads = {
        "GSM8K": AutoTokenizer.from_pretrained(GPT2)(gsm8k_texts()).input_ids,
        "long tail": [rng.zipf(1.2, length) for length in long_tail_lengths(6400)],
    }
    for name, samples in workloads.items():
        rows = ({"ids": (np.asarray(ids) % vocabulary).tolist()} for ids in samples)
        varlen.prepare(rows, folder / name, tokens="ids", quiet=True)
    return {name: folder / name for name in workloads}


def measure(shape: Shape, contender: str, paths: dict[str, Path], steps: int) -> dict[str, dict]:
    """For each workload: the first batch's loss, tokens a second, fill and peak memory."""
    if contender == FLAT:  # its mask over a row of 20,000 tokens takes minutes a step on a CPU
        paths = {"GSM8K": paths["GSM8K"]}
    return {name: measure_one(shape, contender, path, steps) for name, path in paths.items()}


def measure_one(shape: Shape, contender: str, path: Path, steps: int) -> dict:
    gc.collect()
    torch.cuda.empty_cache()
    device, store = best_device(), varlen.Store(path)
    lengths = store.lengths
    budget = -(-int(lengths.mean() * stock.SAMPLES_A_BATCH) // 128) * 128
    loader = varlen.Loader(store, max_tokens=budget, device=device)
    batches = [batch.sample_ids.numpy() for batch in itertools.islice(loader, steps)]
    model = build_model(shape, contender, device)
    probe = np.argsort(lengths)[len(lengths) // 4 :: 400][:8]

    if contender in (OURS, GRAPHED):
        train = TrainSection(cuda_graphs=contender == GRAPHED)
        learner = Learner(model, "causal_lm", OptimizerSection(), train, World(device))
        learner.feed(loader)
        slots = sum(int(lengths[ids].sum()) for ids in batches)

        def run(count: int) -> None:
            loader.set_epoch(0)
            for number, step in enumerate(itertools.islice(steps_of(loader), count), start=1):
                learner.step(number, step)
    else:
        learner = stock.StockLearner(model, device, most_slots=32768)
        if contender not in (FLAT, FLEX):
            batches = stock.typical_batches(lengths, contender != RANDOM, steps)
        collate = stock.flat if contender in (FLAT, FLEX) else stock.padded
        ready = [collate(store, ids, device) for ids in batches]
        slots = sum(batch["labels"].numel() for batch in ready)

        def run(count: int) -> None:
            for batch in ready[:count]:
                learner.step(batch)

    with torch.no_grad():
        collate = stock.flat if contender in (OURS, GRAPHED, FLAT, FLEX) else stock.padded
        loss = model(**collate(store, probe, device), use_cache=False).loss.item()
    seconds, peak = timed(run, steps, device)
    tokens = sum(int(lengths[ids].sum()) for ids in batches)
    return {"loss": loss, "speed": tokens / seconds, "fill": tokens / slots, "peak": peak}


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
    status = Path("/proc/self/status").read_text()
    return seconds, int(status.split("VmHWM:")[1].split()[0]) / 2**20


def matmul_rate(device: torch.device) -> float:
    size, dtype = (8192, torch.bfloat16) if device.type == "cuda" else (1536, torch.float32)
    square = torch.randn(size, size, dtype=dtype, device=device)
    return 2 * size**3 / race({"product": lambda: square @ square}, device)["product"]


def main() -> None:
    device = best_device()
    on_gpu = device.type == "cuda"
    contenders = [OURS, GRAPHED, RANDOM, GROUPED, FLAT, FLEX, LIGER]
    usual = contenders if on_gpu else [OURS, RANDOM, GROUPED, FLAT]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="+", choices=SHAPES, default=["135M", "1B"] if on_gpu else ["5M"]
    )
    parser.add_argument("--contenders", nargs="+", choices=contenders, default=usual)
    parser.add_argument("--steps", type=int, default=6 if on_gpu else 2)
    options = parser.parse_args()

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.stock_training", "varlen.train.learner"])
    for name in options.models:
        shape, results = SHAPES[name], {}
        with tempfile.TemporaryDirectory() as folder:
            paths = make_stores(Path(folder), shape.vocabulary)
            for contender in options.contenders:
                with ProcessPoolExecutor(1, context) as pool:
                    results[contender] = pool.submit(
                        measure, shape, contender, paths, options.steps
                    ).result()
        rows = []
        for workload, contender in itertools.product(paths, results):
            ours, theirs = results[OURS][workload], results[contender].get(workload)
            if theirs is None:
                continue
            torch.testing.assert_close(
                ours["loss"], theirs["loss"], rtol=2e-3 if on_gpu else 1e-5, atol=0
            )
            ratio = ours["speed"] / theirs["speed"]
            rows.append(
                [workload, contender, theirs["speed"], ratio, theirs["fill"], theirs["peak"]]
            )
        rows.append(
            [
                "",
                "limit: the matrix products alone",
                matmul_rate(device) / shape.flops_a_token,
                *[None] * 3,
            ]
        )
        header = ["Workload", "Set-up", "Real tokens/s", "varlen is ×", "Fill", "Peak GiB"]
        title = f"Training a {name} Llama in {'bf16' if on_gpu else 'fp32'}, 64 samples a step"
        report(f"train_{name}", title, header, rows, device)


if __name__ == "__main__":
    main()
