"""Small stores, and ways to read a loader's batches back as plain lists."""

import itertools

import numpy as np
import pyarrow as pa

import varlen

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = [f"w{k}" for k in range(200)]


def scrambled(count, low, high):
    """Values in [low, high] that no library's generator can change."""
    x = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    return (x >> np.uint64(33)).astype(np.int64) % (high - low + 1) + low


def token_store(path, lengths, prompts=None):
    """Ids from 1 to 250. The first `prompts[i]` tokens of sample i carry no loss."""
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    ids = (np.arange(offsets[-1], dtype=np.int32) * 7 % 250 + 1).astype(np.int32)
    columns = {"input_ids": ids}
    if prompts is not None:
        positions = np.arange(len(ids)) - np.repeat(offsets[:-1], lengths)
        columns["labels"] = np.where(positions < np.repeat(prompts, lengths), -100, ids)
    lists = {name: pa.LargeListArray.from_arrays(offsets, flat) for name, flat in columns.items()}
    return varlen.prepare(pa.table(lists), path, tokens="input_ids")


def word_tokenizer(folder):
    """A BERT tokenizer of 200 words, saved in `folder`."""
    from transformers import BertTokenizer

    tokenizer = BertTokenizer(vocab={word: k for k, word in enumerate(SPECIAL + WORDS)})
    tokenizer.save_pretrained(folder)
    return tokenizer


def sentences(count, longest, seed=0):
    picks = scrambled((seed + count) * longest, 0, len(WORDS) - 1).reshape(-1, longest)[seed:]
    lengths = scrambled(seed + count, 1, longest)[seed:]
    return [" ".join(WORDS[k] for k in row[:n]) for row, n in zip(picks, lengths, strict=True)]


def rows_of(batch, key="input_ids", left=False):
    """The batch's samples as lists, without padding."""
    lengths = batch.lengths.tolist()
    if "cu_seq_lens_q" in batch:
        return [row.tolist() for row in batch[key][0, : sum(lengths)].split(lengths)]
    rows = batch[key].tolist()
    return [row[len(row) - n :] if left else row[:n] for row, n in zip(rows, lengths, strict=False)]


def contents(batch):
    values = {key: v if isinstance(v, int) else v.tolist() for key, v in batch.items()}
    return values, batch.sample_ids.tolist(), batch.step_loss_tokens, batch.step_tokens


def sample_ids(batches):
    return [sample for batch in batches for sample in batch.sample_ids.tolist()]


def cluster(source, world_size, **options):
    return [
        varlen.Loader(source, rank=rank, world_size=world_size, **{"threads": 0} | options)
        for rank in range(world_size)
    ]


def turns(loaders):
    """One epoch in lockstep: each turn holds a batch from each rank."""
    return zip(*loaders, strict=True)


def steps_of(all_turns):
    """The contents of each step's batches, in the plan's order and without fillers."""
    steps, step = [], []
    for turn in all_turns:
        assert len({batch.ends_step for batch in turn}) == 1
        step += [contents(batch) for batch in turn if len(batch.sample_ids)]
        if turn[0].ends_step:
            steps.append(step)
            step = []
    assert step == []
    return steps


def endless(loaders):
    return itertools.chain.from_iterable(turns(loaders) for _ in itertools.count())
