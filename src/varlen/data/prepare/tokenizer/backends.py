"""Three ways to the same ids.

Each takes texts and, perhaps, spans of them: for each text, byte positions at which a span begins
and ends in turn. It gives the ids, with no special tokens around them, and the spans in tokens. A
token belongs to a span if any of it lies within.
"""

import json
import os
import re
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from tokenizers import Tokenizer, pre_tokenizers

from varlen.data.prepare.catted import Catted, merge, offsets_of


class Encoded(NamedTuple):
    ids: Catted
    cuts: Catted | None


def encode_bytes(texts: pa.Array, spans: Catted | None) -> Encoded:
    data = Catted.of_bytes(texts)
    return Encoded(Catted(data.values.astype(np.int32), data.offsets), spans)


@contextmanager
def library_threads_off() -> Iterator[None]:
    """`tokenizers` is faster on our threads, a block each, than in its pool. A user may insist."""
    name = "TOKENIZERS_PARALLELISM"
    chosen = name in os.environ
    os.environ.setdefault(name, "false")
    try:
        yield
    finally:
        if not chosen:
            os.environ.pop(name, None)


class HuggingFaceBackend:
    """Hugging Face's `tokenizers`, which is right by definition."""

    # Its results take some 100 bytes a token, so a block goes through in pieces.
    _PIECE_BYTES = 2**19

    def __init__(self, described: str) -> None:
        self._load = cache(partial(Tokenizer.from_str, described))
        self._lock = threading.Lock()

    def loaded(self) -> Any:
        with self._lock:
            return self._load()

    def encode(self, texts: pa.Array, spans: Catted | None) -> Encoded:
        starts = Catted.of_bytes(texts).offsets[:-1] // self._PIECE_BYTES
        # With few long texts in a piece, most of the library's threads would have nothing to do.
        bounds = np.unique(np.flatnonzero(np.diff(starts, prepend=-1)) // 64 * 64).tolist()
        tokenizer = self.loaded()
        run = tokenizer.encode_batch_fast if spans is None else tokenizer.encode_batch
        values, lengths, cuts = [np.empty(0, np.int32)], [], []
        for first, end in zip(bounds, [*bounds[1:], len(texts)], strict=False):
            strings = texts[first:end].to_pylist()
            encodings = run(strings, add_special_tokens=False)
            piece = Catted.of_lists([encoding.ids for encoding in encodings], np.int32)
            values.append(piece.values)
            lengths.append(piece.lengths())
            if spans is not None:
                for row, (text, encoding) in enumerate(zip(strings, encodings, strict=True), first):
                    cuts.append(_cuts_by_offsets(text, encoding, spans.row(row).tolist()))
        ids = Catted(np.concatenate(values), offsets_of(np.concatenate(lengths) if lengths else []))
        return Encoded(ids, None if spans is None else Catted.of_lists(cuts, np.int64))


def _cuts_by_offsets(text: str, encoding: Any, positions: list[int]) -> list[int]:
    if not text.isascii():
        data = text.encode()
        positions = [len(data[:position].decode()) for position in positions]
    tokens, cuts = range(len(encoding)), [0]
    for index, position in enumerate(positions):
        if index % 2 == 0:
            cut = bisect_right(tokens, position, key=lambda at: encoding.token_to_chars(at)[1])
        else:
            cut = bisect_left(tokens, position, key=lambda at: encoding.token_to_chars(at)[0])
        cuts.append(max(cut, cuts[-1]))
    return cuts[1:]


class GigatokenBackend:
    """gigatoken, for the BPE models that it knows."""

    # Its caches of words only grow. They start afresh after this much text.
    _LIFE_BYTES = 2**30

    def __init__(self, described: str, backend: dict[str, Any], exact: HuggingFaceBackend) -> None:
        import awkward  # noqa: F401 (gigatoken needs it, and threads must not race to import it)

        self._backend = backend
        self._exact = exact
        # gigatoken wants a token for each byte, and some vocabularies (SmolLM2) lack rare ones.
        # Those get ids beyond all others, and a text in which one turns up is left to `exact`.
        self._stand_ins = _stand_ins_for_bytes(backend)
        if self._stand_ins:
            # Quotes within strings are escaped, so this is the model's key.
            more = json.dumps(self._stand_ins)[1:-1]
            described = described.replace('"vocab":{', f'"vocab":{{{more},', 1)
        self._described = described
        self._lock = threading.Lock()
        self._renew()

    def _renew(self) -> None:
        import gigatoken

        self._tokenizer = gigatoken.Tokenizer.from_json(self._described)
        self._seen = 0

    @staticmethod
    def suits(backend: dict[str, Any]) -> bool:
        """False for settings that gigatoken would not refuse, but pass over."""
        model, splitter = backend["model"], backend["pre_tokenizer"] or {}
        steps = splitter.get("pretokenizers", [splitter])
        if model["type"] != "BPE" or any(token["single_word"] for token in backend["added_tokens"]):
            return False
        if any(
            model.get(key) for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix")
        ):
            return False
        # It looks for added tokens before it normalizes, whatever they ask for.
        if backend["normalizer"] and any(
            token["normalized"] and not token["content"].isascii()
            for token in backend["added_tokens"]
        ):
            return False
        if model.get("byte_fallback"):
            return not model.get("ignore_merges")
        *splits, last = steps or [{}]
        return (
            last.get("type") == "ByteLevel"
            and last["use_regex"] == (not splits)
            and all(step["type"] == "Split" for step in splits)
        )

    def encode(self, texts: pa.Array) -> Catted:
        import awkward as ak

        data = Catted.of_bytes(texts)
        with self._lock:
            if self._seen > self._LIFE_BYTES:
                self._renew()
            self._seen += len(data.values)
            tokenizer = self._tokenizer
        content = ak.contents.NumpyArray(data.values)
        batch = ak.Array(ak.contents.ListOffsetArray(ak.index.Index64(data.offsets), content))
        layout = tokenizer.encode_batch(batch).layout
        ids = Catted(
            layout.content.data.view(np.int32), layout.offsets.data.astype(np.int64, copy=False)
        )
        if not self._stand_ins:
            return ids
        right = np.ones(ids.rows, bool)
        right[ids.rows_where(ids.values >= min(self._stand_ins.values()))] = False
        if right.all():
            return ids
        redone = self._exact.encode(texts.filter(pa.array(~right)), None).ids
        return merge(ids.select(right), redone, right)

    @cached_property
    def _token_bytes(self) -> NDArray[np.int32]:
        """How many bytes of text each token stands for."""
        model, added = self._backend["model"], self._backend["added_tokens"]
        size_of = _bytes_of_piece if model.get("byte_fallback") else len
        ids = np.fromiter(model["vocab"].values(), np.int64)
        table = np.zeros(max([ids.max(), *(token["id"] for token in added)]) + 1, np.int32)
        table[ids] = np.fromiter(map(size_of, model["vocab"]), np.int32)
        for token in added:
            table[token["id"]] = len(token["content"].encode())
        return table

    @cached_property
    def _prefix_bytes(self) -> int:
        """1 if the tokenizer puts a space before a text."""
        return (
            int(self._token_bytes[self.encode(pa.array(["a"], pa.large_string())).values].sum()) - 1
        )

    def cuts(self, texts: pa.Array, ids: Catted, spans: Catted) -> tuple[Catted, NDArray[np.bool_]]:
        """Spans in tokens, by adding up the tokens' sizes; and the rows for which that is right.

        It is not where the tokenizer changed the text, as a normalizer may.
        """
        starts = offsets_of(self._token_bytes[ids.values])
        text = Catted.of_bytes(texts)
        extra = np.diff(starts[ids.offsets]) - text.lengths()
        owners = spans.owners()
        shift = np.where(spans.values > 0, extra[owners], 0)
        positions = starts[ids.offsets[owners]] + spans.values + shift
        begins = np.searchsorted(starts, positions, "right") - 1
        cuts = np.where(spans.odd_places(), np.searchsorted(starts, positions, "left"), begins)
        cuts = np.maximum.accumulate(cuts.clip(ids.offsets[owners], ids.offsets[owners + 1]))
        right = extra == self._prefix_bytes
        if self._prefix_bytes and spans.lengths().max(initial=0) > 1:
            right[:] = False  # In a chat, the space may come after a special token instead.
        return Catted(cuts - ids.offsets[owners], spans.offsets), right


def _bytes_of_piece(token: str) -> int:
    is_byte = re.fullmatch(r"<0x[0-9A-F]{2}>", token)
    return 1 if is_byte else len(token.replace("▁", " ").encode())


def _stand_ins_for_bytes(backend: dict[str, Any]) -> dict[str, int]:
    model = backend["model"]
    lacking = sorted(
        one for one in pre_tokenizers.ByteLevel.alphabet() if one not in model["vocab"]
    )
    if model.get("byte_fallback") or not lacking:
        return {}
    ids = [*model["vocab"].values(), *(token["id"] for token in backend["added_tokens"])]
    return {letter: at for at, letter in enumerate(lacking, max(ids) + 1)}
