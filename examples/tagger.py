"""Trains a BiLSTM part-of-speech tagger with varlen.instances and varlen.ragged.

The sentences come from a toy grammar, and a word's tag is the rule that produced it. Every noun is
also a verb, so only a model that reads the context can tag them.

    python examples/tagger.py
"""

import random
import tempfile
from pathlib import Path

import torch
from torch import nn

from varlen import ragged
from varlen.instances import (
    BucketBatchSampler,
    DatasetReader,
    Instance,
    MultiProcessDataLoader,
    SequenceLabelField,
    SingleIdTokenIndexer,
    TextField,
    Token,
    Vocabulary,
)

WORDS = {
    "DET": ["the", "some", "those"],
    "ADJ": ["old", "green", "quiet"],
    "NOUN": ["ducks", "watches", "books", "flies", "parks"],
    "VERB": ["ducks", "watches", "books", "flies", "parks"],
    "ADP": ["near", "behind"],
}


def write_corpus(path, sentences, rng):
    """One sentence a line, as `the/DET ducks/NOUN ...`."""

    def phrase():
        tags = ["DET"] * rng.randint(0, 1) + ["ADJ"] * rng.randint(0, 2) + ["NOUN"]
        return [*tags, "ADP", *phrase()] if rng.random() < 0.3 else tags

    with path.open("w") as file:
        for _ in range(sentences):
            tags = [*phrase(), "VERB", *phrase()]
            print(*(f"{rng.choice(WORDS[tag])}/{tag}" for tag in tags), file=file)


class TaggedLines(DatasetReader):
    def __init__(self):
        super().__init__(manual_distributed_sharding=True, manual_multiprocess_sharding=True)
        self.indexers = {"ids": SingleIdTokenIndexer()}

    def _read(self, file_path):
        with file_path.open() as lines:
            for line in self.shard_iterable(lines):
                words, tags = zip(*(pair.split("/") for pair in line.split()), strict=True)
                yield self.text_to_instance(words, tags)

    def text_to_instance(self, words, tags):
        text = TextField([Token(word) for word in words])
        return Instance({"words": text, "tags": SequenceLabelField(tags, text, "tags")})

    def apply_token_indexers(self, instance):
        instance["words"].token_indexers = self.indexers


class Tagger(nn.Module):
    def __init__(self, vocab, width=32):
        super().__init__()
        self.embed = nn.Embedding(vocab.get_vocab_size("tokens"), width)
        self.lstm = nn.LSTM(width, width, bidirectional=True)
        self.classify = nn.Linear(2 * width, vocab.get_vocab_size("tags"))

    def forward(self, batch):
        """Logits `[T, tags]` and true tags `[T]` for the batch's T words; padding is never run."""
        ids = batch["words"]["ids"]["tokens"]
        lengths = (ids != 0).sum(dim=1)
        words = ragged.pack_padded_sequence(ids, lengths, batch_first=True)
        states, _ = self.lstm(words._replace(data=self.embed(words.data)))
        states, _ = ragged.cat_packed_sequence(states)
        tags, _ = ragged.cat_padded_sequence(batch["tags"], lengths, batch_first=True)
        return self.classify(states), tags


def main():
    torch.manual_seed(0)
    rng, reader = random.Random(0), TaggedLines()
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(Path(folder, "train"), 1000, rng)
        write_corpus(Path(folder, "test"), 200, rng)
        train = MultiProcessDataLoader(
            reader,
            Path(folder, "train"),
            batch_sampler=BucketBatchSampler(32),
            num_workers=2,
            seed=0,
        )
        test = MultiProcessDataLoader(reader, Path(folder, "test"), batch_size=64)
    vocab = Vocabulary.from_instances(train.iter_instances())
    train.index_with(vocab)
    test.index_with(vocab)

    model = Tagger(vocab)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(1, 4):
        for batch in train:
            optimizer.zero_grad()
            nn.functional.cross_entropy(*model(batch)).backward()
            optimizer.step()
        with torch.no_grad():
            right = torch.cat([logits.argmax(dim=1) == tags for logits, tags in map(model, test)])
        accuracy = right.float().mean().item()
        print(f"epoch {epoch}: {accuracy:.1%} of {len(right)} test words are tagged correctly")
    return accuracy


if __name__ == "__main__":
    main()
