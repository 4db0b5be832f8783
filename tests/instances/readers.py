"""Readers for the tests. They live here so that spawned workers can import them."""

import os
import random
import signal
import time

import torch

from varlen.instances import (
    DatasetReader,
    Instance,
    LabelField,
    MetadataField,
    MultiProcessDataLoader,
    PretrainedTransformerIndexer,
    PretrainedTransformerTokenizer,
    SingleIdTokenIndexer,
    TensorField,
    TextField,
    Vocabulary,
    WhitespaceTokenizer,
)

BERT = "google-bert/bert-base-uncased"


def sentence(number):
    return " ".join(f"w{(number + at) % 13}" for at in range(1 + number * 7 % 11))


class NumberReader(DatasetReader):
    """Reads `range(path)`. `before(worker, number)` runs ahead of each instance."""

    def __init__(self, model=None, before=None, manual=True, **options):
        super().__init__(
            manual_distributed_sharding=manual, manual_multiprocess_sharding=manual, **options
        )
        self.tokenizer = PretrainedTransformerTokenizer(model) if model else WhitespaceTokenizer()
        indexer = PretrainedTransformerIndexer(model) if model else SingleIdTokenIndexer()
        self.indexers = {"tokens": indexer}
        self.before = before

    def _read(self, count):
        numbers = range(count)
        for number in self.shard_iterable(numbers) if self.manual_distributed_sharding else numbers:
            if self.before:
                self.before(getattr(self.get_worker_info(), "id", None), number)
            yield self.text_to_instance(number)

    def text_to_instance(self, number):
        fields = {
            "source": TextField(self.tokenizer.tokenize(sentence(number))),
            "number": MetadataField(number),
            "tensor": TensorField(torch.tensor([number, -number])),
            "parity": LabelField("odd" if number % 2 else "even"),
        }
        return Instance(fields)

    def apply_token_indexers(self, instance):
        instance["source"].token_indexers = self.indexers


class ListReader(DatasetReader):
    """Reads the list that it is given as a path."""

    def _read(self, instances):
        return instances


class SetReader(NumberReader):
    """Reads in the order of a set of strings, which follows the interpreter's hash seed."""

    def _read(self, count):
        names = self.shard_iterable(set(map(str, range(count))))
        return map(self.text_to_instance, map(int, names))


class Wrapper(NumberReader):
    """Shares out by rank what another reader finds, or leaves that to the `inner` one."""

    def __init__(self, inner):
        super().__init__()
        self.reader, self.inner = NumberReader(), inner
        if not inner:
            self.reader._set_distributed_info(None)

    def _read(self, count):
        instances = self.reader._read(count)
        return instances if self.inner else self.shard_iterable(instances)


def vocabulary():
    return Vocabulary.from_instances(NumberReader().read(20))


def indexed_loader(count, reader=None, **options):
    loader = MultiProcessDataLoader(reader or NumberReader(), count, **options)
    loader.index_with(vocabulary())
    return loader


def numbers(loader):
    return [batch["number"] for batch in loader]


def flat(batches):
    return [number for batch in batches for number in batch]


def dawdle(worker, number):
    time.sleep(random.SystemRandom().random() * 0.003)


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)
