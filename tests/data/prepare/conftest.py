import functools
import gc

import pytest


@pytest.fixture(autouse=True)
def _quick_collections():
    """Loading a vocabulary sets off full collections, which would walk all of torch each time."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "store"


@pytest.fixture(scope="session")
def load(hub):
    """load(name) is Hugging Face's own tokenizer: the oracle."""
    from transformers import AutoTokenizer

    return functools.cache(lambda name: AutoTokenizer.from_pretrained(hub(name)))
