import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.instances.readers import ListReader, flat, indexed_loader, numbers
from varlen.instances import (
    BatchSampler,
    BucketBatchSampler,
    ConfigurationError,
    Instance,
    MaxTokensBatchSampler,
    MetadataField,
    TextField,
    Token,
)


def sized(*lengths, **more):
    fields = {"text": lengths, **more}
    return [
        Instance(
            {name: TextField([Token("a")] * n, {}) for name, n in zip(fields, row, strict=True)}
        )
        for row in zip(*fields.values(), strict=True)
    ]


def test_buckets_without_shuffling():
    instances = sized(4, 4, 3, 9, 1)
    sampler = BucketBatchSampler(2, shuffle=False)
    assert list(sampler.get_batch_indices(instances)) == [[4, 2], [0, 1], [3]]
    sampler = BucketBatchSampler(2, padding_noise=0, drop_last=True)
    assert sorted(sampler.get_batch_indices(instances)) == [[0, 1], [4, 2]]
    assert sampler.get_num_batches(instances) == 2


def test_later_keys_break_ties():
    sampler = BucketBatchSampler(2, ["text", "other"], shuffle=False)
    instances = sized(2, 2, 2, 1, other=[9, 1, 5, 7])
    assert list(sampler.get_batch_indices(instances)) == [[3, 1], [2, 0]]


def test_noise_mixes_only_near_lengths():
    instances = sized(*[100, 101] * 20, *[200] * 40)
    batches = list(BucketBatchSampler(20).get_batch_indices(instances))
    kinds = sorted(sorted({len(instances[row]["text"]) for row in rows}) for rows in batches)
    assert kinds == [[100, 101], [100, 101], [200], [200]]


def test_the_longest_padded_field_is_guessed():
    instances = sized(1, 2, passage=[5, 1])
    for instance in instances:
        instance.add_field("id", MetadataField(7))
        instance.add_field("raw", MetadataField("a long string"))
    sampler = BucketBatchSampler(1, shuffle=False)
    assert list(sampler.get_batch_indices(instances)) == [[1], [0]]
    assert sampler.sorting_keys == ["passage"]
    with pytest.raises(ConfigurationError, match="'txt' is not a field"):
        BucketBatchSampler(1, ["txt"]).get_batch_indices(instances)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12)), min_size=1), st.booleans())
def test_max_tokens_bounds_every_key(pairs, noisy):
    first, second = zip(*pairs, strict=True)
    sampler = MaxTokensBatchSampler(24, ["text", "other"], 0.5 * noisy)
    batches = list(sampler.get_batch_indices(sized(*first, other=second)))
    assert sorted(flat(batches)) == list(range(len(pairs)))
    assert all(len(rows) * max(max(pairs[row]) for row in rows) <= 24 for rows in batches)


def test_an_overlong_instance_is_alone():
    with pytest.warns(UserWarning, match="longer than max_tokens=8"):
        batches = MaxTokensBatchSampler(8, padding_noise=0).get_batch_indices(sized(4, 4, 3, 9, 1))
    assert sorted(batches) == [[0, 1], [3], [4, 2]]


def test_len_is_exact_under_noise():
    loader = indexed_loader(200, batch_sampler=MaxTokensBatchSampler(24, padding_noise=0.9), seed=0)
    counts = set()
    for _ in range(6):
        promised = len(loader)
        assert [len(loader) for _ in loader] == [promised] * promised
        counts.add(promised)
    assert len(counts) > 1


@pytest.mark.parametrize("base", [BatchSampler, BucketBatchSampler])
def test_a_users_sampler(base):
    class Given(base):
        def __init__(self, batches):
            self.batches, self.batch_size, self.drop_last = batches, 1, False

        def get_batch_indices(self, instances):
            return self.batches

    assert numbers(indexed_loader(3, batch_sampler=Given([[2, 2], [0]]))) == [[2, 2], [0]]
    with pytest.raises(ValueError, match=r"Given gave the batch \[3\]"):
        list(indexed_loader(sized(1, 2, 3), ListReader(), batch_sampler=Given([[3]])))
