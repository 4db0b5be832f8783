"""The share of a training step that goes to getting its batch onto the GPU."""

import itertools
import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import varlen
from benchmarks import loader_peers as peers
from benchmarks.tables import report

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WARM_UP, STEPS = 5, 80


def waiting(corpus, device, max_tokens=16384, steps=STEPS, **sizes):
    store = corpus.store
    config = AutoConfig.from_pretrained(MODEL, vocab_size=-(-store.vocab_size // 64) * 64, **sizes)
    with device:
        model = varlen.patch(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    synchronize = torch.get_device_module(device).synchronize

    def moved(loader):
        for batch in loader:
            yield {
                key: value.to(device, non_blocking=True) if torch.is_tensor(value) else value
                for key, value in batch.items()
            }

    def train(epoch):
        """The GPU is idle while a batch is fetched, so nothing can hide the wait."""
        batches = itertools.chain.from_iterable(epoch() for _ in itertools.count())
        waited = total = 0.0
        for step in range(-WARM_UP, steps):
            start = time.perf_counter()
            batch = next(batches)
            synchronize()
            arrived = time.perf_counter()
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            synchronize()
            if step >= 0:
                waited += arrived - start
                total += time.perf_counter() - start
        return [1e3 * total / steps, 1e3 * waited / steps, 100 * waited / total]

    ours = varlen.Loader(store, max_tokens=max_tokens, device=device)
    at_hand = list(ours)
    batch_size = max_tokens * len(store) // store.num_tokens
    theirs = peers.flattening(corpus, batch_size, workers=2, pin_memory=device.type == "cuda")
    rows = [
        ["varlen", *train(lambda: ours)],
        ["datasets + DataCollatorWithFlattening, 2 workers, pinned", *train(lambda: moved(theirs))],
        ["Limit: batches already on the GPU", *train(lambda: at_hand)],
    ]
    report(
        "loader-waiting",
        f"Waiting for data: SmolLM2-135M's shape in bf16 on GSM8K, {max_tokens:,} tokens a step",
        ["", "Step, ms", "Wait, ms", "Wait, % of the step"],
        rows,
        device,
    )
