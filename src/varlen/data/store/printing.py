"""Users' text, made safe to print."""

import re
from typing import TextIO

from varlen.data.store.reader import Store

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str, stream: TextIO) -> str:
    """Spells out what would steer a terminal, and what the stream's encoding lacks."""
    text = _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe(store: Store) -> str:
    """What a store's labels are."""
    if store.classes is None:
        return "floats" if store.label_type == "float" else f"integers below {store.num_labels:,}"
    named = ", ".join(f"{number} = {name}" for number, name in enumerate(store.classes[:12]))
    return f"{len(store.classes):,} classes ({named}{', ...' if len(store.classes) > 12 else ''})"
