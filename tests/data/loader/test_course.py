"""The order by shards, and changes of course, against plain counting."""

import hashlib
import itertools
import json
import os
import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import varlen
from tests.data.loader.stores import (
    cluster,
    contents,
    endless,
    sample_ids,
    scrambled,
    steps_of,
    token_store,
    turns,
)
from varlen import Loader, Store
from varlen.data.loader import planner

FIXTURES = Path(__file__).parents[2] / "fixtures"
APART = 100_000
SEEDS = range(400 if os.environ.get("VARLEN_SLOW") == "1" else 24)


def numbered_store(path, number, samples):
    """No id comes twice, here or in a store of another number. It has many shards."""
    offsets = np.concatenate([[0], np.cumsum(scrambled(samples + number, 1, 40)[number:])])
    ids = np.arange(offsets[-1], dtype=np.int32) + number * APART
    table = pa.table({"ids": pa.LargeListArray.from_arrays(offsets, ids)})
    rows = pa.RecordBatchReader.from_batches(table.schema, table.to_batches(max_chunksize=4))
    return varlen.prepare(rows, path, tokens="ids", shard_mb=0.001, quiet=True)


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("numbered")
    made = [numbered_store(folder / str(k), k, n) for k, n in enumerate([160, 90, 7])]
    assert len(made[1]._shard_bytes) > 4
    return made


def cut_into(store, sizes):
    """The store, as if these were its shards' sizes."""
    store = Store(store.path)
    store._shard_starts = np.cumsum([0, *sizes])
    return store


def ids_of(batch):
    return batch["input_ids"].flatten()[: int(batch.lengths.sum())].tolist()


def all_ids(store):
    return [id for k in range(len(store)) for id in store[k]["input_ids"].tolist()]


def state_of(loaders):
    (text,) = {json.dumps(loader.state_dict()) for loader in loaders}
    return json.loads(text)


def resumed(state, source, world_size=1, **options):
    loaders = cluster(source, world_size, **options)
    for loader in loaders:
        loader.load_state_dict(state)
    return loaders


def most_open(batches):
    """The most shards that have been begun and not finished, over one pass."""
    last = {shard: k for k, shards in enumerate(batches) for shard in shards}
    begun = itertools.accumulate(batches, set.union)
    return max(sum(last[shard] >= k for shard in shards) for k, shards in enumerate(begun))


