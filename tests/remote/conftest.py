import gc
import shutil
import uuid

import pytest

from tests.data.prepare.making import json_lines, prepare, prose, write
from tests.remote import servers
from tests.train.conftest import one_thread  # noqa: F401


@pytest.fixture(autouse=True)
def on_loopback_alone(monkeypatch, tmp_path):
    """A test that starts no server reaches none, and each has a cache of its own."""
    for name, value in servers.environment(f"http://{servers.HOST}:1").items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("VARLEN_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("VARLEN_CACHE_GB", raising=False)
    servers.forget_clients()
    yield
    servers.forget_clients()


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    if servers.weed() is None:
        pytest.skip(servers.MISSING)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in servers.environment(f"http://{servers.HOST}:1").items():
            patch.setenv(name, value)
        server = servers.seaweed(tmp_path_factory.mktemp("s3"))
        endpoint = server.__enter__()
    yield endpoint
    server.__exit__(None, None, None)


@pytest.fixture
def proxy(s3_endpoint, on_loopback_alone, monkeypatch):
    """All of the test's S3 requests pass through it."""
    with servers.Server(s3_endpoint) as server:
        for name, value in servers.environment(server.url).items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def bucket(proxy):
    """The URL of an empty folder."""
    return f"s3://bucket/{uuid.uuid4().hex}"


@pytest.fixture
def web(tmp_path):
    """Serves the folder `web.source` at `web.url`."""
    (folder := tmp_path / "web").mkdir()
    with servers.Server(folder) as server:
        yield server


@pytest.fixture(scope="module", autouse=True)
def no_store_is_left():
    """The cache's thread ends with the last one."""
    yield
    gc.collect()


@pytest.fixture(scope="session")
def local(tmp_path_factory):
    """Some twenty shards of 200 KB, of which 16 KB are needed to plan."""
    texts = prose(240)
    rows = [{"prompt": f"Say: {text}", "completion": text * 60} for text in texts]
    file = write(tmp_path_factory.mktemp("local") / "rows.jsonl", json_lines(rows))
    store = prepare(file, file.parent / "store", shard_mb=0.08)
    assert len(store._shard_bytes) >= 16
    return store


@pytest.fixture
def url(local, web):
    shutil.copytree(local.path, web.source / "store")
    return f"{web.url}/store"
