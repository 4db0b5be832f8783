import itertools

import numpy as np
import pytest

import varlen
from benchmarks.workloads import long_tail_lengths
from tests.data.loader.stores import cluster, rows_of, sample_ids, scrambled, token_store, turns
from varlen import Loader


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    lengths = [scrambled(40_000, 5, 40), scrambled(1_500, 100, 500), long_tail_lengths(2_000)]
    return [token_store(folder / str(k), each) for k, each in enumerate(lengths)]


@pytest.mark.parametrize("weights", [(0.5, 0.3, 0.2), (0.9, 0.05, 0.05), (1, 3)])
@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": 2048},
        {"max_tokens": 4096, "batches_per_step": 64},
        {"max_tokens": 4096, "batches_per_step": 4, "balance": True},
        {"max_tokens": 2048, "layout": "padded"},
        {"max_tokens": 2048, "shuffle": False},
        {"max_tokens": 256, "overlong": "truncate"},
        {"max_tokens": 256, "overlong": "drop"},
    ],
    ids=str,
)
def test_shares_hold_over_any_100_batches(stores, weights, options):
    loader = Loader(list(zip(stores, weights, strict=False)), **options)
    ends = np.cumsum([len(store) for store in stores])
    batches = itertools.islice(itertools.chain(loader, loader), 1500)
    tokens = [
        np.bincount(
            ends.searchsorted(b.sample_ids.numpy(), "right"), b.lengths.numpy(), len(weights)
        )
        for b in batches
    ]
    sums = np.lib.stride_tricks.sliding_window_view(np.array(tokens), 100, axis=0).sum(-1)
    shares = sums / sums.sum(1, keepdims=True)
    assert np.abs(shares - np.divide(weights, sum(weights))).max() < 0.02


@pytest.fixture(scope="module")
def unequal(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unequal")
    return [(token_store(folder / "a", [10] * 100), 1), (token_store(folder / "b", [5] * 80), 1)]


@pytest.mark.usefixtures("tiny_windows")
def test_repeat_goes_on_until_every_sample_has_come(unequal):
    loaders = cluster(unequal, 3, max_tokens=64)
    first, second = (np.bincount(sample_ids(itertools.chain(*turns(loaders)))) for _ in range(2))
    assert (first[:100] == 1).all()
    assert sorted(first[100:]) == [2] * 40 + [3] * 40
    assert ((first + second)[100:] == 5).all()


@pytest.mark.usefixtures("tiny_windows")
def test_stop_repeats_nothing_and_takes_up_the_rest_later(unequal):
    loader = Loader(unequal, max_tokens=64, exhausted="stop")
    counts = [np.bincount(sample_ids(loader), minlength=180) for _ in range(5)]
    assert (counts[0][100:] == 1).all()
    assert sorted(counts[0][:100]) == [0] * 60 + [1] * 40
    assert (sum(counts)[:100] == 2).all()


def test_sample_ids_number_the_stores_end_to_end(unequal, small):
    source = [(unequal[0][0].path, 2), (unequal[1][0], 0), [small, 1]]
    samples = [item["input_ids"].tolist() for store, _ in [*unequal, (small, 1)] for item in store]
    batches = list(Loader(source, max_tokens=256))
    assert not set(sample_ids(batches)) & set(range(100, 180))
    for batch in batches:
        assert rows_of(batch) == [samples[index] for index in batch.sample_ids]


def test_stores_that_do_not_go_together_are_refused(words, bert, tmp_path):
    def store(name, tokenizer, **options):
        rows = [{"text": "w1", "y": name}, {"text": "w2", "y": "other"}]
        return varlen.prepare(rows, tmp_path / name, tokenizer=tokenizer, text="text", **options)

    with pytest.raises(ValueError, match=r"different tokenizers: .* with bytes"):
        Loader([(words, 1), (store("plain", "bytes"), 1)], batch_size=2)
    cats, dogs = store("cat", bert[0], label="y"), store("dog", bert[0], label="y")
    with pytest.raises(ValueError, match=r"different labels: .* a label for each token"):
        Loader([(cats, 1), (words, 1)], batch_size=2, layout="padded")
    with pytest.raises(ValueError, match=r"different labels: .*'cat'.*'dog'"):
        Loader([(cats, 1), (dogs, 1)], batch_size=2, layout="padded")