@pytest.mark.parametrize("seed", SEEDS)
def test_the_order_by_shards(stores, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(planner, "_WINDOW_PIECES", (draw.choice([9, 50, 1000]),) * 2)
    parts, shard_of = [], []
    for number, store in enumerate(stores[: draw.choice([1, 1, 2, 3])]):
        edges = [0, *sorted(draw.choices(range(len(store) + 1), k=draw.randint(3, 20))), len(store)]
        sizes = [end - start for start, end in itertools.pairwise(edges)]
        parts.append((cut_into(store, sizes), store.num_tokens))  # So each has one pass an epoch.
        shard_of += [(number, shard) for shard, size in enumerate(sizes) for _ in range(size)]
    options = draw.choice(
        [{"max_tokens": 96}, {"batch_size": 5}, {"max_tokens": 128, "layout": "padded"}]
    )
    at_a_time = draw.randint(1, 5)
    options |= {"shuffle_shards": at_a_time, "seed": seed, "batches_per_step": draw.randint(1, 6)}

    loader, orders = Loader(parts, threads=0, **options), []
    for _ in range(2):
        count, batches = len(loader), [batch.sample_ids.tolist() for batch in loader]
        assert len(batches) == count
        assert sorted(itertools.chain(*batches)) == list(range(len(shard_of)))
        for number in range(len(parts)):
            read = [{shard_of[i] for i in ids if shard_of[i][0] == number} for ids in batches]
            assert most_open(read) <= at_a_time
        orders.append(batches)
    assert orders[0] != orders[1]
    alone, together = (steps_of(turns(cluster(parts, n, **options))) for n in (1, 2 + seed % 4))
    assert alone == together


def test_the_plan_lists_the_shards_ahead_in_their_order_however_many(tmp_path):
    store = cut_into(token_store(tmp_path / "store", [1] * 3000), [2] * 1500)
    loader = Loader(store, batch_size=2, shuffle_shards=1)
    ahead = loader._planner.plan(1, 0).shards_ahead(0, 0)
    assert ahead == [int(batch.sample_ids[0]) // 2 for batch in loader]


def test_shards_meet_other_shards_in_each_epoch_and_are_mixed(stores):
    loader = Loader(cut_into(stores[0], [10] * 16), batch_size=40, shuffle_shards=4)
    epochs = [[[i // 10 for i in b.sample_ids.tolist()] for b in loader] for _ in range(30)]
    hands = [hand for epoch in epochs for hand in epoch]
    assert {len(set(hand)) for hand in hands} == {4}
    met = {pair for hand in hands for pair in itertools.combinations(sorted(set(hand)), 2)}
    assert len(met) >= 118  # Of 120, each of which is missed with a chance of 0.8 ** 30.
    same = sum(a == b for hand in hands for a, b in itertools.pairwise(hand))
    assert same / (39 * len(hands)) == pytest.approx(9 / 39, abs=0.03)  # 5 standard errors.
    loader = Loader(stores[0], batch_size=40)  # The global shuffle, for which that is 0.017.
    batches = [b.sample_ids.numpy() // 10 for _ in range(30) for b in loader]
    assert np.mean(np.diff(batches) == 0) == pytest.approx(9 / 159, abs=0.017)


def test_enough_shards_at_a_time_give_the_global_order(stores):
    every = Loader(stores[0], max_tokens=96, shuffle_shards=len(stores[0]._shard_bytes))
    assert sample_ids(every) == sample_ids(Loader(stores[0], max_tokens=96))


@pytest.fixture(scope="module")
def golden_stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("golden")
    many = token_store(folder / "many", scrambled(150_000, 1, 12))
    long = token_store(folder / "long", scrambled(900, 20, 300))
    return cut_into(many, [40_000, 0, 45_000, 30_000, 1, 34_999]), cut_into(long, [100] * 9)


# A saved state is a position in these orders. If one changes, old states resume in the wrong place.
GOLDEN = {
    "flat": ("373029bf73ef110a", {"max_tokens": 256, "shuffle_shards": 3, "batches_per_step": 7}),
    "counted": ("fe6f8e475dc4c12c", {"batch_size": 40, "layout": "padded", "shuffle_shards": 4}),
    "mixture": ("834984f105479269", {"max_tokens": 512, "shuffle_shards": 2, "seed": 3}),
    "mixture by steps": (
        "8e5f408d792058a1",
        {"max_tokens": 512, "weight_schedule": [(50, [1, 1]), (51, [3, 0]), (900, [1, 2])]}
        | {"max_length": 64, "overlong": "split"},
    ),
}


@pytest.mark.parametrize("name", GOLDEN)
def test_golden_order(golden_stores, name):
    expected, options = GOLDEN[name]
    many, long = golden_stores
    loader = Loader([(many, 0.6), (long, 0.4)] if "mixture" in name else many, **options)
    loader.set_epoch(1)
    digest = hashlib.sha256()
    for batch in loader:
        digest.update(batch.sample_ids.numpy().tobytes() + batch.lengths.numpy().tobytes())
    assert digest.hexdigest()[:16] == expected


def fixed_options(draw, monkeypatch):
    monkeypatch.setattr(planner, "_WINDOW_PIECES", (draw.choice([11, 60, 1000]),) * 2)
    return {
        "seed": draw.randrange(100),
        "overlong": "split",
        "shuffle_shards": draw.choice([None, 1, 3]),
        "change_course": True,
    }


def free_options(draw):
    """Below 40 tokens, samples are split, and each limit splits them elsewhere."""
    return {
        "max_tokens": draw.choice([13, 17, 30, 64, 150]),
        "batches_per_step": draw.randint(1, 7),
    }


@pytest.mark.parametrize("seed", SEEDS)
def test_one_store_gives_each_token_once_an_epoch_across_changes(stores, monkeypatch, seed):
    """A leg ends after any turn, also within a step, and many legs fall into one window."""
    draw = random.Random(seed)
    fixed = fixed_options(draw, monkeypatch) | {"shuffle": seed % 4 > 0}
    state, epochs = Loader(stores[1], max_tokens=64, **fixed).state_dict(), {}
    while state["position"]["epoch"] < 2:
        loaders = resumed(state, stores[1], draw.randint(1, 3), **fixed | free_options(draw))
        got = epochs.setdefault(loaders[0].epoch, [])
        for turn in itertools.islice(turns(loaders), draw.choice([0, 1, 2, 5, 20])):
            got += itertools.chain(*map(ids_of, turn))
        state = state_of(loaders)
    assert [sorted(epochs[0]), sorted(epochs[1])] == [all_ids(stores[1])] * 2


@pytest.mark.parametrize("seed", SEEDS)
def test_no_token_of_a_mixture_is_lost_or_repeated_across_changes(stores, monkeypatch, seed):
    """Stores come, go, come back and change places. At last each alone finishes its pass."""
    draw = random.Random(seed)
    fixed = fixed_options(draw, monkeypatch) | {"exhausted": draw.choice(["repeat", "stop"])}
    state, counts = Loader(stores[0], max_tokens=64, **fixed).state_dict(), Counter()
    for _ in range(12):
        chosen = draw.sample(stores, draw.randint(1, 3))
        weights = [draw.choice([0.3, 1, 1 / 3, 4]), *draw.choices([0, 1, 2], k=len(chosen) - 1)]
        source, options = list(zip(chosen, weights, strict=True)), fixed | free_options(draw)
        if draw.random() < 0.3:
            later = [draw.choice([1, 5]) for _ in chosen]
            options["weight_schedule"] = [(state["steps"] + draw.randint(1, 3), later)]
        loaders = resumed(state, source, draw.randint(1, 3), **options)
        for turn in itertools.islice(endless(loaders), draw.choice([0, 1, 2, 5, 30])):
            counts.update(itertools.chain(*map(ids_of, turn)))
        state = state_of(loaders)
        assert len(json.dumps(state)) < 3000
    for store in stores:
        (loader,) = resumed(state, store, max_tokens=150, **fixed)
        # An epoch is a pass now, and what is carried may belong to several of them.
        while True:
            counts.update(itertools.chain(*map(ids_of, loader)))
            state = loader.state_dict()
            if not (state["course"] and state["course"]["stores"][0]["carried"]):
                break
        assert len({counts[id] for id in all_ids(store)}) == 1


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_a_changed_course_resumes_exactly(stores, monkeypatch, seed):
    """With a schedule too, on any world size, and also once the state has shed what it carried."""
    draw = random.Random(seed)
    options = fixed_options(draw, monkeypatch) | free_options(draw)
    first = Loader([(stores[0], 1), (stores[2], 1)], **options)
    list(itertools.islice(first, 9))
    source, state = [(stores[1], 2), (stores[0], 1)], first.state_dict()
    options |= {"max_tokens": 150, "weight_schedule": [(12, [1, 3]), (13, [0, 1]), (20, [1, 1])]}
    unbroken = resumed(state, source, options["batches_per_step"], **options)
    expected, received = steps_of(itertools.islice(endless(unbroken), 40)), []
    state = state_of(resumed(state, source, **options))
    while sum(turn[0].ends_step for turn in received) < 40:
        loaders = resumed(state, source, draw.randint(1, 4), **options | {"change_course": False})
        received += itertools.islice(endless(loaders), draw.randint(1, 9))
        state = state_of(loaders)
    while not received[-1][0].ends_step:
        received.pop()
    assert steps_of(received)[:40] == expected


@pytest.mark.parametrize("kind", ["groups", "truncated", "padded"])
def test_whole_samples_are_carried_to_another_limit(kind):
    rows = [{"input_ids": [k + 1] * (1 + k % 30)} for k in range(200)]
    options = {"overlong": "truncate", "change_course": True}
    if kind == "groups":
        rows = [{"input_ids": [row["input_ids"]] * (1 + k % 2)} for k, row in enumerate(rows)]
    elif kind == "padded":
        options["layout"] = "padded"
    first = Loader(rows, max_tokens=16, **options)
    before = sample_ids(itertools.islice(first, 20))
    (second,) = resumed(first.state_dict(), rows, max_tokens=64, **options)
    count, batches = len(second), list(second)
    assert len(batches) == count
    assert sorted(before + sample_ids(batches)) == list(range(200))
    whole = sum(np.size(rows[k]["input_ids"]) for k in sample_ids(batches))
    assert sum(int(batch.lengths.sum()) for batch in batches) == whole


def test_weights_follow_their_schedule_and_a_change(golden_stores):
    many, long = golden_stores

    def share_of_long(batches):
        tokens = [(b.lengths[b.sample_ids >= len(many)].sum(), b.lengths.sum()) for b in batches]
        return sum(int(own) for own, _ in tokens) / sum(int(all) for _, all in tokens)

    options = {"max_tokens": 2048, "batches_per_step": 2}
    schedule = [(20, [1, 1]), (40, [0, 1])]
    loader = Loader([(many, 1), (long, 0)], weight_schedule=schedule, **options)
    batches = list(itertools.islice(loader, 100))
    shares = [share_of_long(batches[at : at + 40]) for at in (0, 40, 80)]
    assert shares == [0, pytest.approx(0.5, abs=0.02), 1]
    source = [(many, 0.8), (long, 0.2)]
    (changed,) = resumed(loader.state_dict(), source, change_course=True, **options)
    assert share_of_long(itertools.islice(changed, 40)) == pytest.approx(0.2, abs=0.02)


def test_a_state_takes_bits_for_what_it_carries_and_then_sheds_them(golden_stores):
    """Many changes leave a share exp(-x) of the draws at x windows back. That has an entropy
    of π²/6 nats, or 2.4 bits, for each draw of a window. Huffman codes and base64 make it 4."""
    options = {"change_course": True}
    (loader,) = cluster(golden_stores[0], 1, max_tokens=256, **options)
    for max_tokens in range(200, 220):
        list(itertools.islice(loader, 100))
        (loader,) = resumed(loader.state_dict(), golden_stores[0], max_tokens=max_tokens, **options)
        assert 1000 < len(json.dumps(loader.state_dict())) < 1000 + 50_000 * 4 / 8
    list(itertools.islice(loader, 1800))
    assert len(json.dumps(loader.state_dict())) < 1000


def test_a_change_is_made_only_when_asked_for(stores):
    options = {"max_tokens": 64, "batches_per_step": 2}
    loader = Loader(stores[0], **options)
    running = iter(loader)
    next(running)
    state = loader.state_dict()
    for change in ({"max_tokens": 96}, {"batches_per_step": 3}):
        with pytest.raises(ValueError, match=r"is now \d+. To go on .* change_course=True"):
            resumed(state, stores[0], **options | change)
    for change in ({"seed": 1}, {"shuffle_shards": 2}):
        with pytest.raises(ValueError, match=r"is now \d. A change of course does not allow"):
            resumed(state, stores[0], change_course=True, **options | change)
    (same,) = resumed(state, stores[0], change_course=True, **options)
    assert list(map(contents, same)) == list(map(contents, running))


def test_a_removed_store_is_needed_once(stores, tmp_path):
    leaving = Store(shutil.copytree(stores[1].path, tmp_path / "leaving"))
    options = {"max_tokens": 64, "change_course": True}
    loader = Loader([(stores[0], 1), (leaving, 1)], **options)
    before = [k for k in sample_ids(itertools.islice(loader, 5)) if k < len(stores[0])]
    state = loader.state_dict()
    shutil.rmtree(tmp_path / "leaving")
    with pytest.raises(ValueError, match=r"90 samples.* cannot be opened.* a weight of 0"):
        resumed(state, stores[0], **options)
    state = state_of(resumed(state, [(stores[0], 1), (stores[1], 0)], **options))
    state["stores"][1]["path"] = str(tmp_path / "leaving")
    (alone,) = resumed(state, stores[0], **options)
    assert sorted(before + sample_ids(alone)) == list(range(len(stores[0])))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shuffle_shards": 0}, "shuffle_shards must be from 1"),
        ({"change_course": "yes"}, "change_course must be True or False"),
        ({"weight_schedule": {5: [1, 1]}}, r"must be a list of \(step, weights\)"),
        ({"weight_schedule": [(5, 1)]}, r"weight_schedule\[0\] must be \(step, weights\)"),
        ({"weight_schedule": [(5, [1, 1]), (5, [1, 2])]}, r"weight_schedule\[1\] must be from 6"),
        ({"weight_schedule": [(5, [1])]}, "a weight for each store, 2 in all"),
        ({"weight_schedule": [(5, [0, 0])]}, "needs a weight above 0"),
        ({"weight_schedule": [(5, [1, -1])]}, "finite and not negative"),
    ],
)
def test_bad_options_are_refused(stores, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Loader([(stores[0], 1), (stores[1], 1)], max_tokens=64, **options)


def test_a_damaged_course_is_refused(stores):
    options = {"overlong": "split", "change_course": True}
    loader = Loader(stores[0], max_tokens=13, **options)
    list(itertools.islice(loader, 50))
    good = state_of(resumed(loader.state_dict(), stores[0], max_tokens=64, **options))
    cursor = good["course"]["stores"][0]
    for cursors in ([], [{}], [cursor | {"carried": cursor["carried"][:-8]}]):
        state = good | {"course": good["course"] | {"stores": cursors}}
        with pytest.raises(ValueError, match="damaged"):
            resumed(state, stores[0], max_tokens=64, **options)
    for name in ("window", "batch"):
        state = good | {"position": good["position"] | {name: 10_000}}
        with pytest.raises(ValueError, match="outside the plan"):
            resumed(state, stores[0], max_tokens=96, **options)


@pytest.mark.parametrize("version", [1, 2])
def test_a_state_of_an_earlier_version_can_change_course(version):
    folder = FIXTURES / f"loader-state-v{version}"
    case = json.loads((folder / "case.json").read_text())
    options = case["options"] | {"batches_per_step": 5, "change_course": True}
    (loader,) = resumed(case["state"], case.get("rows") or folder / "store", **options)
    assert sorted(sample_ids(loader)) == sorted(itertools.chain(*case["rest_of_epoch"]))


def test_a_state_of_version_3_resumes():
    """It is by shards, has a removed store, and carries parts of samples."""
    folder = FIXTURES / "loader-state-v3"
    case = json.loads((folder / "case.json").read_text())
    (loader,) = resumed(
        case["state"], [(folder / "store", 3), (case["rows"], 1)], **case["options"]
    )
    assert [ids_of(batch) for batch in loader] == case["rest_of_epoch"]
