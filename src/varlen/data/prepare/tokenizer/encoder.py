"""Tokenizes blocks of text by the fastest back end that agrees with Hugging Face's."""

import json
import re
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from varlen.data.prepare.catted import Catted, merge
from varlen.data.prepare.tokenizer.aliases import rename_special_tokens
from varlen.data.prepare.tokenizer.backends import (
    Encoded,
    GigatokenBackend,
    HuggingFaceBackend,
    encode_bytes,
)
from varlen.data.prepare.tokenizer.resolve import BYTES, ResolvedTokenizer

# Below this, loading gigatoken takes longer than it saves.
_FAST_FROM_BYTES = 2**18
_FIRST_CHECK_BYTES = 2**15
_CHECK_ONE_BYTE_IN = 1024
_PROBES = [
    "It's 1234567.89, WE'LL see;  they've\tgone...\r\n\r\n  def f(x):\n\n\n        return x**2  ",
    " naïve cafe\u0301 Ǆ ſ ﬁ Привет, мир! 你好，世界。こんにちは 한국어 مرحبا नमस्ते ไทย ٣٤ ½",
    "👩\u200d💻🇳🇴 \u00a0\u2028\u3000\x85 \x00\x1b[0m ▁a <b> __init__ http://a.example/b?c=d",
]


class BackendMismatch(ValueError):
    """gigatoken was found wrong after some of its work had been kept."""


class Encoder:
    def __init__(
        self,
        tokenizer: ResolvedTokenizer,
        parse_special: bool,
        fast: bool,
        say: Callable[[str], None],
    ) -> None:
        self._say = say
        self._is_bytes = tokenizer.name == BYTES and not parse_special
        # From the vocabulary's hash, so that no text holds it, not even this file.
        self.secret = "q" + tokenizer.files.facts["fingerprint"][:15]
        backend = tokenizer.files.backend | {"post_processor": None}
        self.aliases: dict[str, str] = {}
        if not parse_special:
            backend, self.aliases = rename_special_tokens(backend, self.secret)
        self._backend: dict[str, Any] = backend
        self._described = json.dumps(
            backend, ensure_ascii=False, check_circular=False, separators=(",", ":")
        )
        self._exact = HuggingFaceBackend(self._described)
        self._may_be_fast = fast and GigatokenBackend.suits(backend)
        self._fast: GigatokenBackend | None = None
        self._load_fast: Callable[[], GigatokenBackend] = partial(
            GigatokenBackend, self._described, backend, self._exact
        )
        self._lock = threading.Lock()

    def load_on(self, pool: Executor, input_bytes: int) -> None:
        """Loads the back ends now, while the first texts are still being made."""
        if self._may_be_fast and input_bytes >= _FAST_FROM_BYTES:
            self._load_fast = pool.submit(self._load_fast).result
        pool.submit(self._exact.loaded)

    @cached_property
    def _spellings(self) -> str:
        return "|".join(re.sub(r"([^\w\x80-\U0010ffff])", r"\\\1", one) for one in self.aliases)

    def spells_special(self, texts: pa.Array) -> NDArray[np.bool_]:
        if not self.aliases or self._is_bytes:
            return np.zeros(len(texts), bool)
        found = pc.match_substring_regex(texts, self._spellings)
        return np.asarray(found.to_numpy(zero_copy_only=False))

    def encode(
        self, texts: pa.Array, spans: Catted | None = None, aliased: bool = False
    ) -> Encoded:
        """See backends.py. `aliased` says that the texts reach special tokens by their aliases."""
        if self._is_bytes and not aliased:
            return encode_bytes(texts, spans)
        if not len(texts) or (fast := self._fast_for(texts)) is None:
            return self._exact.encode(texts, spans)
        ids = fast.encode(texts)
        if not self._agrees(fast, _sample(texts, texts.nbytes // _CHECK_ONE_BYTE_IN)):
            raise BackendMismatch(
                "gigatoken and Hugging Face's tokenizer disagree on some of this text; "
                "set VARLEN_GIGATOKEN=0 to use Hugging Face's alone"
            )
        if spans is None:
            return Encoded(ids, None)
        cuts, right = fast.cuts(texts, ids, spans)
        if right.all():
            return Encoded(ids, cuts)
        _, slow = self._exact.encode(texts.filter(pa.array(~right)), spans.select(~right))
        assert slow is not None
        return Encoded(ids, merge(cuts.select(right), slow, right))

    def _fast_for(self, texts: pa.Array) -> GigatokenBackend | None:
        with self._lock:
            if self._may_be_fast and self._fast is None and texts.nbytes >= _FAST_FROM_BYTES:
                self._fast = self._start_fast(_sample(texts, _FIRST_CHECK_BYTES))
                self._may_be_fast = self._fast is not None
            return self._fast

    def _start_fast(self, sample: list[str]) -> GigatokenBackend | None:
        added = [token["content"] for token in self._backend["added_tokens"]]
        around = [f"a {token} b{token}{token}\n c" for token in added[:: 1 + len(added) // 32]]
        try:
            fast = self._load_fast()
            if self._agrees(fast, [*_PROBES, *around, *sample]):
                return fast
            cause = "disagrees with Hugging Face's tokenizer on a sample"
        except ImportError as error:
            cause = f"cannot be imported ({error})"
        except Exception as error:
            cause = f"does not take this tokenizer ({str(error).splitlines()[0][:120]})"
        self._say(f"gigatoken {cause}, so Hugging Face's is used, which is slower")
        return None

    def _agrees(self, fast: GigatokenBackend, sample: list[str]) -> bool:
        texts = pa.array(sample, pa.large_string())
        ours, theirs = fast.encode(texts), self._exact.encode(texts, None).ids
        return all(map(np.array_equal, ours, theirs))


def _sample(texts: pa.Array, size: int) -> list[str]:
    """About `size` bytes, from places spread evenly over the texts."""
    data = Catted.of_bytes(texts).values
    starts = np.linspace(0, len(data), 1 + size // 512, endpoint=False, dtype=np.int64)
    return [data[start : start + 512].tobytes().decode(errors="ignore") for start in starts]
