"""varlen.instances on GSM8K, beside torch's DataLoader and AllenNLP.

AllenNLP needs an environment of its own; give its interpreter as --allennlp or ALLENNLP_PYTHON:

    python3.9 -m venv /tmp/allennlp
    /tmp/allennlp/bin/pip install allennlp==2.10.1 'numpy<1.24' 'typing_extensions<4.6'
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from functools import partial

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from benchmarks import instances_workload as workload
from benchmarks.tables import report
from benchmarks.timing import race
from benchmarks.workloads import GPT2, GSM8K, gsm8k_texts
from varlen import instances


def as_batch(ids, mask, types, rows):
    text = {"token_ids": ids, "mask": mask, "type_ids": types}
    return {"text": {"tokens": text}, "steps": torch.tensor([row[2] for row in rows])}


def collate_with_torch(rows):
    ids, types = (pad_sequence([row[k] for row in rows], batch_first=True) for k in (0, 1))
    lengths = torch.tensor([len(row[0]) for row in rows])
    return as_batch(ids, torch.arange(ids.shape[1]) < lengths[:, None], types, rows)


def collate_with_numpy(rows):
    lengths = [len(row[0]) for row in rows]
    ids, types = np.zeros((2, len(rows), max(lengths)), np.int64)
    for at, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        ids[at, :length], types[at, :length] = row[0], row[1]
    mask = np.arange(ids.shape[1]) < np.array(lengths)[:, None]
    return as_batch(*map(torch.from_numpy, (ids, mask, types)), rows)


def run_allennlp(python):
    from huggingface_hub import hf_hub_download

    with tempfile.TemporaryDirectory() as model:  # its transformers predates today's hub
        for name in "config.json", "tokenizer.json", "vocab.json", "merges.txt":
            hf_hub_download(GPT2, name, local_dir=model)
        done = subprocess.run([python, workload.__file__, model, GSM8K], capture_output=True)
    if done.returncode:
        raise SystemExit(f"AllenNLP failed:\n{done.stderr.decode()[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def bench_loading(reader, allennlp):
    times, digests = {0: [], 2: []}, set()
    for workers in [0, 2] * 3:
        loader, *seconds = workload.load(instances, reader, GSM8K, workers)
        times[workers].append(seconds)
        digests.add(workload.digest(loader))
        del loader
    assert len(digests) == 1, "workers changed the batches"
    results = {"varlen": [list(map(statistics.median, zip(*times[n], strict=True))) for n in times]}
    if allennlp:
        assert digests == {allennlp["digest"]}, "AllenNLP's batches differ"
        results["AllenNLP 2.10"] = [allennlp["alone"], allennlp["workers"]]
    rows = [
        [name, stage, alone[at], workers[at], alone[at] / workers[at]]
        for at, stage in enumerate(["read", "read, count, index, first batch"])
        for name, (alone, workers) in results.items()
    ]
    header = ["", "Work", "0 workers, s", "2 workers, s", "Speed-up (limit 2)"]
    report("instances_loading", "Loading GSM8K with a tokenizing reader", header, rows)


def bench_batches(reader, allennlp):
    loader, *_ = workload.load(instances, reader, GSM8K, 2)
    expected, examples = workload.digest(loader), []
    for batch in loader:
        text = batch["text"]["tokens"]
        columns = text["token_ids"], text["type_ids"], text["mask"], batch["steps"].tolist()
        examples += [(i[m], t[m], label) for i, t, m, label in zip(*columns, strict=True)]
    arrays = [(ids.numpy(), types.numpy(), label) for ids, types, label in examples]
    loader.shuffle = True
    loaders = {"varlen": loader}
    peers = ("pad_sequence", examples, collate_with_torch), ("NumPy", arrays, collate_with_numpy)
    for name, data, collate in peers:
        make = partial(DataLoader, data, workload.BATCH_SIZE, collate_fn=collate)
        assert workload.digest(make()) == expected, f"the {name} collator's batches differ"
        for workers in 0, 2:
            peer = make(shuffle=True, num_workers=workers, persistent_workers=workers > 0)
            loaders[f"DataLoader, {name} collator, {workers} workers"] = peer
    size = statistics.mean(
        sum(tensor.nbytes for tensor in batch["text"]["tokens"].values()) for batch in loader
    )
    block = np.empty(int(size), np.uint8)

    def write_only():
        for _ in range(len(loader)):
            block.fill(1)

    contenders = {name: partial(workload.epoch, batches) for name, batches in loaders.items()}
    limit = "Limit: one thread writing a batch's bytes"
    seconds = race(contenders | {limit: write_only}, seconds=0.1)
    if allennlp:
        seconds["AllenNLP 2.10"] = allennlp["epoch"]
    seconds[limit] = seconds.pop(limit)
    rows = [[name, len(loader) / s, s / seconds["varlen"]] for name, s in seconds.items()]
    title = f"Shuffled batches of {workload.BATCH_SIZE} indexed GSM8K instances"
    report("instances_batches", title, ["", "Batches/s", "varlen's speed over it"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--allennlp", default=os.environ.get("ALLENNLP_PYTHON"), metavar="PYTHON")
    python = parser.parse_args().allennlp
    gsm8k_texts()  # skips without the data
    if not python:
        print("AllenNLP is left out; see --help\n")
    allennlp = run_allennlp(python) if python else None
    reader = workload.make_reader(instances, GPT2)
    bench_loading(reader, allennlp)
    bench_batches(reader, allennlp)


if __name__ == "__main__":
    main()
