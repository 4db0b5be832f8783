import pytest
import torch

import varlen
from tests.data.loader.stores import SPECIAL, rows_of, sentences
from varlen import Loader

pytestmark = pytest.mark.cpu_levels

MASK = SPECIAL.index("[MASK]")


def masks(batches):
    return {
        sample: (ids, labels)
        for b in batches
        for sample, ids, labels in zip(
            b.sample_ids.tolist(), rows_of(b), rows_of(b, "labels"), strict=True
        )
    }


def test_the_rule_is_80_10_10_and_spares_special_tokens(words):
    loader = Loader(words, batch_size=100, shuffle=False, mlm_probability=0.15)
    batches = [batch for _ in range(20) for batch in loader]
    ids, labels = (torch.cat([b[key][0] for b in batches]) for key in ("input_ids", "labels"))
    original = torch.cat([sample["input_ids"] for sample in words]).repeat(20)
    chosen, ordinary = labels != -100, original >= len(SPECIAL)

    assert torch.equal(torch.where(chosen, labels, ids), original)
    assert not chosen[~ordinary].any()
    assert chosen[ordinary].double().mean() == pytest.approx(0.15, abs=0.003)
    assert (chosen[1:] & chosen[:-1]).sum() / chosen.sum() == pytest.approx(0.147, abs=0.007)
    assert (ids == MASK)[chosen].double().mean() == pytest.approx(0.8, abs=0.007)
    assert (ids == original)[chosen].double().mean() == pytest.approx(0.1, abs=0.005)
    random = ids[chosen & (ids != MASK) & (ids != original)]
    assert random.unique().tolist() == list(range(len(SPECIAL), words.vocab_size))


def test_masks_depend_on_the_seed_and_epoch_but_not_on_the_batching(words):
    loader = Loader(words, max_tokens=512, mlm_probability=0.15)
    first, second = masks(loader), masks(loader)
    assert masks(Loader(words, batch_size=7, layout="padded", mlm_probability=0.15)) == first
    for other in (second, masks(Loader(words, max_tokens=512, mlm_probability=0.15, seed=1))):
        assert sum(first[sample] == other[sample] for sample in first) < 0.1 * len(first)


def test_a_store_that_repeats_within_an_epoch_gets_new_masks(words):
    loader = Loader([(words, 3), (words, 1)], max_tokens=512, mlm_probability=0.15)
    seen = [
        (sample, tuple(labels))
        for batch in loader
        for sample, labels in zip(batch.sample_ids.tolist(), rows_of(batch, "labels"), strict=True)
        if sample < len(words) and len(labels) > 60
    ]
    assert len(set(seen)) == len(seen) == 3 * (words.lengths > 60).sum()


def test_only_loss_tokens_are_chosen(tmp_path, bert):
    rows = [{"p": text, "c": text} for text in sentences(20, 80)]
    options = {"prompt": "p", "completion": "c", "separator": " "}
    store = varlen.prepare(rows, tmp_path / "store", tokenizer=bert[0], **options)
    for sample, (_, labels) in masks(Loader(store, batch_size=4, mlm_probability=1)).items():
        stored = store[sample]["labels"].tolist()
        assert labels == [label if label >= len(SPECIAL) else -100 for label in stored]


def test_a_store_without_a_mask_token_is_refused(small):
    with pytest.raises(ValueError, match="mlm_probability needs a mask token"):
        Loader(small, batch_size=4, mlm_probability=0.15)
