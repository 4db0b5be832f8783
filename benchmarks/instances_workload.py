"""One program for both varlen.instances and AllenNLP, whose old Python runs this file."""

import gc
import hashlib
import json
import sys
import time
from types import SimpleNamespace

BATCH_SIZE = 64


def make_reader(api, model):
    class Reader(api.DatasetReader):
        def __init__(self):
            super().__init__(manual_distributed_sharding=True, manual_multiprocess_sharding=True)
            self.tokenizer = api.PretrainedTransformerTokenizer(model)
            self.indexers = {"tokens": api.PretrainedTransformerIndexer(model)}

        def _read(self, file_path):
            with open(file_path, encoding="utf-8") as lines:  # noqa: PTH123
                for row in map(json.loads, self.shard_iterable(lines)):
                    text = self.tokenizer.tokenize(f"{row['question']}\n{row['answer']}")
                    steps = api.LabelField(str(row["answer"].count("\n")))
                    yield api.Instance({"text": api.TextField(text), "steps": steps})

        def apply_token_indexers(self, instance):
            instance["text"].token_indexers = self.indexers

    return Reader()


def load(api, reader, path, workers):
    """A loader, the seconds it took to read, and those until its first batch."""
    gc.collect()
    start = time.perf_counter()
    loader = api.MultiProcessDataLoader(
        reader, path, batch_size=BATCH_SIZE, num_workers=workers, quiet=True
    )
    read = time.perf_counter() - start
    loader.index_with(api.Vocabulary.from_instances(loader.iter_instances()))
    next(iter(loader))
    return loader, read, time.perf_counter() - start


def epoch(batches):
    for _ in batches:
        pass


def digest(batches):
    total = hashlib.sha256()
    for batch in batches:
        text = batch["text"]["tokens"]
        for tensor in text["token_ids"], text["mask"], text["type_ids"], batch["steps"]:
            total.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode() + tensor.numpy().tobytes())
    return total.hexdigest()


def run_allennlp(model, path):
    from allennlp import data
    from allennlp.data import data_loaders, fields, token_indexers, tokenizers

    modules = data, data_loaders, fields, token_indexers, tokenizers
    api = SimpleNamespace(**{k: v for module in modules for k, v in vars(module).items()})
    reader = make_reader(api, model)
    result = {"workers": load(api, reader, path, 2)[1:]}
    loader, *result["alone"] = load(api, reader, path, 0)
    result["digest"] = digest(loader)
    loader.shuffle = True
    start = time.perf_counter()
    epoch(loader)
    result["epoch"] = time.perf_counter() - start
    print(json.dumps(result))


if __name__ == "__main__":
    run_allennlp(*sys.argv[1:])
