"""Fine-tunes a causal language model on flat batches under Lightning.

    python examples/lightning_trainer.py train.store HuggingFaceTB/SmolLM2-135M-Instruct runs/lit
    python examples/lightning_trainer.py ... --devices 2

The same command again resumes from the newest checkpoint: Lightning saves the loader's state.
The number of devices may change, if devices × --accumulate stays the same.
"""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import AutoModelForCausalLM

import varlen


class LanguageModel(lightning.LightningModule):
    def __init__(self, model, loader):
        super().__init__()
        self.model = varlen.patch(model).train()
        self.loader = loader

    def train_dataloader(self):
        # The loader finds its rank by itself, and Lightning adds no sampler to it.
        self.loader.set_epoch(self.current_epoch)
        return self.loader

    def on_train_start(self):
        # Lightning 2.6 ends an epoch by its own count of batches. After a resume that count may be
        # of another number of devices, or of the epoch before, and samples would be skipped.
        loop = self.trainer.fit_loop
        if not loop.restarted_mid_epoch:
            return
        batches = loop.epoch_loop.batch_progress
        updates = loop.epoch_loop.automatic_optimization.optim_progress
        if batches.is_last_batch:
            loop.reset_restart_stage()  # Else the next epoch never counts as begun.
            updates.reset_on_run()
        done = updates.optimizer.step.current.completed * self.trainer.accumulate_grad_batches
        batches.increment_by(done - batches.current.ready, is_last_batch=False)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        # On GPUs, DistributedDataParallel rebuilds the dict, which drops its attributes.
        self.ends_step = batch.ends_step
        return {**batch, "num_items_in_batch": max(batch.step_loss_tokens, 1)}

    def training_step(self, batch):
        # The model gives this batch's part of the step's mean loss. Lightning averages over a
        # step's batches, so multiply to make that a sum.
        loss = self.model(**batch).loss * self.loader.batches_per_step
        self.log("loss", loss, prog_bar=True, batch_size=1)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


class StepCheckpoint(ModelCheckpoint):
    def on_train_batch_end(self, trainer, module, *args):
        # Lightning would save again after a resumed run's first batch, without its gradients.
        if module.ends_step:
            super().on_train_batch_end(trainer, module, *args)


def main(argv=None, callbacks=()):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("store")
    parser.add_argument("model")
    parser.add_argument("out")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--save-every", type=int, default=100)
    parser.add_argument("--max-tokens", type=int, default=4096)
    parser.add_argument("--accumulate", type=int, default=1, help="batches a step on each rank")
    parser.add_argument("--devices", type=int, default=1)
    options = parser.parse_args(argv)

    checkpoints = StepCheckpoint(
        options.out, "newest", every_n_train_steps=options.save_every, enable_version_counter=False
    )
    trainer = lightning.Trainer(
        devices=options.devices,
        max_epochs=options.epochs,
        accumulate_grad_batches=options.accumulate,
        # An epoch may have a batch more or less than the last, so Lightning must ask again.
        reload_dataloaders_every_n_epochs=1,
        precision="bf16-mixed" if torch.cuda.is_available() else "32-true",
        callbacks=[checkpoints, *callbacks],
        logger=False,
    )
    loader = varlen.Loader(
        options.store,
        max_tokens=options.max_tokens,
        batches_per_step=trainer.world_size * options.accumulate,
    )
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    newest = Path(options.out, "newest.ckpt")
    trainer.fit(LanguageModel(model, loader), ckpt_path=newest if newest.exists() else None)
    if trainer.is_global_zero:
        model.save_pretrained(Path(options.out, "final"))
    return model


if __name__ == "__main__":
    main()
