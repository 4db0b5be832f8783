import copy
import pickle
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from varlen.instances import (
    AdjacencyField,
    Batch,
    CharacterTokenizer,
    ConfigurationError,
    Field,
    FlagField,
    IndexField,
    Instance,
    LabelField,
    ListField,
    MetadataField,
    MultiLabelField,
    SequenceLabelField,
    SimpleDataLoader,
    SingleIdTokenIndexer,
    SpanField,
    TensorField,
    TextField,
    Token,
    TokenCharactersIndexer,
    TokenIndexer,
    Vocabulary,
    WhitespaceTokenizer,
    chunks,
)
from varlen.instances.fields.field import batch_by_protocol, native_column

INDEXERS = {"words": SingleIdTokenIndexer(), "letters": TokenCharactersIndexer()}
WORDS = ["a", "bb", "cab", "b"]
VOCAB = Vocabulary(
    tokens_to_add={"tokens": WORDS, "token_characters": list("abc"), "labels": list("XYZ")}
)


def text(words, indexers=INDEXERS):
    return TextField([Token(word) for word in words.split()], indexers)


def batch_of(*fields):
    batch = Batch(Instance({"field": field}) for field in fields)
    batch.index_instances(VOCAB)
    return batch.as_tensor_dict()["field"]


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, torch.Tensor):
        assert value.is_contiguous()
        return value.dtype, value.shape, value.tolist()
    return value


def test_text():
    batch = batch_of(text("a cab"), text("zz"), text(""))
    assert batch["words"]["tokens"].tolist() == [[2, 4], [1, 0], [0, 0]]
    assert batch["letters"]["token_characters"].tolist() == [
        [[2, 0, 0], [4, 2, 3]],
        [[1, 1, 0], [0, 0, 0]],
        [[0, 0, 0], [0, 0, 0]],
    ]


def test_indexer_options():
    bytes_ = CharacterTokenizer("utf-8", end_tokens=[259])
    indexers = {
        "words": SingleIdTokenIndexer("tokens", True, ["b"], token_min_padding_length=4),
        "tags": SingleIdTokenIndexer("labels", feature_name="tag_", default_value="Z"),
        "raw": SingleIdTokenIndexer(None, feature_name="idx"),
        "bytes": TokenCharactersIndexer(character_tokenizer=bytes_, min_padding_length=5),
    }
    batch = batch_of(TextField([Token("BB", 7, tag_="Y"), Token("é", 9)], indexers))
    assert {name: tensors.popitem()[1][0].tolist() for name, tensors in batch.items()} == {
        "words": [5, 3, 1, 0],
        "tags": [1, 2],
        "raw": [7, 9],
        "bytes": [[67, 67, 259, 0, 0], [196, 170, 259, 0, 0]],
    }


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ([LabelField("Z"), LabelField(np.int64(7), skip_indexing=True)], [2, 7]),
        ([MultiLabelField(["Z", "X"]), MultiLabelField([])], [[1, 0, 1], [0, 0, 0]]),
        (
            [SequenceLabelField(["Y"], text("a")), SequenceLabelField([5, 6], text("a b"))],
            [[1, 0], [5, 6]],
        ),
        ([IndexField(1, text("a b")), IndexField(-1, text("a"))], [[1], [-1]]),
        (
            [
                ListField([SpanField(0, 0, text("a")), SpanField(0, 1, text("a b"))]),
                ListField([SpanField(1, 1, text("a b"))]),
            ],
            [[[0, 0], [0, 1]], [[1, 1], [-1, -1]]],
        ),
        (
            [AdjacencyField([(1, 0)], text("a b"), ["Z"]), AdjacencyField([(0, 0)], text("a"))],
            [[[-1, -1], [2, -1]], [[1, -1], [-1, -1]]],
        ),
        (
            [TensorField(np.array([[1, 2]]), -1), TensorField(np.array([[4], [3]])[::-1], -1)],
            [[[1, 2], [-1, -1]], [[3, -1], [4, -1]]],
        ),
        ([TensorField(torch.ones(1), 5), TensorField(torch.ones(2), 6)], [[1, 5], [1, 1]]),
        ([TensorField(np.float32(2)), TensorField(3, dtype=np.float32)], [2, 3]),
    ],
)
def test_values(fields, expected):
    assert batch_of(*fields).tolist() == expected


