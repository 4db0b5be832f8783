"""Fine-tunes a causal language model on flat batches under Hugging Face's Trainer.

    python examples/hf_trainer.py train.store HuggingFaceTB/SmolLM2-135M-Instruct runs/hf
    torchrun --nproc-per-node 2 examples/hf_trainer.py ...

The same command again resumes from the newest checkpoint. The number of processes may change, if
processes × --accumulate stays the same.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import varlen

STATE = "varlen_loader.json"


class SaveLoader(TrainerCallback):
    def __init__(self, loader):
        self.loader = loader

    def on_step_end(self, args, state, control, **kwargs):
        """Writes before the Trainer does, so that no checkpoint is ever without the state."""
        if control.should_save and state.is_world_process_zero:
            folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / STATE).write_text(json.dumps(self.loader.state_dict()))


class VarlenTrainer(Trainer):
    """Needs `max_steps`, and `ignore_data_skip=True`: the loader resumes by itself."""

    def __init__(self, loader, **kwargs):
        super().__init__(**kwargs)
        self.loader = loader
        self.add_callback(SaveLoader(loader))

    def get_train_dataloader(self):
        # The loader deals the batches out to the ranks, so it must not go through
        # accelerator.prepare. And since the Trainer would take the first epoch's length for every
        # epoch's, it gets one endless stream.
        while True:
            yield from self.loader

    def train(self, resume_from_checkpoint=None):
        if resume_from_checkpoint:
            self.loader.load_state_dict(json.loads(Path(resume_from_checkpoint, STATE).read_text()))
        return super().train(resume_from_checkpoint)


def main(argv=None, callbacks=()):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("store")
    parser.add_argument("model")
    parser.add_argument("out")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--save-every", type=int, default=100)
    parser.add_argument("--max-tokens", type=int, default=4096)
    parser.add_argument("--accumulate", type=int, default=1, help="batches a step on each rank")
    options = parser.parse_args(argv)

    on_gpu = torch.cuda.is_available()
    args = TrainingArguments(
        options.out,
        max_steps=options.steps,
        save_steps=options.save_every,
        gradient_accumulation_steps=options.accumulate,
        ignore_data_skip=True,
        use_cpu=not on_gpu,
        bf16=on_gpu,
        report_to="none",
    )
    if args.n_gpu > 1:
        parser.error("use torchrun for several GPUs: DataParallel cannot split a flat batch")
    loader = varlen.Loader(
        options.store,
        max_tokens=options.max_tokens,
        batches_per_step=args.world_size * options.accumulate,
        device=args.device,
    )
    model = varlen.patch(AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32))
    trainer = VarlenTrainer(loader, model=model, args=args, callbacks=list(callbacks))
    Path(options.out).mkdir(parents=True, exist_ok=True)  # The Trainer does so on rank 0 alone.
    trainer.train(get_last_checkpoint(options.out))
    trainer.save_model()
    return model


if __name__ == "__main__":
    main()
