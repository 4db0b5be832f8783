import itertools
import multiprocessing
import os
import pickle
import random
from collections import UserDict

import pytest
import torch
import torch.distributed as dist

from tests.instances.readers import (
    ListReader,
    NumberReader,
    SetReader,
    Wrapper,
    dawdle,
    flat,
    indexed_loader,
    numbers,
    sentence,
    vocabulary,
)
from varlen.instances import (
    BucketBatchSampler,
    ConfigurationError,
    Instance,
    LabelField,
    MetadataField,
    MultiProcessDataLoader,
    SimpleDataLoader,
    SingleIdTokenIndexer,
    TensorField,
    Vocabulary,
)

MODES = pytest.mark.parametrize("limit", [None, 12], ids=["eager", "streaming"])


@MODES
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
@pytest.mark.parametrize("workers", [0, 1, 2])
def test_each_instance_comes_once_an_epoch(bert, workers, start_method, limit):
    reader = NumberReader(bert)
    hugging_face = reader.tokenizer.tokenizer
    expected = hugging_face([sentence(n) for n in range(50)])["input_ids"]  # starts its threads
    loader = MultiProcessDataLoader(
        reader,
        50,
        batch_size=4,
        shuffle=True,
        num_workers=workers,
        start_method=start_method,
        max_instances_in_memory=limit,
    )
    assert len(loader._instances or ()) == (0 if limit else 50)
    vocab = vocabulary()
    loader.index_with(vocab)
    epochs = [list(loader), list(loader)]
    for batches in epochs:
        assert sorted(flat(numbers(batches))) == list(range(50))
        for batch in batches:
            text = batch["source"]["tokens"]
            for row, number in enumerate(batch["number"]):
                assert text["token_ids"][row][text["mask"][row]].tolist() == expected[number]
                assert batch["tensor"][row].tolist() == [number, -number]
    assert numbers(epochs[0]) != numbers(epochs[1])
    assert vocab.get_vocab_size("tags") == len(hugging_face)


def run_rank(rank, store, bert, start_method, cases, results):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    seen = []
    for workers, limit in cases:
        loader = indexed_loader(
            51,
            NumberReader(bert),
            batch_size=4,
            shuffle=True,
            num_workers=workers,
            start_method=start_method,
            max_instances_in_memory=limit,
        )
        seen.append([sorted(flat(numbers(loader))) for _ in range(2)])
    results.send(seen)


MANY_CORES = pytest.mark.skipif(
    len(os.sched_getaffinity(0)) < 4 and os.environ.get("VARLEN_SLOW") != "1",
    reason="starts 16 interpreters; VARLEN_SLOW=1 runs it on few cores",
)


@pytest.mark.parametrize(
    ("start_method", "cases"),
    [
        ("fork", list(itertools.product([0, 1, 2], [None, 12]))),
        ("spawn", [(0, None), (0, 12), (1, None)]),
        pytest.param("spawn", [(1, 12), (2, None), (2, 12)], marks=MANY_CORES),
    ],
    ids=["fork", "spawn", "more spawn"],
)
def test_two_ranks_share_the_instances(tmp_path, bert, start_method, cases):
    arguments = tmp_path / "store", bert, start_method, cases
    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe(duplex=False) for _ in range(2)]
    ranks = [
        context.Process(target=run_rank, args=(rank, *arguments, pipes[rank][1]))
        for rank in range(2)
    ]
    for process, (_, far) in zip(ranks, pipes, strict=True):
        process.start()
        far.close()
    for rank, (near, _) in enumerate(pipes):
        assert near.recv() == [[list(range(rank, 51, 2))] * 2] * len(cases)
        ranks[rank].join()


@pytest.mark.parametrize(
    ("inner", "workers", "start_method"),
    [(False, 0, "fork"), (False, 2, "fork"), (True, 1, "fork"), (True, 1, "spawn")],
)
def test_a_reader_inside_another_shares_by_rank_once(monkeypatch, inner, workers, start_method):
    for name, value in {"is_initialized": True, "get_rank": 1, "get_world_size": 3}.items():
        monkeypatch.setattr(dist, name, lambda value=value: value)
    options = {"batch_size": 9, "num_workers": workers, "start_method": start_method}
    assert numbers(indexed_loader(12, Wrapper(inner), **options)) == [[1, 4, 7, 10]]


