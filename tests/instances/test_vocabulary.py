import gzip
import json
import pickle
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from varlen.instances import (
    ConfigurationError,
    Instance,
    LabelField,
    SingleIdTokenIndexer,
    TextField,
    Vocabulary,
    WhitespaceTokenizer,
)

FIXTURES = Path(__file__).parents[1] / "fixtures"
SPECIAL = ["@@PADDING@@", "@@UNKNOWN@@"]
AWKWARD = ["two words", " edge ", "line\nbreak", "\n", "", "tab\t", "a\u2028b", "é猫"]
NEED_QUOTING = ["return\r", "@@NEWLINE@@", "half\ud83d", '@@JSON@@"x"']


def instances(*lines):
    for line in lines:
        words = TextField(WhitespaceTokenizer().tokenize(line), {"w": SingleIdTokenIndexer()})
        yield Instance({"text": words, "label": LabelField(line[0].upper())})


def tokens(vocab, namespace="tokens"):
    found = [
        vocab.get_token_from_index(n, namespace) for n in range(vocab.get_vocab_size(namespace))
    ]
    assert [vocab.get_token_index(token, namespace) for token in found] == list(range(len(found)))
    return found


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "c b a d"),
        ({"min_count": {"tokens": 2}}, "c b a"),
        ({"max_vocab_size": {"tokens": 2}}, "c b"),
        ({"max_vocab_size": 2, "tokens_to_add": {"tokens": ["z", "c"]}}, "c b z"),
    ],
)
def test_frequent_tokens_come_first(options, expected):
    vocab = Vocabulary.from_instances(instances("b a c", "c c b a d"), **options)
    assert tokens(vocab) == SPECIAL + expected.split()
    assert tokens(vocab, "labels") == ["B", "C"]
    assert vocab.get_token_index("never seen") == 1
    assert pickle.loads(pickle.dumps(vocab)) == vocab


def test_namespaces():
    names = ["pos_tags", "labels", "tags_seen", "tokens"]
    vocab = Vocabulary(tokens_to_add={name: ["x"] for name in names})
    assert [vocab.get_token_index("x", name) for name in names] == [0, 0, 2, 2]
    with pytest.raises(KeyError, match="'y' not found in vocab namespace 'labels'"):
        vocab.get_token_index("y", "labels")
    with pytest.raises(ConfigurationError, match="min_count names"):
        Vocabulary.from_instances(instances("a"), min_count={"words": 2})


def test_extending_keeps_ids(tmp_path):
    vocab = Vocabulary.from_instances(instances("a b"))
    vocab.save_to_files(tmp_path)
    extended = Vocabulary.from_files_and_instances(instances("c c b"), tmp_path)
    assert tokens(extended) == [*SPECIAL, "a", "b", "c"]
    vocab.extend_from_vocab(extended)
    assert vocab == extended
    with pytest.raises(ConfigurationError, match="'tokens' is padded"):
        vocab.extend_from_vocab(Vocabulary(non_padded_namespaces=["tokens"]))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "a b"),
        ({"only_include_pretrained_words": True, "min_count": 1}, "b"),
        ({"min_pretrained_embeddings": {"tokens": 1}}, "a b z"),
    ],
)
def test_words_of_an_embedding_file(tmp_path, options, expected):
    (tmp_path / "e.gz").write_bytes(gzip.compress(b"2 2\nz 0.1 0.2\nb 0.3 0.4\n"))
    files = {"tokens": tmp_path / "e.gz"}
    vocab = Vocabulary.from_instances(
        instances("a a b c"), pretrained_files=files, **({"min_count": 2} | options)
    )
    assert tokens(vocab) == SPECIAL + expected.split()


PIECES = ["\n", "\r", " ", "@@", "NEWLINE", "@@NEWLINE@@", "@@JSON@@", '"', "a", "\ud83d", "\x85"]


@settings(max_examples=60)
@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=4).map("".join), unique=True))
def test_any_token_survives_saving(tmp_path, words):
    vocab = Vocabulary(tokens_to_add={"a.txt": words, "tags": words}, oov_token="<unk>")
    vocab.save_to_files(tmp_path)
    loaded = Vocabulary.from_files(tmp_path)
    assert tokens(loaded, "a.txt") == ["@@PADDING@@", "<unk>", *words]
    assert tokens(loaded, "tags") == words


