import pytest
import torch

from tests.instances.readers import NumberReader, indexed_loader
from varlen.instances import (
    Batch,
    ConfigurationError,
    DatasetReader,
    Instance,
    LanguageModelingDataCollator,
    ListField,
    PretrainedTransformerIndexer,
    PretrainedTransformerMismatchedIndexer,
    PretrainedTransformerTokenizer,
    TextField,
    Token,
    Vocabulary,
)

TEXT = "Naïve  padding wastes 猫 47% of [MASK] slots."


@pytest.fixture(scope="module", params=["bert", "FacebookAI/roberta-base", "openai-community/gpt2"])
def model(request, hub, bert):
    held = PretrainedTransformerTokenizer(bert if request.param == "bert" else hub(request.param))
    yield held.tokenizer.name_or_path
    del held


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("limit", [None, 6])
def test_tokens_are_hugging_faces(model, special, limit):
    tokenizer = PretrainedTransformerTokenizer(model, special, limit)
    expected = tokenizer.tokenizer(
        TEXT,
        add_special_tokens=special,
        max_length=limit,
        truncation=bool(limit),
        return_offsets_mapping=True,
    )
    tokenizer.tokenizer(
        "settings that linger", truncation=True, max_length=3, split_special_tokens=True
    )
    tokens = tokenizer.tokenize(TEXT)
    assert [token.text_id for token in tokens] == expected["input_ids"]
    assert [token.text for token in tokens] == expected.tokens()
    spans = [(a, b) if a < b else (None, None) for a, b in expected["offset_mapping"]]
    assert [(token.idx, token.idx_end) for token in tokens] == spans


def test_pairs_are_hugging_faces(model):
    tokenizer = PretrainedTransformerTokenizer(model, add_special_tokens=False)
    tokens = tokenizer.add_special_tokens(tokenizer.tokenize(TEXT), tokenizer.tokenize("Why?"))
    expected = tokenizer.tokenizer(TEXT, "Why?", return_token_type_ids=True)
    assert [token.text_id for token in tokens] == expected["input_ids"]
    assert [token.type_id for token in tokens] == expected["token_type_ids"]


def test_words_are_split_one_by_one(model):
    tokenizer = PretrainedTransformerTokenizer(model)
    words = ["Unpadded", "", "rows", "don't"]
    pieces = [tokenizer.tokenizer.encode(word, add_special_tokens=False) for word in words]
    single, spans = tokenizer.intra_word_tokenize(words)
    pair, _, second = tokenizer.intra_word_tokenize_sentence_pair(["Unpadded"], words)
    for tokens, places in (single, spans), (pair, second):
        ids = [token.text_id for token in tokens]
        assert [ids[span[0] : span[1] + 1] if span else [] for span in places] == pieces


def test_a_tokenizer_written_in_python(tmp_path):
    from transformers import ByT5Tokenizer

    ByT5Tokenizer().save_pretrained(tmp_path)
    tokenizer = PretrainedTransformerTokenizer(tmp_path, max_length=3)
    assert [token.text for token in tokenizer.tokenize("abc")] == ["a", "b", "</s>"]
    assert tokenizer.intra_word_tokenize(["ab", "c"])[1] == [(0, 1), (2, 2)]


def test_bad_text(bert):
    with pytest.raises(TypeError, match="valid Unicode"):
        PretrainedTransformerTokenizer(bert).tokenize("half \ud83d")
    with pytest.raises(ValueError, match="no room beside 2 special tokens"):
        PretrainedTransformerTokenizer(bert, max_length=2)


def batch_of(indexer, *texts, vocab=None):
    batch = Batch(Instance({"text": TextField(tokens, {"x": indexer})}) for tokens in texts)
    batch.index_instances(vocab or Vocabulary())
    tensors = batch.as_tensor_dict()["text"]["x"]
    torch.testing.assert_close(
        batch.as_tensor_dict(batch.get_padding_lengths())["text"]["x"], tensors
    )
    return tensors


def test_a_batch_is_hugging_faces(model):
    tokenizer, vocab = PretrainedTransformerTokenizer(model), Vocabulary()
    rows = tokenizer.tokenizer([TEXT, "Short"])["input_ids"]
    bare = [Token(token.text) for token in tokenizer.tokenize("Short")]
    got = batch_of(PretrainedTransformerIndexer(model), tokenizer.tokenize(TEXT), bare, vocab=vocab)
    missing = len(rows[0]) - len(rows[1])
    ids = torch.tensor([rows[0], rows[1] + [tokenizer.tokenizer.pad_token_id or 0] * missing])
    mask = torch.arange(ids.shape[1]) < torch.tensor([[len(rows[0])], [len(rows[1])]])
    torch.testing.assert_close(got, {"token_ids": ids, "mask": mask, "type_ids": ids * 0})
    assert vocab.get_token_to_index_vocabulary("tags") == tokenizer.tokenizer.get_vocab()


