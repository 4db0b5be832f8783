"""LoRA on GSM8K with SmolLM2-135M: `model.lora`, beside TRL and a plain PEFT loop.

All train on the same batches, which are grouped by length as in a whole epoch, and must log the
same losses. Each runs in a process of its own, so that its peak memory is its own.
"""

import json
import multiprocessing
import tempfile
import time
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

import varlen
from benchmarks import objective_peers as peers
from benchmarks import stock_training as stock
from benchmarks.memory import peak_bytes
from benchmarks.products import fair_dtype
from benchmarks.tables import report
from benchmarks.timing import best_device
from benchmarks.workloads import SMOLLM2, gsm8k_ids
from varlen.config import get_dtype
from varlen.train import run

DEVICE = best_device()
ON_GPU = DEVICE.type == "cuda"
DTYPE = fair_dtype(DEVICE)
SAMPLES, STEPS = (128, 24) if ON_GPU else (12, 6)  # The first step is not timed.
LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
LR = 1e-4


def adapted():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=get_dtype(DTYPE))
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(**LORA))


def ours(store: varlen.Store, quantize: str | None = None) -> tuple[list[float], list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        batching = {"batch_size": SAMPLES, "shuffle": False, "share_prefixes": False}
        config = {
            "model": {"name": SMOLLM2, "lora": True, "quantize": quantize},
            "data": {"store": str(store.path), **batching},
            "optimizer": {"lr": LR},
            "schedule": {"name": "constant", "warmup_steps": 0},
            "train": {"out": folder, "dtype": DTYPE},
        }
        metrics = run(config, progress=False).out / "metrics.jsonl"
        lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    return [e["loss"] for e in lines], [e["tokens"] / e["tokens_per_second"] for e in lines]


def plain_loop(store: varlen.Store) -> tuple[list[float], list[float]]:
    learner = stock.StockLearner(adapted(), DEVICE, get_dtype(DTYPE), most_slots=65536)
    losses, seconds = [], []
    for ids in np.arange(len(store)).reshape(STEPS, SAMPLES):
        batch, start = stock.padded(store, ids, DEVICE), time.perf_counter()
        losses.append(learner.step(batch).item())
        seconds.append(time.perf_counter() - start)
    return losses, seconds


def sft_trainer(store: varlen.Store) -> tuple[list[float], list[float]]:
    import datasets
    import trl

    times = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            times.append(-time.perf_counter())

        def on_step_end(self, *_, **__):
            if ON_GPU:
                torch.cuda.synchronize()
            times[-1] += time.perf_counter()

    datasets.disable_progress_bars()
    rows = datasets.Dataset.from_list([{"input_ids": s["input_ids"].tolist()} for s in store])
    with tempfile.TemporaryDirectory() as folder:
        settings = peers.arguments_for(folder, DTYPE, SAMPLES) | {"learning_rate": LR}
        config = trl.SFTConfig(
            **settings, gradient_checkpointing=False, train_sampling_strategy="sequential"
        )
        trainer = trl.SFTTrainer(adapted(), config, train_dataset=rows, callbacks=[Clock()])
        return peers.trained(trainer), times


CONTENDERS = {
    "TRL's `SFTTrainer`": sft_trainer,
    "A plain PEFT loop": plain_loop,
    "varlen": ours,
    "varlen, `quantize: nf4`": lambda store: ours(store, "nf4"),
}


def measure(name: str, path: Path) -> tuple[list[float], float, float]:
    """The losses, tokens a second, and the peak GiB of the device or of the whole process."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    store = varlen.Store(path)
    losses, seconds = CONTENDERS[name](store)
    peak = torch.cuda.max_memory_allocated() if ON_GPU else peak_bytes()
    return losses, store.lengths[SAMPLES:].sum() / sum(seconds[1:]), peak / 2**30


def main() -> None:
    samples = gsm8k_ids(False)
    lengths = np.array([len(ids) for ids in samples])
    batches = stock.typical_batches(lengths, True, SAMPLES, STEPS - 1)
    rows = [{"ids": list(samples[at])} for at in np.concatenate([batches[STEPS // 2], *batches])]
    with tempfile.TemporaryDirectory() as folder:
        store = varlen.prepare(rows, Path(folder, "store"), tokens="ids", quiet=True)
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            work = [(name, store.path) for name in CONTENDERS]
            found = dict(zip(CONTENDERS, pool.starmap(measure, work, chunksize=1), strict=True))
    others = [found[name] for name in CONTENDERS if not name.startswith("varlen")]
    for losses, _, _ in others:
        np.testing.assert_allclose(found["varlen"][0], losses, atol=2e-2)
    _, speed, memory = max(others, key=lambda each: each[1])
    table = [
        [n, rate, rate / speed, peak, f"{peak / memory:.0%}"]
        for n, (_, rate, peak) in found.items()
    ]
    header = ["Trainer", "Tokens/s", "Ratio", "Peak GiB", "Of the faster peer's"]
    title = f"LoRA of rank 16 on GSM8K, SmolLM2-135M in {DTYPE}"
    report(f"lora_{DTYPE}", title, header, table, DEVICE)


if __name__ == "__main__":
    main()