def test_metadata_and_flags():
    values = [[1, 2], [3, 4], np.zeros(2)]
    assert all(a is b for a, b in zip(batch_of(*map(MetadataField, values)), values, strict=True))
    assert dict(MetadataField({"id": 3})) == {"id": 3}
    assert batch_of(FlagField("x"), FlagField("x")) == "x"
    with pytest.raises(ValueError, match="different values"):
        batch_of(FlagField("x"), FlagField("y"))


texts = st.lists(st.sampled_from([*WORDS, "zz"]), max_size=4).map(lambda w: text(" ".join(w)))
labels = st.sampled_from("XYZ")


def tensors(dtype, *sizes):
    def make(shape):
        values = torch.arange(2, 2 + int(np.prod(shape))).view(shape)
        return TensorField(values.to(dtype), padding_value=1)

    return st.tuples(*(st.integers(*size) for size in sizes)).map(make)


KINDS = {
    "text": texts,
    "label": labels.map(LabelField),
    "multi": st.lists(labels, max_size=3).map(MultiLabelField),
    "tags": texts.map(lambda field: SequenceLabelField(["Y"] * len(field), field)),
    "index": st.integers(0, 2).map(lambda at: IndexField(at, text("a b a"))),
    "span": st.integers(0, 2).map(lambda at: SpanField(at, 2, text("a b a"))),
    "metadata": st.integers().map(MetadataField),
    "scalar": tensors(torch.float64),
    "vector": tensors(torch.bfloat16, (0, 3)),
    "rows": tensors(torch.complex64, (1, 3), (2, 2)),
    "cube": tensors(torch.int8, (1, 2), (1, 3), (1, 2)),
    "mask": tensors(torch.bool, (2, 2), (1, 3)),
}


@pytest.mark.parametrize("depth", [0, 1, 2])
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=12)
@given(data=st.data())
def test_columns_agree_with_padding_one_by_one(kind, depth, data):
    strategy = KINDS[kind]
    for _ in range(depth):
        strategy = st.lists(strategy, min_size=1, max_size=3).map(ListField)
    fields = data.draw(st.lists(strategy, min_size=1, max_size=4))
    rows = data.draw(st.lists(st.integers(0, len(fields) - 1), min_size=1, max_size=3))
    for field in fields:
        field.index(VOCAB)
    expected = plain(batch_by_protocol([fields[row] for row in rows]))
    sent = [instance["f"] for instance in cross([Instance({"f": field}) for field in fields])]
    for source in fields, sent:
        assert plain(native_column(source, nested=False).take(np.array(rows))) == expected
    assert sent == fields


def cross(instances):
    return chunks.unpack(np.frombuffer(bytearray().join(chunks.pack(instances)), np.uint8))


class Noted(TextField):
    """Written as for AllenNLP: a slot of its own, and the base class's private names."""

    __slots__ = ["note"]

    def as_tensor(self, padding_lengths):
        ids = self._indexed_tokens["words"]["tokens"]
        return torch.tensor([self.note, ids.pop(0), len(self.tokens[0].text)])

    def batch_tensors(self, tensor_list):
        return torch.stack(tensor_list)


class Stretch(Field):
    def __init__(self, label, length):
        self.label, self.length = label, length

    def count_vocab_items(self, counter):
        counter["labels"][self.label] += 1

    def index(self, vocab):
        self.id = vocab.get_token_index(self.label, "labels")

    def get_padding_lengths(self):
        return {"size": self.length}

    def as_tensor(self, padding_lengths):
        return torch.tensor(
            [self.id] * self.length + [-9] * (padding_lengths["size"] - self.length)
        )

    def empty_field(self):
        empty = Stretch("", 0)
        empty.id = 0
        return empty


class Shapes(TokenIndexer):
    def count_vocab_items(self, token, counter):
        counter["shapes"][str(len(token.text))] += 1

    def tokens_to_indices(self, tokens, vocabulary):
        sizes = [vocabulary.get_token_index(str(len(token.text)), "shapes") for token in tokens]
        return {"sizes": sizes, "long": [len(token.text) > 1 for token in tokens]}


