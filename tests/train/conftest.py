import pytest
import torch

import varlen
from tests.train.cases import LLAMA, WORDS, fresh, plain_loop, rows, samples_of_steps


@pytest.fixture(autouse=True)
def one_thread():
    """The models are so small that a second thread only waits."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def make_store(tmp_path_factory):
    def make(count=75, seed=0, tokenizer="bytes", **columns):
        path = tmp_path_factory.mktemp("data") / "store"
        columns = columns or {"prompt": "prompt", "completion": "text"}
        return varlen.prepare(list(rows(count, seed)), path, tokenizer=tokenizer, **columns)

    return make


@pytest.fixture(scope="session")
def store(make_store):
    """20 steps take several epochs of it, and an epoch's last step is short."""
    return make_store()


@pytest.fixture(scope="session")
def reference(store):
    """The model and metrics of a plain loop over the default config's unpadded samples."""
    model = fresh(LLAMA)
    return model, plain_loop(model, samples_of_steps(store))


@pytest.fixture(scope="session")
def masking(tmp_path_factory):
    """The folder of a BERT-style tokenizer for the test rows' words."""
    from transformers import BertTokenizer

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    folder = tmp_path_factory.mktemp("tokenizer")
    BertTokenizer({token: index for index, token in enumerate(tokens)}).save_pretrained(folder)
    return str(folder)
