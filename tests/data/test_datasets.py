import random

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import default_collate

from benchmarks.workloads import GPT2
from tests.data.loader.stores import word_tokenizer
from varlen.data import (
    MultiChoiceDataset,
    SyntheticClassificationDataset,
    SyntheticPerplexityDataset,
)

SYNTHETIC = [SyntheticClassificationDataset, SyntheticPerplexityDataset]


def shapes(batch):
    assert {value.dtype for value in batch.values()} == {torch.int64}
    return {key: tuple(value.shape) for key, value in batch.items()}


def test_classification_items():
    batch = default_collate(list(SyntheticClassificationDataset(num_classes=3)))
    assert shapes(batch) == {"input_ids": (64, 32), "attention_mask": (64, 32), "labels": (64,)}
    assert batch["labels"].unique().tolist() == [0, 1, 2]
    assert (batch["attention_mask"] == 1).all()
    assert 0 < batch["input_ids"].min() < batch["input_ids"].max() < 1000


def test_perplexity_items_follow_zipfs_law():
    dataset = SyntheticPerplexityDataset(num_samples=500, vocab_size=50, zipf_param=1.5)
    dataset[0]["labels"].zero_()
    batch = default_collate(list(dataset))
    assert torch.equal(batch["labels"], batch["input_ids"])
    weights = np.arange(1, 50) ** -1.5
    shares = batch["input_ids"].flatten().bincount()[1:] / batch["input_ids"].numel()
    np.testing.assert_allclose(shares, weights / weights.sum(), atol=0.006)


@pytest.mark.parametrize("kind", SYNTHETIC)
def test_synthetic_sets_depend_on_their_seed_alone(kind):
    def global_state():
        return random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist()

    before = global_state()
    first, same, other = (kind(seed=seed)[5]["input_ids"].tolist() for seed in (1, 1, 2))
    assert first == same != other
    assert global_state() == before


def questions(question, choices):
    return pd.DataFrame({"question": [question], "choices": [choices], "label": [1]}, index=[7])


def test_multiple_choice_with_any_callable():
    def tokenizer(text, *, truncation, padding, max_length, return_tensors):
        ids = torch.tensor([list(text.encode().ljust(max_length, b"\0"))])
        return {"input_ids": ids, "attention_mask": (ids != 0).float()}

    dataset = MultiChoiceDataset(questions("Q?", ["a", "bc"]), tokenizer, max_length=6)
    batch = default_collate([dataset[0]] * 3)
    assert shapes(batch) == {"input_ids": (3, 2, 6), "attention_mask": (3, 2, 6), "labels": (3,)}
    assert [bytes(row) for row in batch["input_ids"][0].tolist()] == [b"Q? a\0\0", b"Q? bc\0"]
    assert batch["attention_mask"][0].sum(1).tolist() == [4, 5]
    assert len(dataset) == 1


def test_truncation_takes_the_question_first(tmp_path):
    tokenizer = word_tokenizer(tmp_path)
    choices = np.array(["w2", "w3 " * 4, "w4 " * 5, "w5 " * 9])
    item = MultiChoiceDataset(questions("w1 " * 50, choices), tokenizer, max_length=8)[0]
    assert tokenizer.batch_decode(item["input_ids"]) == [
        "[CLS] w1 w1 w1 w1 [SEP] w2 [SEP]",
        "[CLS] w1 [SEP] w3 w3 w3 w3 [SEP]",
        "[CLS] [SEP] w4 w4 w4 w4 w4 [SEP]",
        "[CLS] [SEP] w5 w5 w5 w5 w5 [SEP]",
    ]


def test_a_tokenizer_with_no_pad_token(hub):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(hub(GPT2))
    item = MultiChoiceDataset(questions("Two and two?", ["four", "not very many"]), tokenizer, 6)[0]
    texts = tokenizer.batch_decode(item["input_ids"])
    assert texts == ["Two and two? four<|endoftext|>", "Two and two not very many"]
    assert item["attention_mask"].sum(1).tolist() == [5, 6]


def test_a_bad_frame_is_refused():
    with pytest.raises(ValueError, match=r"missing \['label'\]"):
        MultiChoiceDataset(questions("Q", ["a"]).drop(columns="label"), None)
    for choices in ("['a', 'b']", {"text": ["a", "b"], "label": ["A", "B"]}, ["a", None], []):
        with pytest.raises(ValueError, match='row 0: "choices" must be a list'):
            MultiChoiceDataset(questions("Q", choices), None)
    for question in (None, np.nan, pd.NA):
        with pytest.raises(ValueError, match='row 0: "question" must be a text'):
            MultiChoiceDataset(questions(question, ["a", "b"]), None)
    for label in ("A", 2):
        with pytest.raises(ValueError, match='row 0: "label" must be the index of one of the 2'):
            MultiChoiceDataset(questions("Q", ["a", "b"]).assign(label=label), None)
    assert len(MultiChoiceDataset(questions("2 + 2?", [3, 4.0]).assign(label=-1), None)) == 1