def test_subclasses_are_honoured_after_crossing():
    def instance(words, label, length):
        noted = Noted(text(words).tokens, INDEXERS)
        noted.note = length
        stretches = ListField([Stretch(label, length)] * length)
        return Instance({"noted": noted, "list": stretches, "text": text(words, {"s": Shapes()})})

    instances = [instance("cab a", "X", 1), instance("a", "Y", 2)]
    vocab = Vocabulary.from_instances(instances)
    Batch(instances).index_instances(vocab)
    (batch,) = SimpleDataLoader(cross(instances), 2)
    assert batch["noted"].tolist() == [[1, 3, 3], [2, 2, 1]]
    assert batch["list"].tolist() == [[[1, -9], [-9, -9]], [[0, 0], [0, 0]]]
    assert batch["text"]["s"]["sizes"].tolist() == [[3, 2], [2, 0]]
    assert plain(batch["text"]["s"]["long"]) == plain(torch.tensor([[True, False], [False, False]]))


class Given(TokenIndexer):
    """Gives the tokens' `text_id`s. With a `table`, no two of these can be compared."""

    def __init__(self, table=None):
        self.table = table

    def tokens_to_indices(self, tokens, vocabulary):
        return {"values": [token.text_id for token in tokens]}


@pytest.mark.parametrize("table", [lambda: None, lambda: np.ones(2), lambda: torch.ones(2)])
def test_a_users_indexer_keeps_its_values(table):
    def batch(*lists):
        texts = [TextField([Token(text_id=n) for n in ids], {"x": Given(table())}) for ids in lists]
        return plain(batch_of(*texts)["x"]["values"])

    assert batch([], [True]) == plain(torch.tensor([[False], [True]]))
    assert batch([True, 2], [5]) == plain(torch.tensor([[1, 2], [5, 0]]))
    assert batch([True, False], [5]) == plain(torch.tensor([[1, 0], [5, 0]]))
    for lists in [[0, 0.5]], [[1, 2], [0.5]]:
        with pytest.raises(TypeError, match=r"0\.5\] under 'values'"):
            batch(*lists)


