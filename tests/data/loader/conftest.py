import pytest

import varlen
from benchmarks.workloads import long_tail_lengths
from tests.data.loader.stores import scrambled, sentences, token_store, word_tokenizer
from varlen.data.loader import planner


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """150 samples of 1 to 60 tokens, about a third of which are a prompt."""
    lengths = scrambled(150, 1, 60)
    return token_store(tmp_path_factory.mktemp("small") / "store", lengths, lengths // 3)


@pytest.fixture(scope="session")
def long_tail(tmp_path_factory):
    return token_store(tmp_path_factory.mktemp("tail") / "store", long_tail_lengths(20_000))


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return str(folder), word_tokenizer(folder)


@pytest.fixture(scope="session")
def words(tmp_path_factory, bert):
    rows = [{"text": text} for text in sentences(300, 90)]
    out = tmp_path_factory.mktemp("words") / "store"
    return varlen.prepare(rows, out, tokenizer=bert[0], text="text")


@pytest.fixture
def tiny_windows(monkeypatch):
    """Makes a small store take many windows, so that steps straddle them."""
    monkeypatch.setattr(planner, "_WINDOW_PIECES", (23, 23))