@pytest.mark.parametrize("kind", ["single", "pair", "bare"])
@pytest.mark.parametrize("limit", [None, 6])
def test_tokens_from_a_worker_are_indexed_alike(bert, kind, limit):
    tokenizer = PretrainedTransformerTokenizer(bert, add_special_tokens=False)
    first, second = tokenizer.tokenize(TEXT), tokenizer.tokenize("Why?")
    other = {"single": second, "pair": tokenizer.add_special_tokens(first, second)}
    indexers = {"x": PretrainedTransformerIndexer(bert, max_length=limit)}

    class Reader(DatasetReader):
        def _read(self, texts):
            return [Instance({"text": TextField(tokens)}) for tokens in texts]

        def apply_token_indexers(self, instance):
            instance["text"].token_indexers = indexers

    texts = [first, other.get(kind, [Token("a")]), []]
    here, sent = (indexed_loader(texts, Reader(), batch_size=3, num_workers=n) for n in (0, 1))
    torch.testing.assert_close(list(sent), list(here))
    assert [repr(one["text"]._indexed_tokens) for one in sent.iter_instances()] == [
        repr(one["text"]._indexed_tokens) for one in here.iter_instances()
    ]


def test_max_length_folds(bert):
    tokenizer = PretrainedTransformerTokenizer(bert)
    got = batch_of(PretrainedTransformerIndexer(bert, max_length=4), tokenizer.tokenize("a b c"))
    folded = tokenizer.tokenizer.convert_ids_to_tokens(got["token_ids"][0].tolist())
    assert folded == ["[CLS]", "a", "b", "[SEP]", "[CLS]", "c", "[SEP]"]
    assert (got["mask"].sum(), got["segment_concat_mask"].sum()) == (5, 7)


def test_mismatched(bert):
    indexer = PretrainedTransformerMismatchedIndexer(bert)
    got = batch_of(indexer, [Token("Unpadded"), Token(""), Token("rows")], [Token("a")], [])
    assert got["offsets"].tolist() == [
        [[1, 3], [-1, -1], [4, 4]],
        [[1, 1], [0, 0], [0, 0]],
        [[0, 0], [0, 0], [0, 0]],
    ]
    assert got["mask"].sum(1).tolist() == [3, 1, 0]
    assert got["wordpiece_mask"].sum(1).tolist() == [6, 3, 2]
    assert got["token_ids"][1].tolist() == [101, 1037, 102, 0, 0, 0]


def test_a_model_never_renumbers_the_users_tags(bert):
    vocab = Vocabulary(tokens_to_add={"tags": ["NOUN"]})
    with pytest.warns(UserWarning, match="namespace of its own"):
        batch_of(PretrainedTransformerMismatchedIndexer(bert), [Token("a")], vocab=vocab)
    assert vocab.get_index_to_token_vocabulary("tags") == {0: "NOUN"}


def test_a_models_vocabulary_survives_saving(bert, tmp_path):
    Vocabulary.from_pretrained_transformer(bert).save_to_files(tmp_path)
    vocab = Vocabulary.from_files(tmp_path)
    assert [vocab.get_token_index(token) for token in ("[PAD]", "a", "no such")] == [0, 1037, 100]


def test_masking_follows_berts_rule(bert):
    loader = indexed_loader(1500, NumberReader(bert), batch_size=1500)
    original = next(iter(loader))["source"]["tokens"]["token_ids"]
    loader.collate_fn = LanguageModelingDataCollator(bert, mlm_probability=0.3, seed=0)
    text, again = (next(iter(loader))["source"]["tokens"] for _ in range(2))
    ids, labels = text["token_ids"], text["labels"]
    chosen, special = labels != -100, torch.isin(original, torch.tensor([0, 101, 102]))
    assert torch.where(chosen, labels, ids).equal(original)
    assert not chosen[special].any()
    assert chosen[~special].float().mean() == pytest.approx(0.3, abs=0.015)
    assert (ids == 103)[chosen].float().mean() == pytest.approx(0.8, abs=0.02)
    assert (ids == original)[chosen].float().mean() == pytest.approx(0.1, abs=0.02)
    assert not again["labels"].equal(labels)


def test_masking_lists_of_words_follows_torchs_seed(bert):
    indexers = {"x": PretrainedTransformerMismatchedIndexer(bert)}
    texts = ListField([TextField([Token("unpadded")] * count, indexers) for count in (9, 2)])
    instance = Instance({"texts": texts})
    instance.index_fields(Vocabulary())
    collate = LanguageModelingDataCollator(
        bert, mlm_probability=0.5, field_name="texts", namespace="x"
    )

    def labels(seed):
        torch.manual_seed(seed)
        return collate([instance])["texts"]["x"]["labels"]

    assert labels(0).shape == (1, 2, 29)
    assert labels(0).equal(labels(0))
    assert not labels(0).equal(labels(1))
    with pytest.raises(ConfigurationError, match=r"for 'source' it has \['texts'\]"):
        LanguageModelingDataCollator(bert)([instance])


def test_causal_labels(bert):
    collate = LanguageModelingDataCollator(bert, mlm=False)
    (batch,) = indexed_loader(2, NumberReader(bert), batch_size=2, collate_fn=collate)
    text = batch["source"]["tokens"]
    assert not text["mask"].all()
    assert text["labels"].equal(torch.where(text["mask"], text["token_ids"], -100))
