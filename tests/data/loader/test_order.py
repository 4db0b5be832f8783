"""Which samples each batch, step and rank gets."""

import hashlib
import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import varlen
from benchmarks.workloads import GPT2
from tests.data.loader.stores import (
    cluster,
    sample_ids,
    scrambled,
    steps_of,
    token_store,
    turns,
)
from varlen import Loader

limits = st.sampled_from(
    [
        {"max_tokens": 64},
        {"max_tokens": 333},
        {"batch_size": 1},
        {"batch_size": 7},
        {"max_tokens": 128, "batch_size": 4},
    ]
)
choices = st.fixed_dictionaries(
    {
        "layout": st.sampled_from(["flat", "padded"]),
        "shuffle": st.booleans(),
        "balance": st.booleans(),
        "seed": st.integers(-(2**63), 2**64 - 1),
    }
)


@pytest.mark.usefixtures("tiny_windows")
@settings(max_examples=80)
@given(limits, choices, st.integers(1, 9), st.none() | st.integers(1, 12))
def test_each_sample_comes_once_within_the_limits(small, limit, choice, world_size, per_step):
    loaders = cluster(small, world_size, batches_per_step=per_step, **limit, **choice)
    for _ in range(2):
        lengths, steps = {len(loader) for loader in loaders}, loaders[0].steps_per_epoch
        epoch = list(turns(loaders))
        batches = [batch for turn in epoch for batch in turn]
        assert sorted(sample_ids(batches)) == list(range(len(small)))
        assert lengths == {len(epoch)}
        assert steps == sum(turn[0].ends_step for turn in epoch)
        for batch in batches:
            assert batch["input_ids"].numel() <= limit.get("max_tokens", 10**9)
            assert len(batch.sample_ids) <= limit.get("batch_size", 10**9)


@pytest.mark.usefixtures("tiny_windows")
@settings(max_examples=12)
@given(limits, choices, st.integers(1, 12), st.booleans())
def test_steps_are_the_same_for_any_ranks_and_threads(small, limit, choice, per_step, drop_last):
    options = {"batches_per_step": per_step, "drop_last": drop_last, **limit, **choice}
    expected = steps_of(turns(cluster(small, 1, **options)))
    for world_size in range(2, 10):
        loaders = cluster(small, world_size, threads=world_size % 4, prefetch=world_size, **options)
        assert steps_of(turns(loaders)) == expected


