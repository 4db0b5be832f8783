import itertools

import pytest

from tests.instances.readers import ListReader, NumberReader
from varlen.instances import ConfigurationError, DatasetReader, DistributedInfo, WorkerInfo


@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.parametrize("limit", [None, 0, 1, 17, 1000])
@pytest.mark.parametrize(("ranks", "workers"), [(1, 1), (1, 3), (4, 1), (4, 2)])
def test_shares_make_up_the_first_max_instances(manual, limit, ranks, workers):
    expected = list(range(30))[:limit]
    for rank, worker in itertools.product(range(ranks), range(workers)):
        reader = NumberReader(manual=manual, max_instances=limit)
        reader._set_distributed_info(DistributedInfo(ranks, rank))
        reader._set_worker_info(WorkerInfo(workers, worker))
        read = [instance["number"].metadata for instance in reader.read(30)]
        assert read == expected[rank::ranks][worker::workers]


@pytest.mark.parametrize("flag", ["manual_distributed_sharding", "manual_multiprocess_sharding"])
def test_shard_iterable_needs_both_flags(flag):
    with pytest.raises(ValueError, match="needs both"):
        ListReader(**{flag: True}).shard_iterable([])


@pytest.mark.parametrize("result", [None, [{"text": "a"}]])
def test_read_must_give_instances(result):
    with pytest.raises(TypeError, match=r"ListReader\._read\(\) must yield instances"):
        list(ListReader().read(result))


def test_readers_register_by_name():
    assert DatasetReader.register("test list")(ListReader) is ListReader
    assert DatasetReader.by_name("test list") is ListReader
    with pytest.raises(ConfigurationError, match="already registered"):
        DatasetReader.register("test list")(NumberReader)
    with pytest.raises(ConfigurationError, match=r"there are: .*test list"):
        DatasetReader.by_name("test lost")
