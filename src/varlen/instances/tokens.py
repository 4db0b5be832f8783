"""Tokens, as objects and as the arrays in which they cross between processes."""

import dataclasses
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from varlen import _core


@dataclasses.dataclass(slots=True, repr=False)
class Token:
    """A piece of text, and what is known about it.

    `idx` and `idx_end` bound its characters in the original text. `text_id` is an id that the
    tokenizer has already given it, and `type_id` says which text of a pair it belongs to.

    >>> Token("cat", idx=4, idx_end=7)
    cat
    """

    text: str | None = None
    idx: int | None = None
    idx_end: int | None = None
    lemma_: str | None = None
    pos_: str | None = None
    tag_: str | None = None
    dep_: str | None = None
    ent_type_: str | None = None
    text_id: int | None = None
    type_id: int | None = None

    def __repr__(self) -> str:
        return f"<id {self.text_id}>" if self.text is None else str(self.text)

    def ensure_text(self) -> str:
        if self.text is None:
            raise ValueError(f"the token {self} has no text")
        return self.text


_ATTRIBUTES = dict.fromkeys(field.name for field in dataclasses.fields(Token))


def make_tokens(count: int, **attributes: Any) -> list[Token]:
    """Tokens from columns: each attribute is a list of `count` values, or one value for all."""
    return _core.make_records(Token, count, _ATTRIBUTES | attributes)


class PackedIds(np.ndarray):  # type: ignore[type-arg]
    """An array that stands for an indexer's list, as opposed to one that the indexer made."""

    __slots__ = ()


class TokenBlock:
    """Many tokens, as one array for each attribute: its integers, or codes for its values."""

    def __init__(self, tokens: list[Token]) -> None:
        self.integers: dict[str, NDArray[Any]] = {}  # signed only if there is a None, which is -1
        self.values: dict[str, NDArray[np.object_]] = {}
        self.codes: dict[str, NDArray[Any]] = {}  # left out where all tokens agree
        records, codes = tuple(tokens), np.empty(len(tokens), np.int32)
        for name in _ATTRIBUTES:
            values: Any = _core.encode_slot(Token, name, records, codes)
            if values is None:
                extremes = map(np.min_scalar_type, (codes.min(), codes.max()))
                self.integers[name] = codes.astype(np.result_type(*extremes))
                continue
            self.values[name] = np.fromiter(values, object, len(values))
            if len(values) > 1:
                self.codes[name] = codes.astype(np.min_scalar_type(len(values)))


class PackedTokens(Sequence[Token]):
    """A read-only run of a block. It makes `Token` objects only for those who ask."""

    __slots__ = ("_block", "_start", "_stop")

    def __init__(self, block: TokenBlock, start: int, stop: int) -> None:
        self._block, self._start, self._stop = block, start, stop

    def ids(self, name: str) -> PackedIds | None:
        """The attribute as an array, if it is known to be all integers."""
        if (integers := self._block.integers.get(name)) is not None:
            if integers.dtype.kind != "u":
                return None
            return integers[self._start : self._stop].view(PackedIds)
        first = self._block.values[name][0]
        if name in self._block.codes or type(first) is not int or not 0 <= first < 256:
            return None
        return repeated(np.uint8(first), len(self))

    def attribute(self, name: str) -> list[Any]:
        if (integers := self._block.integers.get(name)) is not None:
            run = integers[self._start : self._stop]
            listed: list[Any] = run.tolist()
            for at in np.flatnonzero(run < 0).tolist():
                listed[at] = None
            return listed
        values, codes = self._block.values[name], self._block.codes.get(name)
        found: list[Any] = (
            values.tolist() * len(self)
            if codes is None
            else values.take(codes[self._start : self._stop]).tolist()
        )
        return found

    def __len__(self) -> int:
        return self._stop - self._start

    def __iter__(self) -> Iterator[Token]:
        return iter(make_tokens(len(self), **{name: self.attribute(name) for name in _ATTRIBUTES}))

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # or a copy of one text would drag the whole block along


def repeated(value: np.generic, count: int) -> PackedIds:
    ids = PackedIds(count, value.dtype)
    ids.fill(value)
    return ids


def attribute(tokens: Sequence[Token], name: str) -> list[Any]:
    """`[getattr(token, name) for token in tokens]`, without unpacking packed tokens."""
    if type(tokens) is PackedTokens and name in _ATTRIBUTES:
        return tokens.attribute(name)
    return list(map(attrgetter(name), tokens))