@MODES
@pytest.mark.parametrize("bucket", [False, True])
@pytest.mark.parametrize("seed", [None, 5], ids=["random.seed", "seed"])
def test_a_seed_fixes_the_order_whatever_the_workers(limit, bucket, seed):
    def run(workers, shift=0):
        random.seed(shift if seed is None else None)
        options = {"batch_size": 4, "shuffle": True}
        loader = indexed_loader(
            41,
            NumberReader(before=dawdle),
            **({"batch_sampler": BucketBatchSampler(4)} if bucket else options),
            num_workers=workers,
            max_instances_in_memory=limit,
            seed=None if seed is None else seed + shift,
        )
        return numbers(loader), numbers(loader)

    first = run(0)
    assert first == run(2) == run(3)
    assert not {str(epoch) for epoch in first} & {str(epoch) for epoch in run(0, shift=1)}


@MODES
def test_a_reader_that_shuffles_before_sharding_loses_nothing(limit):
    class Shuffling(NumberReader):
        def _read(self, count):
            order = random.sample(range(count), count)
            return map(self.text_to_instance, self.shard_iterable(order))

    loader = indexed_loader(
        30, Shuffling(), batch_size=4, num_workers=2, max_instances_in_memory=limit
    )
    assert sorted(flat(numbers(loader))) == list(range(30))


def test_spawned_workers_agree_on_the_order_of_a_set(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    loader = indexed_loader(60, SetReader(), batch_size=4, num_workers=2, start_method="spawn")
    assert sorted(flat(numbers(loader))) == list(range(60))
    assert "PYTHONHASHSEED" not in os.environ


@MODES
def test_workers_may_have_uneven_shares(limit):
    class Uneven(NumberReader):
        def _read(self, shares):
            return map(self.text_to_instance, shares[self.get_worker_info().id])

    shares = [[0, 2], [], [1, 3, *range(4, 200)]]
    loader = indexed_loader(
        shares, Uneven(), batch_size=7, num_workers=3, max_instances_in_memory=limit
    )
    assert flat(numbers(loader)) == list(range(200))


def test_workers_share_out_a_reader_that_does_not():
    with pytest.warns(UserWarning, match="shard_iterable"):
        loader = indexed_loader(9, NumberReader(manual=False), batch_size=9, num_workers=2)
    assert numbers(loader) == [list(range(9))]


@MODES
@pytest.mark.parametrize("drop_last", [False, True])
def test_only_the_last_batch_is_short(limit, drop_last):
    loader = indexed_loader(
        33, batch_size=5, drop_last=drop_last, shuffle=True, max_instances_in_memory=limit
    )
    assert [len(batch) for batch in numbers(loader)] == [5] * 6 + [3] * (not drop_last)
    assert [instance["number"].metadata for instance in loader.iter_instances()] == list(range(33))
    if limit:
        with pytest.raises(TypeError, match="no length"):
            len(loader)
    else:
        assert len(loader) == 7 - drop_last


@MODES
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_per_epoch_goes_on_and_wraps_round(limit, workers):
    loader = indexed_loader(
        10, batch_size=2, batches_per_epoch=3, num_workers=workers, max_instances_in_memory=limit
    )
    assert len(loader) == 3
    epochs = [flat(numbers(loader)) for _ in range(3)]
    assert epochs == [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 0, 1], [2, 3, 4, 5, 6, 7]]
    assert flat(numbers(pickle.loads(pickle.dumps(loader))))[:2] == [0, 1]


@MODES
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_per_epoch_goes_on_however_the_iterators_end(limit, workers):
    loader = indexed_loader(
        99, batch_size=2, batches_per_epoch=2, num_workers=workers, max_instances_in_memory=limit
    )
    peek = iter(loader)
    batches = [next(peek), *loader]
    del peek
    for _ in range(3):
        batches += itertools.islice(loader, len(loader))  # which never sees the iterator's end
    assert flat(numbers(batches)) == list(range(18))


@MODES
def test_epochs_that_overlap_have_orders_of_their_own(limit):
    options = {"batch_size": 4, "shuffle": True, "seed": 1, "max_instances_in_memory": limit}
    loader, twin = indexed_loader(24, **options), indexed_loader(24, **options)
    first, second = map(numbers, zip(*zip(loader, loader, strict=True), strict=True))
    assert first == numbers(twin) != second == numbers(twin)


