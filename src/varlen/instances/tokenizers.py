"""Tokenizers that need no model."""

from collections.abc import Sequence

from varlen.instances.subclassing import Registrable
from varlen.instances.tokens import Token, make_tokens


class Tokenizer(Registrable):
    """Splits text into tokens. A subclass writes `tokenize`."""

    def tokenize(self, text: str) -> list[Token]:
        raise NotImplementedError(f"{type(self).__name__} must define tokenize()")

    def batch_tokenize(self, texts: Sequence[str]) -> list[list[Token]]:
        return list(map(self.tokenize, texts))

    def add_special_tokens(
        self, tokens1: list[Token], tokens2: list[Token] | None = None
    ) -> list[Token]:
        """One text or a pair as a single list, with whatever a model expects around them."""
        return [*tokens1, *(tokens2 or ())]

    def num_special_tokens_for_sequence(self) -> int:
        return len(self.add_special_tokens([]))

    def num_special_tokens_for_pair(self) -> int:
        return len(self.add_special_tokens([], []))


@Tokenizer.register("whitespace")
class WhitespaceTokenizer(Tokenizer):
    """Splits as `str.split` does.

    >>> WhitespaceTokenizer().tokenize("the  cat")
    [the, cat]
    """

    def tokenize(self, text: str) -> list[Token]:
        words = text.split()
        return make_tokens(len(words), text=words)


@Tokenizer.register("character")
class CharacterTokenizer(Tokenizer):
    """One token for each character or, with `byte_encoding`, for each byte.

    A byte's `text_id` is its value plus one, which leaves 0 for padding. Start and end tokens are
    texts or ids.

    >>> CharacterTokenizer(end_tokens=["</w>"]).tokenize("ab")
    [a, b, </w>]
    """

    def __init__(
        self,
        byte_encoding: str | None = None,
        lowercase_characters: bool = False,
        start_tokens: Sequence[str | int] | None = None,
        end_tokens: Sequence[str | int] | None = None,
    ) -> None:
        self._encoding = byte_encoding
        self._lowercase = lowercase_characters
        self._marks = list(start_tokens or ()), list(end_tokens or ())

    def tokenize(self, text: str) -> list[Token]:
        return [
            Token(symbol) if isinstance(symbol, str) else Token(text_id=symbol)
            for symbol in self._symbols(text)
        ]

    def _symbols(self, text: str) -> list[str | int]:
        if self._lowercase:
            text = text.lower()
        start, end = self._marks
        if self._encoding is None:
            return [*start, *text, *end]
        return [*start, *(byte + 1 for byte in text.encode(self._encoding)), *end]

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)
