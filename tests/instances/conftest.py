import multiprocessing

import pytest

from tests.instances.readers import BERT
from varlen.instances import PretrainedTransformerTokenizer


@pytest.fixture(scope="session")
def bert(hub):
    """BERT's name. Its tokenizer is held meanwhile, so that it loads only once."""
    tokenizer = PretrainedTransformerTokenizer(hub(BERT))
    yield BERT
    del tokenizer


@pytest.fixture(autouse=True)
def no_worker_is_left():
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before