def test_batches_per_epoch_shuffles_each_pass_anew():
    order = flat(numbers(indexed_loader(20, batch_size=5, shuffle=True, batches_per_epoch=8)))
    assert sorted(order[:20]) == sorted(order[20:]) == list(range(20))
    assert order[:20] != order[20:]


@MODES
@pytest.mark.parametrize("workers", [0, 2])
def test_no_instances(limit, workers):
    options = {"num_workers": workers, "max_instances_in_memory": limit}
    assert list(indexed_loader(0, batch_size=2, shuffle=True, **options)) == []
    assert list(indexed_loader(0, batch_sampler=BucketBatchSampler(2), **options)) == []
    with pytest.raises(ValueError, match="too few instances"):
        list(indexed_loader(0, batch_size=2, batches_per_epoch=1, **options))


@MODES
@pytest.mark.parametrize("workers", [0, 2])
def test_each_instance_is_indexed_once(limit, workers):
    calls = multiprocessing.Value("i", 0)

    class Counting(SingleIdTokenIndexer):
        def tokens_to_indices(self, tokens, vocabulary):
            assert type(tokens) is list
            with calls.get_lock():
                calls.value += 1
            return super().tokens_to_indices(tokens, vocabulary)

    reader = NumberReader()
    reader.indexers = {"tokens": Counting()}
    loader = indexed_loader(
        30, reader, batch_size=4, num_workers=workers, max_instances_in_memory=limit
    )
    assert len(numbers(loader) + numbers(loader)) == 16
    assert calls.value == (60 if limit else 30)


def test_a_second_vocabulary_replaces_the_first():
    loader = indexed_loader(2, batch_size=2)
    assert next(iter(loader))["parity"].tolist() == [0, 1]
    loader.index_with(Vocabulary(tokens_to_add={"labels": ["odd", "even"]}))
    assert next(iter(loader))["parity"].tolist() == [1, 0]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_second_vocabulary_reaches_instances_that_a_streamed_reader_keeps(workers):
    instances = [Instance({"y": LabelField("odd")})]
    instances[0].index_fields(vocabulary())
    options = {"batch_size": 1, "num_workers": workers, "max_instances_in_memory": 1}
    loader = indexed_loader(instances, ListReader(), **options)
    assert next(iter(loader))["y"].tolist() == [1]
    loader.index_with(Vocabulary(tokens_to_add={"labels": ["odd", "even"]}))
    assert next(iter(loader))["y"].tolist() == [0]


@pytest.mark.parametrize("per_epoch", [None, 1])
@pytest.mark.parametrize("how", ["add_field", "with a vocabulary", "index_fields", "lent"])
def test_a_changed_field_shows_in_the_next_epoch(how, per_epoch):
    loader = indexed_loader(4, batch_size=2, batches_per_epoch=per_epoch)
    instances, unfinished = list(loader.iter_instances()), loader.iter_instances()
    assert list(loader)[-1]["parity"].tolist() == [0, 1]
    for instance in instances:
        if how == "lent":
            next(unfinished).fields["parity"] = LabelField(1, skip_indexing=True)
            continue
        vocab = vocabulary() if how == "with a vocabulary" else None
        instance.add_field("parity", LabelField("odd"), vocab)
        if how == "index_fields":
            instance.index_fields(vocabulary())
    last = list(loader)[-1]
    assert (last["number"], last["parity"].tolist()) == ([2, 3], [1, 1])


def test_changes_to_the_instances_reach_the_batches():
    loader = indexed_loader(2, batch_size=2)
    instances = list(loader.iter_instances())
    list(loader)
    for instance in instances:
        instance.add_field("extra", LabelField("odd"))
    assert next(iter(loader))["extra"].tolist() == [1, 1]
    for instance in loader.iter_instances():
        instance["tensor"].tensor += 1
    assert next(iter(loader))["tensor"].tolist() == [[1, 1], [2, 0]]
    loader._instances.reverse()
    assert numbers(loader) == [[1, 0]]


def test_changing_a_batch_changes_no_other():
    loader = indexed_loader(3, batch_size=3)
    for batch in loader:
        batch["tensor"].zero_()
        batch["source"]["tokens"]["tokens"].zero_()
    (batch,) = loader
    assert batch["tensor"][:, 0].tolist() == [0, 1, 2]
    assert batch["source"]["tokens"]["tokens"][:, 0].all()


