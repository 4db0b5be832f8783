"""Keeps a special token's spelling in users' text from becoming that token.

Each special token is renamed to an alias that no text holds. That works for every back end, also
where the spelling is a piece of the model's own vocabulary (T5), and a chat template can still
reach the token through its alias.
"""

from typing import Any


def rename_special_tokens(
    backend: dict[str, Any], secret: str
) -> tuple[dict[str, Any], dict[str, str]]:
    """A tokenizer.json with the same ids, and each special token's alias by its spelling."""
    model = dict(backend["model"])
    specials = {
        token["content"]: token["id"] for token in backend["added_tokens"] if token["special"]
    }
    merges = model.get("merges", [])
    # Some tokenizers call a piece of plain text special, such as "!". It has to stay a piece.
    pieces = {part for merge in merges for part in merge if part in specials}
    # Lower-case letters and digits pass through any normalizer unchanged.
    aliases = {
        spelling: f"{secret}{at}q"
        for spelling, at in specials.items()
        if len(spelling) > 1 and spelling not in pieces
    }
    if isinstance(model["vocab"], dict):
        model["vocab"] = dict(model["vocab"])
        for spelling in aliases.keys() & model["vocab"].keys():
            model["vocab"][aliases[spelling]] = model["vocab"].pop(spelling)
    else:
        model["vocab"] = [[aliases.get(piece, piece), score] for piece, score in model["vocab"]]
    if merges:
        model["merges"] = [merge for merge in merges if merge[0] + merge[1] not in aliases]
    if model.get("unk_token") in aliases:
        model["unk_token"] = aliases[model["unk_token"]]
    added = [
        token | {"content": aliases.get(token["content"], token["content"])}
        for token in backend["added_tokens"]
    ]
    return backend | {"model": model, "added_tokens": added}, aliases
