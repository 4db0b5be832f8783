"""Runs the two trainers' examples, whole and interrupted, in this process or under torchrun."""

import contextlib
import os
import sys
from pathlib import Path

import lightning
import torch
import transformers

from examples import hf_trainer, lightning_trainer

STEPS = 12
EPOCHS = 2


class Crash(Exception):
    pass


class Watch:
    """Notes the samples that reach the model, and crashes when told to."""

    def __init__(self, crash_after=None):
        self.samples = []
        self.crash_after = crash_after

    def attach(self, model):
        model.register_forward_pre_hook(self.note, with_kwargs=True)

    def note(self, module, args, batch):
        pieces = batch["input_ids"][0].split(batch["cu_seq_lens_q"].diff().tolist())
        if (batch["labels"] != -100).any():
            self.samples += [piece.tolist() for piece in pieces]

    def before_step(self, steps_done):
        if steps_done == self.crash_after:
            raise Crash


class TrainerWatch(Watch, transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, model, **kwargs):
        self.attach(model)

    def on_step_begin(self, args, state, control, **kwargs):
        self.before_step(state.global_step)


class LightningWatch(Watch, lightning.Callback):
    def on_train_start(self, trainer, module):
        self.attach(module.model)

    def on_train_batch_start(self, trainer, *_):
        self.before_step(trainer.global_step)


def run(trainer, folder, name, crash_after=None, save_every=1):
    """Returns this rank's samples, and the final weights unless it crashed."""
    world_size = int(os.environ.get("WORLD_SIZE", "1"))
    argv = [folder / "store", folder / "model", folder / trainer / name, "--max-tokens", 64]
    argv += ["--save-every", save_every, "--accumulate", 2 // world_size]
    if trainer == "hf":
        example, watch = hf_trainer, TrainerWatch(crash_after)
        argv += ["--steps", STEPS]
    else:
        example, watch = lightning_trainer, LightningWatch(crash_after)
        argv += ["--epochs", EPOCHS, "--devices", world_size]
    weights = None
    with contextlib.suppress(Crash):
        model = example.main(list(map(str, argv)), [watch])
        weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    return watch.samples, weights


def whole_and_broken(trainer, folder, name):
    """The broken run stops within the first epoch, at its very end, and within the second."""
    legs = [run(trainer, folder, f"{name}-broken", after) for after in (2, 6, 9, None)]
    broken = [sample for samples, _ in legs for sample in samples], legs[-1][1]
    return run(trainer, folder, f"{name}-whole"), broken


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    results = {}
    for trainer in ("hf", "lightning"):
        results[trainer] = whole_and_broken(trainer, folder, "two")
        results[trainer] += (run(trainer, folder, "moved"),)
    torch.save(results, folder / f"rank{os.environ['RANK']}.pt")