def test_instances_need_to_be_alike_only_within_a_batch():
    instances = [Instance({name: MetadataField(name)}) for name in "aab"]
    assert list(indexed_loader(instances, ListReader(), batch_size=2)) == [
        {"a": ["a", "a"]},
        {"b": ["b"]},
    ]
    with pytest.raises(ConfigurationError, match=r"number 2 has \{'b'"):
        list(indexed_loader(instances, ListReader(), batch_size=3))


@MODES
def test_a_collate_function_gets_indexed_instances(limit):
    loader = indexed_loader(5, batch_size=5, num_workers=2, max_instances_in_memory=limit)
    loader.collate_fn = lambda instances: instances
    expected = list(NumberReader().read(5))
    for instance in expected:
        instance.index_fields(vocabulary())
    assert list(loader) == [expected]


def test_iterating_needs_a_vocabulary():
    with pytest.raises(ValueError, match=r"Did you forget to call DataLoader\.index_with"):
        list(MultiProcessDataLoader(NumberReader(), 3, batch_size=1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give batch_size or batch_sampler"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"batch_size": 1, "num_workers": -1}, "num_workers must be at least 0"),
        ({"batch_size": 1, "batches_per_epoch": 0}, "batches_per_epoch"),
        ({"batch_size": 8, "max_instances_in_memory": 4}, "in_memory must be at least 8"),
        ({"batch_size": 1, "start_method": "thread"}, "start_method"),
        ({"batch_sampler": BucketBatchSampler(2), "shuffle": True}, "mutually exclusive"),
        (
            {"batch_sampler": BucketBatchSampler(8, drop_last=True), "max_instances_in_memory": 4},
            "in_memory must be at least 8",
        ),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        MultiProcessDataLoader(NumberReader(), 3, **options)


def test_simple_loader():
    loader = SimpleDataLoader.from_dataset_reader(NumberReader(), 5, batch_size=2)
    loader.index_with(vocabulary())
    assert numbers(loader) == [[0, 1], [2, 3], [4]]
    assert numbers(SimpleDataLoader(loader.instances[3:], 2)) == [[3, 4]]


@pytest.mark.parametrize("device", ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_every_tensor_goes_to_the_device(device):
    notes = [{"weight": torch.tensor([number / 2]), "name": "x"} for number in range(2)]
    instances = list(NumberReader().read(2))
    for instance, note in zip(instances, notes, strict=True):
        instance.add_field("note", MetadataField(note))
        instance.add_field("half", TensorField(torch.ones(3), dtype=torch.bfloat16))
        instance.add_field("nothing", TensorField(torch.ones(0)))
    loader = indexed_loader(instances, ListReader(), batch_size=2)

    def tensors(batch):
        plain = [batch[name] for name in ("tensor", "parity", "half", "nothing")]
        return [*plain, batch["source"]["tokens"]["tokens"], batch["note"][1]["weight"]]

    expected = tensors(*loader)
    loader.set_target_device(device)
    for got, wanted in zip(tensors(*loader), expected, strict=True):
        torch.testing.assert_close(got, wanted.to(device), rtol=0, atol=0)
    assert notes[1]["weight"].is_cpu


def test_a_collate_functions_own_containers_go_to_the_device():
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(1), torch.ones(2)], enforce_sorted=False)
    given = UserDict(ids=torch.ones(2), packed=packed)  # as transformers' BatchEncoding is
    (batch,) = indexed_loader(1, batch_size=1, cuda_device="meta", collate_fn=lambda _: given)
    assert type(batch) is UserDict
    devices = [tensor.device.type for tensor in (batch["ids"], *batch["packed"], given["ids"])]
    assert devices == ["meta", "meta", "cpu", "meta", "meta", "cpu"]


@pytest.mark.cuda
@MODES
def test_cuda_device_with_forked_workers(limit):
    torch.zeros(1, device="cuda")
    loader = indexed_loader(
        40, batch_size=4, num_workers=2, cuda_device=0, max_instances_in_memory=limit
    )
    for _ in range(2):  # the second epoch's workers inherit the stream and the pinned memory
        batches = [batch["tensor"] for batch in loader]
        assert {batch.device for batch in batches} == {torch.device("cuda:0")}
        assert torch.cat(batches)[:, 0].tolist() == list(range(40))
