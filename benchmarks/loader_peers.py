"""Other ways to get the same batches. Each function returns an iterable over one shuffled epoch."""

import os
from pathlib import Path

import datasets
import numpy as np
import torch
from torch.utils.data import DataLoader
from transformers import DataCollatorForSeq2Seq, DataCollatorWithFlattening
from transformers.trainer_pt_utils import LengthGroupedSampler

datasets.disable_progress_bars()
os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"


class Corpus:
    """A store's samples, as the peers hold them."""

    def __init__(self, store):
        self.store = store
        self.samples = [sample["input_ids"].numpy() for sample in store]
        ids = [sample.astype(np.int32) for sample in self.samples]
        self.ids_alone = datasets.Dataset.from_dict({"input_ids": ids})
        self.with_labels = datasets.Dataset.from_dict({"input_ids": ids, "labels": ids})


def torch_loader(dataset, collate, workers, **options):
    return DataLoader(
        dataset, collate_fn=collate, num_workers=workers, persistent_workers=workers > 0, **options
    )


def flattening(corpus, batch_size, workers, **options):
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    options |= {"batch_size": batch_size, "shuffle": True}
    return torch_loader(corpus.ids_alone, collate, workers, **options)


def length_grouped(store, batch_size):
    return LengthGroupedSampler(batch_size, lengths=store.lengths.tolist())


def seq2seq(corpus, tokenizer, batch_size, workers):
    collate = DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=8)
    sampler = length_grouped(corpus.store, batch_size)
    return torch_loader(
        corpus.with_labels, collate, workers, batch_size=batch_size, sampler=sampler
    )


def trl_packed(dataset, max_tokens):
    from trl import pack_dataset

    return pack_dataset(dataset, max_tokens, "bfd")


def trl_packing(corpus, max_tokens, workers):
    """Packed once, beforehand and untimed, so each epoch has the same batches in a new order."""
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    collate = DataCollatorForLanguageModeling(pad_token_id=0, padding_free=True)
    return torch_loader(trl_packed(corpus.ids_alone, max_tokens), collate, workers, shuffle=True)


def flat_batch(ids, bounds):
    starts, lengths = bounds[:-1], np.diff(bounds)
    labels = ids.copy()
    labels[starts] = -100
    positions = np.arange(len(ids)) - np.repeat(starts, lengths)
    return {
        "input_ids": torch.from_numpy(ids[None]),
        "position_ids": torch.from_numpy(positions[None]),
        "labels": torch.from_numpy(labels[None]),
        "cu_seq_lens_q": torch.from_numpy(bounds.astype(np.int32)),
        "max_length_q": int(lengths.max()),
    }


def litdata_folder(corpus, folder, **options):
    from litdata.streaming import Cache

    if not folder.exists():
        cache = Cache(str(folder), chunk_bytes="64MB", **options)
        for index, sample in enumerate(corpus.samples):
            cache[index] = sample.astype(np.uint16)
        cache.done()
        cache.merge()
    return str(folder)


def litdata_blocks(corpus, folder: Path, max_tokens, workers):
    """Less work: fixed blocks that cut through samples, whose bounds the end tokens give."""
    from litdata.streaming import StreamingDataset, TokensLoader

    end_token = corpus.store.eos_token_id
    written = litdata_folder(corpus, folder, item_loader=TokensLoader())

    def collate(block):
        ids = np.asarray(block).astype(np.int64)
        inner = np.flatnonzero(ids[:-1] == end_token) + 1
        return flat_batch(ids, np.concatenate([[0], inner, [len(ids)]]))

    blocks = StreamingDataset(written, item_loader=TokensLoader(max_tokens), shuffle=True)
    return torch_loader(blocks, collate, workers, batch_size=None)


def litdata_samples(corpus, folder: Path, batch_size, workers):
    from litdata.streaming import StreamingDataset

    def collate(rows):
        bounds = np.cumsum([0, *map(len, rows)])
        return flat_batch(np.concatenate(rows, dtype=np.int64), bounds)

    samples = StreamingDataset(litdata_folder(corpus, folder), shuffle=True)
    return torch_loader(samples, collate, workers, batch_size=batch_size)


class NumpyLoop:
    """What one would write by hand, over one flat array."""

    def __init__(self, corpus, batch_size, padded):
        self.ids = np.concatenate(corpus.samples).astype(np.uint16)
        self.lengths = corpus.store.lengths
        self.offsets = np.concatenate([[0], self.lengths.cumsum()]).tolist()
        self.batch_size, self.padded = batch_size, padded
        self.random = np.random.default_rng(0)

    def __iter__(self):
        order = self.random.permutation(len(self.lengths))
        if self.padded:
            order = order[np.argsort(self.lengths[order], kind="stable")]
        for first in self.random.permutation(range(0, len(order), self.batch_size)):
            chosen = order[first : first + self.batch_size]
            rows = [self.ids[self.offsets[i] : self.offsets[i + 1]] for i in chosen.tolist()]
            ids, lengths = np.concatenate(rows, dtype=np.int64), self.lengths[chosen]
            if self.padded:
                yield self.pad(ids, lengths)
            else:
                yield flat_batch(ids, np.concatenate([[0], lengths.cumsum()]))

    def pad(self, ids, lengths):
        mask = np.arange(-(-lengths.max() // 8) * 8) < lengths[:, None]
        rows = np.zeros(mask.shape, np.int64)
        rows[mask] = ids
        return {
            "input_ids": torch.from_numpy(rows),
            "attention_mask": torch.from_numpy(mask.astype(np.int64)),
            "labels": torch.from_numpy(np.where(mask, rows, -100)),
        }
