"""Fine-tunes a BERT classifier on a CSV file with the columns `text` and `label`.

    python examples/bert_classifier.py train.csv test.csv runs/classifier

The labels may be class names or numbers. The result loads in `transformers.pipeline`.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification

import varlen


@torch.no_grad()
def accuracy(model, loader):
    model.eval()
    right = total = 0
    for batch in loader:
        right += (model(**batch).logits.argmax(1) == batch["labels"]).sum()
        total += len(batch.sample_ids)
    return float(right) / total


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--lr", type=float, default=3e-5)
    options = parser.parse_args(argv)

    reading = {"tokenizer": options.model, "text": "text", "label": "label"}
    train = varlen.prepare(options.train, options.out / "train.store", **reading)
    # With the training set's numbering, even if a class is missing from this file.
    test = varlen.prepare(
        options.test, options.out / "test.store", classes=train.classes, **reading
    )

    device = "cuda" if torch.cuda.is_available() else "cpu"
    names = train.classes or map(str, range(train.num_labels))
    model = AutoModelForSequenceClassification.from_pretrained(
        options.model, id2label=dict(enumerate(names))
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)

    batching = {
        "batch_size": 32,
        "layout": "padded",
        "max_length": model.config.max_position_embeddings,
        "overlong": "truncate",
        "device": device,
    }
    train_loader = varlen.Loader(train, **batching)
    test_loader = varlen.Loader(test, shuffle=False, bucket=True, **batching)
    for epoch in range(1, options.epochs + 1):
        model.train()
        for batch in train_loader:
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        print(f"epoch {epoch}: test accuracy {accuracy(model, test_loader):.1%}")

    model.save_pretrained(options.out / "final")
    train.save_tokenizer(options.out / "final")


if __name__ == "__main__":
    main()
