"""The share of a training step in which the GPU waits for its batch."""

import itertools
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import varlen
from benchmarks import loader_peers as peers
from benchmarks.tables import report
from benchmarks.timing import best_device
from benchmarks.workloads import GPT2, gsm8k_texts

SMOLLM2_135M = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
WARM_UP, FEW_STEPS = 2, 8


def mark(device):
    """The moment at which the device has done all that is queued so far."""
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def milliseconds(start, end):
    return 1e3 * (end - start) if isinstance(start, float) else start.elapsed_time(end)


def endless(epoch):
    return itertools.chain.from_iterable(epoch() for _ in itertools.count())


def waiting(corpus, device, max_tokens=16384, sizes=SMOLLM2_135M, most_steps=1000):
    store = corpus.store
    batch_size = max_tokens * len(store) // store.num_tokens
    theirs = peers.flattening(corpus, batch_size, workers=2, pin_memory=device.type == "cuda")
    ours = varlen.Loader(store, max_tokens=max_tokens, device=device)
    at_hand = list(ours)

    config = LlamaConfig(vocab_size=-(-store.vocab_size // 64) * 64, use_cache=False, **sizes)
    with device:
        model = varlen.patch(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def moved():
        for batch in theirs:
            yield {
                key: value.to(device, non_blocking=True) if torch.is_tensor(value) else value
                for key, value in batch.items()
            }

    def train(batches, steps, reads_loss):
        """Reading the loss drains the GPU's queue, so that nothing can hide the next fetch."""
        marks = []
        for _ in range(WARM_UP + min(steps, most_steps)):
            asked = mark(device)
            batch = next(batches)
            marks.append((asked, mark(device)))
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if reads_loss:
                loss.item()
        end = mark(device)
        assert loss.isfinite().item()
        marks = marks[WARM_UP:]
        waited, total = sum(milliseconds(*pair) for pair in marks), milliseconds(marks[0][0], end)
        return total / len(marks), 1e3 * waited / len(marks), 100 * waited / total

    # varlen is timed over a whole epoch, so that the planning of the next one counts.
    contenders = {
        "Limit: batches already on the GPU": (lambda: at_hand, FEW_STEPS),
        "varlen": (lambda: ours, len(ours)),
        "datasets + DataCollatorWithFlattening, 2 workers, pinned": (moved, FEW_STEPS),
    }
    rows = []
    for name, (epoch, steps) in contenders.items():
        batches = endless(epoch)
        rows.append([name, *train(batches, steps, True), train(batches, FEW_STEPS, False)[2]])
    report(
        "loader-waiting",
        f"Waiting for data: SmolLM2-135M's shape in bf16 on GSM8K, {max_tokens:,} tokens a step",
        ["", "Step, ms", "Wait, µs", "Wait, %", "Wait, %, if the loop never reads the loss"],
        rows[1:] + rows[:1],
        device,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        texts = [{"text": text} for text in gsm8k_texts()]
        gsm8k = varlen.prepare(texts, Path(folder, "gsm8k"), tokenizer=GPT2, text="text")
        waiting(peers.Corpus(gsm8k), best_device())
