"""TRL's trainers with `varlen.patch(model, unpad=True)`, beside the same script without it."""

import argparse
import tempfile
import time
from collections.abc import Callable

import datasets
import numpy as np
import torch
import transformers
import trl

import varlen
from benchmarks.products import fair_dtype
from benchmarks.shared_workloads import DATA, present, shared_workloads
from benchmarks.tables import report
from benchmarks.timing import best_device
from benchmarks.workloads import SMOLLM2, gsm8k_texts
from examples import make_files

DEVICE = best_device()
ON_GPU = DEVICE.type == "cuda"
SCALE = 4 if ON_GPU else 1  # of the batches
TOLERANCE = {"fp32": 1e-3, "bf16": 5e-2}  # relative
# TRL's default is bf16. A DPO loss is made of differences between long sums, and in 8 bits those
# are too rough to show that two runs agree.
DTYPES = {"sft": fair_dtype(DEVICE), "dpo": "fp32", "grpo": fair_dtype(DEVICE)}
# GRPO's loss on fresh rollouts does not depend on the model, so more than the loss is compared.
COMPARED = ("loss", "grad_norm", "entropy")


def sft(model, settings: dict, steps: int) -> transformers.Trainer:
    size = 8 * SCALE
    rows = datasets.Dataset.from_dict({"text": gsm8k_texts()[: size * steps]})
    config = trl.SFTConfig(**settings, per_device_train_batch_size=size)
    return trl.SFTTrainer(model, config, train_dataset=rows)


def dpo(model, settings: dict, steps: int) -> transformers.Trainer:
    size = 4 * SCALE
    pairs = make_files.pairs(DATA)[: size * steps]
    rows = datasets.Dataset.from_list([row | {"prompt": row["prompt"] + "\n"} for row in pairs])
    config = trl.DPOConfig(**settings, per_device_train_batch_size=size)
    return trl.DPOTrainer(model, args=config, train_dataset=rows)


def grpo(model, settings: dict, steps: int, groups: list[dict]) -> transformers.Trainer:
    """The rollouts are a problem's four stored solutions, so a step is the update alone."""

    def rollouts(prompts: list[str], _) -> dict:
        taken = [(groups[int(prompt)], at % 4) for at, prompt in enumerate(prompts)]
        cut = [(row["input_ids"][k], row["loss_mask"][k].index(1)) for row, k in taken]
        return {
            "prompt_ids": [ids[:start] for ids, start in cut],
            "completion_ids": [ids[start:] for ids, start in cut],
            "logprobs": None,
        }

    def brevity(completion_ids: list[list[int]], **_) -> list[float]:
        return [-len(ids) / 100 for ids in completion_ids]

    rows = datasets.Dataset.from_dict(
        {"prompt": list(map(str, range(len(groups))))[: SCALE * steps]}
    )
    config = trl.GRPOConfig(**settings, per_device_train_batch_size=4 * SCALE, num_generations=4)
    return trl.GRPOTrainer(model, brevity, config, train_dataset=rows, rollout_func=rollouts)


class Clock(transformers.TrainerCallback):
    """The seconds within steps: passes, the reference's too, and the optimizer."""

    seconds = 0.0

    def on_step_begin(self, *_, **__) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, _, state, *__, **___) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        if state.global_step > 1 or not ON_GPU:  # a GPU's first step loads its kernels
            self.seconds += time.perf_counter() - self.start


def run(
    make: Callable, options, dtype: str, one_line: bool, **changes
) -> tuple[float, list[list[float]]]:
    """Seconds a step, and each step's logs. All that is not set here is TRL's default."""
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    if one_line:
        varlen.patch(model, unpad=True)
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "max_steps": options.steps,
            "bf16": dtype == "bf16",
            "use_cpu": not ON_GPU,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        trainer, clock = make(model, settings | changes, options.steps), Clock()
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(clock)
        trainer.train()
    logs = [[log[name] for name in COMPARED] for log in trainer.state.log_history[: options.steps]]
    return clock.seconds / (options.steps - ON_GPU), logs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=["sft", "dpo", "grpo"])
    parser.add_argument("--dtype", choices=TOLERANCE, help="for all parts")
    parser.add_argument("--steps", type=int, default=11 if ON_GPU else 2)
    parser.add_argument("--model", default=SMOLLM2, help="one with SmolLM2's tokenizer")
    options = parser.parse_args()
    present("gsm8k")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    groups = shared_workloads()["Few-shot groups"]
    parts = {
        "sft": ("`SFTTrainer`, GSM8K", sft),
        "dpo": ("`DPOTrainer`, Pairs", dpo),
        "grpo": ("`GRPOTrainer`'s update, Few-shot groups", lambda *given: grpo(*given, groups)),
    }
    table = []
    for part in options.parts:
        (name, make), dtype = parts[part], options.dtype or DTYPES[part]
        ours, logs = run(make, options, dtype, True)
        row = [name, dtype, ours]
        # By default TRL pads to a multiple of 128, for the sake of a GPU's kernels.
        for changes in ({}, {"pad_to_multiple_of": None}):
            theirs, expected = run(make, options, dtype, False, **changes)
            print(f"{name} {changes}: {ours:.1f} s, {logs}; without, {theirs:.1f} s, {expected}")
            np.testing.assert_allclose(logs, expected, TOLERANCE[dtype], 1e-5, err_msg=name)
            row += [theirs, theirs / ours]
        table.append(row)
    header = [
        "Trainer",
        "dtype",
        "With the line",
        "Without",
        "Ratio",
        "Padded to the longest",
        "Ratio",
    ]
    title = f"Seconds a step, {options.model.rpartition('/')[2]}"
    report("one-line", title, header, table, DEVICE)


if __name__ == "__main__":
    main()
