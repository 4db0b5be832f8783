"""A two-level bidirectional LSTM: words to sentences, sentences to documents, with no padding.

`reduce_catted_sequences` packs the sentences of all documents, and orders them so that the first
LSTM's final states are already the data of a packed batch of documents.
"""

import torch
from torch import Tensor, nn

from varlen import ragged


class DocumentEncoder(nn.Module):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.words = nn.LSTM(width, width, bidirectional=True)
        self.sentences = nn.LSTM(2 * width, width, bidirectional=True)

    def forward(self, documents: list[ragged.Ragged]) -> Tensor:
        """From each document's sentences of word ids to `[documents, 2 * width]`."""
        words = ragged.reduce_catted_sequences(documents)
        _, (states, _) = self.words(words._replace(data=self.embedding(words.data)))
        # Packing the sentence counts gives the batch sizes and the order of the documents.
        outline = ragged.pack_sequence([document.token_sizes for document in documents])
        _, (states, _) = self.sentences(outline._replace(data=torch.cat(tuple(states), -1)))
        return torch.cat(tuple(states), -1)


def random_document(vocabulary: int) -> ragged.Ragged:
    lengths = torch.randint(1, 9, (int(torch.randint(1, 6, ())),))
    return ragged.cat_sequence([torch.randint(vocabulary, (n,)) for n in lengths.tolist()])


def main() -> None:
    """Learns whether a document holds the word 0."""
    torch.manual_seed(0)
    encoder, classifier = DocumentEncoder(vocabulary=20, width=16), nn.Linear(32, 1)
    optimizer = torch.optim.Adam([*encoder.parameters(), *classifier.parameters()], lr=0.02)
    for step in range(41):
        documents = [random_document(20) for _ in range(32)]
        labels = torch.stack([(document.data == 0).any() for document in documents]).float()
        logits = classifier(encoder(documents)).squeeze(-1)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