@pytest.mark.parametrize("count", [4097, 3])
def test_ranks_get_equally_many_batches(tmp_path, count):
    store = token_store(tmp_path / "store", [4] * count)
    ranks = [list(loader) for loader in cluster(store, 4, batch_size=1)]
    assert {len(batches) for batches in ranks} == {-(-count // 4)}
    assert sorted(sample_ids(itertools.chain(*ranks))) == list(range(count))
    assert len(ranks[3][-1].sample_ids) == 0


@pytest.mark.usefixtures("tiny_windows")
@pytest.mark.parametrize("layout", ["flat", "padded"])
def test_unshuffled_keeps_the_stores_order_in_every_epoch(small, layout):
    loaders = cluster(small, 3, max_tokens=128, layout=layout, shuffle=False)
    for _ in range(2):
        assert sample_ids(itertools.chain(*turns(loaders))) == list(range(len(small)))


@pytest.mark.parametrize("layout", ["flat", "padded"])
def test_drop_last_leaves_only_whole_batches_and_steps(small, layout):
    loaders = cluster(small, 4, batch_size=7, layout=layout, drop_last=True)
    seen = set()
    for _ in range(8):
        batches = list(itertools.chain(*turns(loaders)))
        assert [len(batch.sample_ids) for batch in batches] == [7] * 20
        assert len(loaders[0]) == 5
        seen.update(sample_ids(batches))
    assert seen == set(range(len(small)))


def test_drop_last_leaves_out_the_remainder_of_flat_batches(long_tail):
    kept = Loader(long_tail, max_tokens=16384, drop_last=True)
    assert len(kept) == len(Loader(long_tail, max_tokens=16384)) - 1
    assert min(int(batch.lengths.sum()) for batch in kept) > 16000


@pytest.mark.parametrize("max_tokens", [2048, 4096, 16384])
def test_flat_batches_are_full_on_the_long_tail(long_tail, max_tokens):
    assert long_tail.num_tokens / len(Loader(long_tail, max_tokens=max_tokens)) > 0.998 * max_tokens


def test_batches_are_full_on_gsm8k(gsm8k, hub, tmp_path):
    with (gsm8k / "train.jsonl").open() as lines:
        rows = [{"text": f"{r['question']}\n{r['answer']}"} for r in map(json.loads, lines)]
    store = varlen.prepare(rows, tmp_path / "store", tokenizer=hub(GPT2), text="text")
    for max_tokens in (4096, 16384):
        tokens = [int(batch.lengths.sum()) for batch in Loader(store, max_tokens=max_tokens)]
        assert len(tokens) == -(-store.num_tokens // max_tokens)
        assert np.mean(tokens[:-1]) > 0.998 * max_tokens
    for limit in ({"max_tokens": 4096}, {"max_tokens": 16384}, {"batch_size": 64}):
        slots = sum(b["input_ids"].numel() for b in Loader(store, layout="padded", **limit))
        assert store.num_tokens > 0.93 * slots


def neighbours(batches):
    return {
        pair for b in batches for pair in itertools.combinations(sorted(b.sample_ids.tolist()), 2)
    }


@pytest.mark.parametrize(("layout", "most_shared"), [("flat", 0.01), ("padded", 0.25)])
def test_the_order_is_a_good_shuffle(long_tail, layout, most_shared):
    loader = Loader(long_tail, max_tokens=4096, layout=layout, batches_per_step=2)
    first, second = list(loader), list(loader)
    means = [float(batch.lengths.double().mean()) for batch in first]
    assert abs(np.corrcoef(means, range(len(means)))[0, 1]) < 0.1
    assert abs(np.corrcoef(sample_ids(first), range(len(long_tail)))[0, 1]) < 0.03
    assert len(neighbours(first) & neighbours(second)) < most_shared * len(neighbours(first))


def test_tight_packing_does_not_sort_by_length(long_tail):
    """A flat batch's lengths vary as much as the store's."""
    within = [np.log(b.lengths.numpy()).var(ddof=1) for b in Loader(long_tail, max_tokens=16384)]
    assert np.mean(within) == pytest.approx(np.log(long_tail.lengths).var(), rel=0.05)


def test_seeds_do_not_share_epochs(small):
    orders = set()
    for seed in range(4):
        loader = Loader(small, batch_size=8, seed=seed)
        orders |= {tuple(sample_ids(loader)) for _ in range(4)}
    assert len(orders) == 16


@pytest.mark.parametrize("max_tokens", [4096, 16384])
def test_steps_are_balanced_over_ranks(long_tail, max_tokens):
    def costs(balance):
        loaders = cluster(long_tail, 8, max_tokens=max_tokens, balance=balance)
        return np.array([[int(b.lengths.square().sum()) for b in turn] for turn in turns(loaders)])

    balanced, plain = costs(True), costs(False)
    assert (balanced.mean(1) / balanced.max(1)).mean() > 0.97
    assert (plain.mean(1) / plain.max(1)).mean() < 0.85
    assert np.bincount(balanced.argmax(1)).max() < 0.3 * len(balanced)


def test_passes_and_set_epoch(small):
    loader = Loader(small, batch_size=8)
    epochs = [sample_ids(loader) for _ in range(3)]
    assert loader.epoch == 3
    loader.set_epoch(1)
    assert [sample_ids(loader), sample_ids(loader)] == epochs[1:]

    loader.set_epoch(0)
    iter(loader)
    next(iter(loader))
    assert loader.epoch == 1
    assert sample_ids(loader) == epochs[1]


def test_len_is_the_running_epochs_until_its_loop_ends(long_tail):
    loader = Loader(long_tail, max_tokens=4096, layout="padded", bucket=False)
    counts = []
    for _ in range(2):
        lengths = [len(loader) for _ in loader]
        assert set(lengths) == {len(lengths)}
        counts.append(len(lengths))
    assert counts[0] != counts[1]


def test_a_large_store_is_shuffled_in_blocks_and_loses_nothing(tmp_path):
    count = 3 * 2**20 + 5
    loader = Loader(token_store(tmp_path / "store", np.ones(count, int)), batch_size=100_000)
    order = np.concatenate([batch.sample_ids.numpy() for batch in loader])
    assert (np.bincount(order, minlength=count) == 1).all()
    assert abs(np.corrcoef(order[::10], np.arange(count)[::10])[0, 1]) < 0.01
    assert (np.abs(np.diff(order)) == 1).mean() < 1e-4
    assert hashlib.sha256(order.tobytes()).hexdigest()[:16] == "ce60f6d5654ed15b"


@pytest.fixture(scope="module")
def golden_stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("golden")
    return [
        token_store(folder / "many", scrambled(140_000, 1, 12)),
        token_store(folder / "long", scrambled(900, 20, 300)),
    ]


# A saved state is a position in these orders. If one changes, old states resume in the wrong place.
GOLDEN = {
    "flat": ("b6fad135b99beb73", {"max_tokens": 256}),
    "balanced": ("619f2f1a1bc67c06", {"max_tokens": 256, "batches_per_step": 7, "seed": 5}),
    "bucketed": ("a8ed1420438a165e", {"max_tokens": 512, "layout": "padded"}),
    "counted": ("bb7035e88741c91c", {"batch_size": 40, "layout": "padded", "drop_last": True}),
    "split": ("79cf1950c9c72384", {"max_tokens": 256, "max_length": 9, "overlong": "split"}),
    "fixed": ("5234cb41a929172b", {"max_tokens": 256, "fixed_shapes": True}),
    "mixture": ("1c7ca9ee59563a23", {"max_tokens": 512, "batches_per_step": 3, "balance": True}),
}


@pytest.mark.parametrize("name", GOLDEN)
def test_golden_order(golden_stores, name):
    expected, options = GOLDEN[name]
    many, long = golden_stores
    loader = Loader([(many, 0.6), (long, 0.4)] if name == "mixture" else many, **options)
    loader.set_epoch(1)
    digest = hashlib.sha256()
    for batch in loader:
        digest.update(batch.sample_ids.numpy().tobytes() + batch.lengths.numpy().tobytes())
    assert digest.hexdigest()[:16] == expected


@pytest.mark.cpu_levels
def test_golden_masking(words):
    first = next(iter(Loader(words, batch_size=50, shuffle=False, mlm_probability=0.15)))
    chosen = (first["labels"].tolist(), first["input_ids"].tolist())
    assert hashlib.sha256(repr(chosen).encode()).hexdigest()[:16] == "ba0f5274b7247de2"
