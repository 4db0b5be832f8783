"""A tokenizer as a store keeps it: what `save_pretrained` writes, in one compressed file."""

import bz2
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from varlen.data.store.manifest import TokenizerFacts


@dataclass(frozen=True)
class TokenizerFiles:
    backend: dict[str, Any]  # tokenizer.json
    others: dict[str, str]  # the text of each other file, by its relative path
    facts: TokenizerFacts

    def pack(self) -> bytes:
        backend = self.backend | {"model": _fold_vocabulary(self.backend["model"])}
        body = {"backend": backend, "others": self.others, "facts": self.facts}
        return bz2.compress(json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode())

    @classmethod
    def unpack(cls, packed: bytes) -> "TokenizerFiles":
        body = json.loads(bz2.decompress(packed))
        backend = body["backend"] | {"model": _unfold_vocabulary(body["backend"]["model"])}
        return cls(backend, body["others"], body["facts"])

    def save(self, folder: Path) -> None:
        backend = json.dumps(self.backend, ensure_ascii=False)
        for name, text in {"tokenizer.json": backend, **self.others}.items():
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise ValueError(f"the stored tokenizer names a file outside its folder: {name!r}")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")


def _fold_vocabulary(model: dict[str, Any]) -> dict[str, Any]:
    """Lists the tokens by id, and spells those that a merge makes as a step through the merges.

    That takes GPT-2 from 450 kB to 170 kB, which counts beside a small store.
    """
    vocab = model.get("vocab")
    if not isinstance(vocab, dict) or sorted(vocab.values()) != list(range(len(vocab))):
        return model
    ranks = {"".join(merge): rank for rank, merge in enumerate(model.get("merges", ()))}
    tokens: list[str | int] = []
    last = 0
    for token in sorted(vocab, key=vocab.__getitem__):
        tokens.append(ranks[token] - last if token in ranks else token)
        last = ranks.get(token, last)
    return model | {"vocab": {"folded": tokens}}


def _unfold_vocabulary(model: dict[str, Any]) -> dict[str, Any]:
    folded = model["vocab"].get("folded") if isinstance(model.get("vocab"), dict) else None
    if not isinstance(folded, list):
        return model
    vocab = {}
    rank = 0
    for index, token in enumerate(folded):
        if isinstance(token, int):
            rank += token
            token = "".join(model["merges"][rank])
        vocab[token] = index
    return model | {"vocab": vocab}
