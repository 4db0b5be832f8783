"""Tokens, as objects and as the arrays in which they cross between processes."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray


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


_ATTRIBUTES = [field.name for field in dataclasses.fields(Token)]


class TokenBlock:
    """Many tokens, as each attribute's distinct values and one code for each token."""

    def __init__(self, tokens: list[Token]) -> None:
        self.values: dict[str, NDArray[np.object_]] = {}
        self.codes: dict[str, NDArray[np.int32]] = {}  # left out where all tokens agree
        for name in _ATTRIBUTES:
            values = list(map(attrgetter(name), tokens))
            try:
                if not values or values.count(values[0]) == len(values):
                    values = values[:1]
                else:
                    code: dict[Any, int] = defaultdict(itertools.count().__next__)
                    self.codes[name] = np.fromiter(map(code.__getitem__, values), np.int32)
                    values = list(code)
            except (TypeError, ValueError, RuntimeError):  # values with no hash, or no plain `==`
                self.codes[name] = np.arange(len(values), dtype=np.int32)
            self.values[name] = np.fromiter(values, object, len(values))


class PackedTokens(Sequence[Token]):
    """A read-only run of a block. It makes `Token` objects only for those who ask."""

    __slots__ = ("_block", "_start", "_stop")

    def __init__(self, block: TokenBlock, start: int, stop: int) -> None:
        self._block, self._start, self._stop = block, start, stop

    def attribute(self, name: str) -> list[Any]:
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
        return map(Token, *map(self.attribute, _ATTRIBUTES))

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # or a copy of one text would drag the whole block along


def attribute(tokens: Sequence[Token], name: str) -> list[Any]:
    """`[getattr(token, name) for token in tokens]`, without unpacking packed tokens."""
    if type(tokens) is PackedTokens and name in _ATTRIBUTES:
        return tokens.attribute(name)
    return list(map(attrgetter(name), tokens))