def test_crossing_keeps_every_detail():
    tokens = [Token("a", 0, 1, "l", "p", "t", "d", "e", 2**70, 1), Token(None, lemma_=["odd"])]
    words = TextField(tokens)
    values = {
        "transposed": torch.arange(6.0).view(2, 3).T,
        "strided": torch.arange(6)[::2],
        "one": torch.arange(6)[::6],
        "conjugate": torch.tensor([1j]).conj(),
        "sparse": torch.eye(2).to_sparse(),
        "grad": torch.ones(1, requires_grad=True),
    }
    arrays = [np.arange(6, dtype=">i2").reshape(2, 3).T, np.array(["x"]), np.array(1.5)]
    fields = {"words": words, "tags": SequenceLabelField([1, 2], words)}
    (sent,) = cross([Instance(fields | {"values": MetadataField((values, arrays))})])
    assert sent["tags"].sequence_field is sent["words"]
    assert pickle.loads(pickle.dumps(sent["words"])).tokens == tokens
    assert sent["words"].tokens == tokens
    got_values, got_arrays = sent["values"].metadata
    torch.testing.assert_close(got_values, values, rtol=0, atol=0)
    assert got_values["grad"].requires_grad
    for got, wanted in zip(got_arrays, arrays, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def test_crossing_tells_equal_values_of_different_types_apart():
    ids = [1, True, 1.0, 1, None, *range(300)]
    (sent,) = cross([Instance({"text": TextField([Token("a", text_id=n) for n in ids])})])
    assert [repr(token.text_id) for token in sent["text"]] == list(map(repr, ids))


@pytest.mark.parametrize("edge", [255, 256, 65_535, 65_536, 2**31 - 1, 2**31, -1, -(2**31) - 1])
def test_no_id_wraps_round_in_a_narrow_array(edge):
    indexers = {"x": SingleIdTokenIndexer(None, feature_name="text_id")}
    tokens = [Token(text_id=edge, idx=None), Token(text_id=0, idx=edge), Token(text_id=7, idx=0)]
    texts = [TextField(tokens, indexers), TextField(tokens[:1], indexers)]
    sent = [instance["f"] for instance in cross([Instance({"f": field}) for field in texts])]
    assert batch_of(*sent)["x"]["tokens"].tolist() == [[edge, 0, 7], [edge, 0, 0]]
    assert sent[0].tokens == tokens
    pairs = torch.tensor([[edge, 1], [2, 3]])
    batch = batch_of(TensorField(pairs, -(2**40)), TensorField(pairs[:1], -(2**40)))
    assert batch.tolist() == [pairs.tolist(), [[edge, 1], [-(2**40)] * 2]]


def test_tokens_made_natively_are_plain_tokens_and_are_freed():
    word = "".join(["a", "word"])
    before = sys.getrefcount(word)
    tokens = WhitespaceTokenizer().tokenize(word)
    assert tokens == [Token("aword")] == pickle.loads(pickle.dumps(tokens))
    tokens[0].tag_ = word
    cross([Instance({"text": TextField(tokens)})])
    del tokens
    assert sys.getrefcount(word) == before


def test_given_padding_lengths_pad_and_cut():
    words = text("a bb cab", {"words": SingleIdTokenIndexer()})
    batch = Batch([Instance({"text": words, "tags": SequenceLabelField([1, 2, 3], words)})])
    batch.index_instances(VOCAB)
    assert batch.get_padding_lengths() == {"text": {"words___tokens": 3}, "tags": {"num_tokens": 3}}
    tensors = batch.as_tensor_dict({"text": {"words___tokens": 4}, "tags": {"num_tokens": 2}})
    assert tensors["text"]["words"]["tokens"].tolist() == [[2, 3, 4, 0]]
    assert tensors["tags"].tolist() == [[1, 2]]


def test_a_duplicate_shares_only_indexers():
    instance = Instance({"list": ListField([text("a b")])})
    twin = instance.duplicate()
    assert twin == instance == copy.deepcopy(instance)
    assert twin["list"][0].token_indexers["words"] is INDEXERS["words"]
    twin["list"][0].tokens[0].text = "c"
    assert twin != instance
    assert instance.human_readable_dict() == {"list": [["a", "b"]]}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TextField(["a"]), "item 0 is 'a'"),
        (lambda: TextField(map(Token, "ab")), "not an iterator"),
        (lambda: LabelField(1), "skip_indexing=True"),
        (lambda: LabelField("a", skip_indexing=True), "must be an integer"),
        (lambda: MultiLabelField("XY"), "list of strings"),
        (lambda: MultiLabelField(map(str, "XY")), "list of strings"),
        (lambda: MultiLabelField([3], skip_indexing=True, num_labels=3), "num_labels is 3"),
        (lambda: SequenceLabelField(["X"], text("a b")), "1 labels for a sequence of length 2"),
        (lambda: SequenceLabelField(["X", 1], text("a b")), "all strings or all ids"),
        (lambda: SpanField(1, 2, text("a b")), "span_end < 2"),
        (lambda: AdjacencyField([(0, 2)], text("a b")), "no edge"),
        (lambda: ListField([]), "empty_field"),
        (lambda: ListField([LabelField("X"), text("a")]), "one class"),
        (lambda: batch_of(text("a", {"words": INDEXERS["words"]}), text("a")), "same indexers"),
        (lambda: batch_of(text("a", None)), "apply_token_indexers"),
        (lambda: batch_of(text("a", {"t": SingleIdTokenIndexer(feature_name="pos_")})), "no pos_"),
    ],
)
def test_bad_fields(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_errors_name_the_field():
    with pytest.raises(KeyError, match=r"(?s)'W' not found.*indexing the field 'field'"):
        batch_of(SequenceLabelField(["X", "W"], text("a b")))
    with pytest.raises(ConfigurationError, match=r"(?s)no ids yet.*batching the field 'y'"):
        Batch([Instance({"y": LabelField("X")})]).as_tensor_dict()
    with pytest.raises(TypeError, match="'y' is a str"):
        Instance({"y": "X"})