@pytest.mark.parametrize(("version", "words"), [(0, AWKWARD), (1, AWKWARD + NEED_QUOTING)])
def test_fixtures_open(version, words):
    """Version 0 was written by AllenNLP 2.10.1."""
    vocab = Vocabulary.from_files(FIXTURES / f"vocabulary-v{version}")
    assert tokens(vocab) == SPECIAL + words
    assert tokens(vocab, "pos_tags") == ["NOUN", "VERB"]


def test_the_files_are_allennlps(tmp_path):
    Vocabulary.from_files(FIXTURES / "vocabulary-v0").save_to_files(tmp_path)
    visible = [file.name for file in tmp_path.iterdir() if not file.name.startswith(".")]
    assert sorted(visible) == ["non_padded_namespaces.txt", "pos_tags.txt", "tokens.txt"]
    for name in "tokens.txt", "pos_tags.txt":
        assert (tmp_path / name).read_bytes() == (FIXTURES / "vocabulary-v0" / name).read_bytes()


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_a_model_archive_opens(tmp_path, kind):
    shutil.copytree(FIXTURES / "vocabulary-v1", tmp_path / "model" / "vocabulary")
    (tmp_path / "model" / "notes.txt").write_text("not a namespace")
    archive = shutil.make_archive(str(tmp_path / "model"), kind, tmp_path / "model")
    assert Vocabulary.from_files(archive) == Vocabulary.from_files(FIXTURES / "vocabulary-v1")


def test_saving_again_removes_only_its_own_old_files(tmp_path):
    Vocabulary(tokens_to_add={"old": ["a"]}).save_to_files(tmp_path)
    (tmp_path / "notes.md").write_text("mine")
    Vocabulary(tokens_to_add={"new": ["a"]}).save_to_files(tmp_path)
    assert Vocabulary.from_files(tmp_path).get_namespaces() == {"new"}
    assert (tmp_path / "notes.md").exists()


@pytest.mark.parametrize(
    "name",
    ["../up", ".hidden", "non_padded_namespaces", "", "\udcc3\udca9", "é" * 126],
    ids=range(6),
)
def test_a_namespace_must_name_a_file(tmp_path, name):
    with pytest.raises(ValueError, match="cannot be saved"):
        Vocabulary(tokens_to_add={name: ["a"]}).save_to_files(tmp_path / "vocabulary")
    assert list(tmp_path.iterdir()) == []


def test_odd_and_empty_namespaces_survive_saving(tmp_path):
    names = ["\n", "a\r", " ", "a\\b", "\u2028", "@@NEWLINE@@", "x" * 251]
    words = ["", "\ufeff", "\r\n", "\ude00\ud83d", "\U0001f600"]
    vocab = Vocabulary(non_padded_namespaces=[*names, "*labels"])
    for name in names:
        vocab.add_tokens_to_namespace(words, name)
    assert vocab.get_vocab_size("labels") == 0
    vocab.save_to_files(tmp_path)
    loaded = Vocabulary.from_files(tmp_path)
    found = {name: tokens(loaded, name) for name in loaded.get_namespaces()}
    assert found == dict.fromkeys(names, words) | {"labels": []}


def test_a_token_that_would_load_as_another_is_refused(tmp_path):
    emoji = rb"\ud83d\ude00".decode("unicode_escape")
    with pytest.raises(ValueError, match=r"of 'tokens' cannot be saved.*two surrogates"):
        Vocabulary(tokens_to_add={"tokens": [emoji]}).save_to_files(tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (".varlen.json", json.dumps({"version": 2}).encode(), "version 2.*upgrade"),
        (".varlen.json", b"{", "damaged"),
        ("tokens.txt", b"@@UNKNOWN@@\n\xff\n", r"tokens\.txt:2: not UTF-8"),
        ("tokens.txt", b"a\n", "lacks the unknown token"),
        ("tokens.txt", None, r"has no tokens\.txt"),
        ("non_padded_namespaces.txt", None, "not a whole vocabulary"),
    ],
)
def test_bad_folders(tmp_path, name, content, message):
    folder = shutil.copytree(FIXTURES / "vocabulary-v1", tmp_path / "vocabulary")
    (folder / name).unlink()
    if content:
        (folder / name).write_bytes(content)
    with pytest.raises((ValueError, OSError), match=message):
        Vocabulary.from_files(folder)
