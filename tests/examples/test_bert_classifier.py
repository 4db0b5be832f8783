import csv

import torch
from transformers import BertConfig, BertModel, pipeline

from examples import bert_classifier
from tests.data.loader.stores import scrambled, word_tokenizer

TOPICS = ["cats", "dogs", "fish, mostly"]


def write_csv(path, count, topics):
    """Each topic has its own ten words. Some texts are longer than the model takes."""
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for k, length in enumerate(scrambled(count, 2, 30)):
            topic = topics[k % len(topics)]
            words = scrambled(k + length, 0, 9)[k:] + 10 * topic
            writer.writerow([" ".join(f"w{word}" for word in words), TOPICS[topic]])
    return str(path)


def test_it_learns_and_its_result_loads(tmp_path, capsys):
    torch.manual_seed(0)
    model = tmp_path / "bert"
    sizes = {"hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 24}
    config = BertConfig(
        vocab_size=len(word_tokenizer(model)), num_hidden_layers=1, num_attention_heads=2, **sizes
    )
    BertModel(config).save_pretrained(model)
    train = write_csv(tmp_path / "train.csv", 600, [0, 1, 2])
    test = write_csv(tmp_path / "test.csv", 50, [2, 1])

    out = tmp_path / "out"
    bert_classifier.main([train, test, str(out), f"--model={model}", "--lr=5e-3", "--epochs=4"])

    assert "epoch 4: test accuracy 100.0%" in capsys.readouterr().out
    classify = pipeline("text-classification", model=str(out / "final"))
    assert [found["label"] for found in classify(["w1 w2 w3", "w25 w21 w22"])] == TOPICS[::2]
