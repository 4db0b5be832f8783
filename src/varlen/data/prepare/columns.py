"""Finds columns by name, and recognises the usual ones."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from varlen.data.prepare.options import Columns, ways_to_read

ABSENT: Any = object()

_TEXTS = ("text", "content", "sentence", "document", "review")
_LABELS = ("label", "labels")
_PAIRS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("text", "text_pair"),
)
_COMPLETIONS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("input", "output"),
)
_MESSAGES = ("messages", "conversations", "conversation")
_TOKENS = ("input_ids", "token_ids", "tokens")
USUAL_NAMES = frozenset(_TEXTS + _MESSAGES + _TOKENS + sum(_PAIRS + _COMPLETIONS, ()))


class Holds(Enum):
    TEXT = auto()
    INTEGERS = auto()
    LABEL = auto()
    JSON = auto()


@dataclass(frozen=True)
class Field:
    name: str
    holds: Holds
    optional: bool = False


def fields_of(columns: Columns) -> dict[str, Field]:
    """What to read from each row, by its role."""
    holds = {"messages": Holds.JSON, "label": Holds.LABEL, "tokens": Holds.INTEGERS}
    fields = {
        role: Field(name, holds.get(role, Holds.TEXT)) for role, name in columns.named().items()
    }
    if columns.kind == "chat":
        fields["tools"] = Field("tools", Holds.JSON, optional=True)
    if columns.kind == "tokens":
        fields["labels"] = Field("labels", Holds.INTEGERS, optional=True)
    return fields


def fold(name: object) -> str:
    return str(name).strip().casefold()


def match(name: str, names: Iterable[Any]) -> Any:
    """`name` if it is there, else the only one that differs just in case or spaces, else ABSENT."""
    names = list(names)
    if name in names:
        return name
    alike = [other for other in names if fold(other) == fold(name)]
    return alike[0] if len(alike) == 1 else ABSENT


def splits(name: str) -> list[tuple[str, str | None]]:
    """The ways to read a dotted name as a key and the rest, since a key may itself hold dots."""
    dots = [at for at, character in enumerate(name) if character == "."]
    return [(name, None), *((name[:at], name[at + 1 :]) for at in dots)]


def find(name: str, row: Any) -> tuple[list[str], Any]:
    """The keys down to the dotted `name` in nested dicts and lists, and its value or ABSENT."""
    for head, rest in splits(name):
        if isinstance(row, Mapping) and (key := match(head, row)) is not ABSENT:
            value = row[key]
        elif isinstance(row, list | tuple) and head.isdecimal() and int(head) < len(row):
            key, value = head, row[int(head)]
        else:
            continue
        keys, value = ([], value) if rest is None else find(rest, value)
        if value is not ABSENT:
            return [str(key), *keys], value
    return name.split("."), ABSENT


def missing(name: str, names: Iterable[Any], holder: str) -> str:
    names = [str(other) for other in names]
    if sum(fold(other) == fold(name) for other in names) > 1:
        return f'{holder} has more than one column "{name}"'
    listed = ", ".join(names[:40]) + (", ..." if len(names) > 40 else "")
    near = difflib.get_close_matches(name, names[:200], 1, 0.75)
    hint = f'; did you mean "{near[0]}"?' if near and near[0] != name.partition(".")[0] else ""
    return f'column "{name}" is missing ({holder} has: {listed or "nothing"}){hint}'


def _is_list(value: Any) -> bool:
    if isinstance(value, str):
        return value.lstrip().startswith("[")
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def complete(columns: Columns, rows: Sequence[Mapping[Any, Any]], source: str) -> Columns:
    """The columns to read, given those that were named and the first rows of `source`."""
    values: dict[Any, Any] = {}
    for row in rows:
        values |= {key: value for key, value in row.items() if values.get(key) is None}
    has = {fold(key): key for key in values if isinstance(key, str)}
    labels = [has[name] for name in _LABELS if name in has and not _is_list(values[has[name]])]
    label = next(iter(labels), None)
    # Beside ids, a column with nothing in it so far may yet hold a label for each token.
    label_of_ids = next((name for name in labels if values[name] not in (None, "")), None)
    if columns.named():
        return replace(columns, label=label_of_ids) if columns.kind == "tokens" else columns

    def holding_lists(names: Sequence[str]) -> list[str]:
        return [has[name] for name in names if name in has and _is_list(values[has[name]])]

    def both(pairs: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
        return [(has[a], has[b]) for a, b in pairs if a in has and b in has]

    choices = [Columns(text=a, text_pair=b, label=label) for a, b in both(_PAIRS) if label]
    choices = choices or [Columns(text=has[name], label=label) for name in _TEXTS if name in has]
    # A prompt without the context that came with it would be a wrong sample.
    if "context" not in has and not {"instruction", "input"} <= has.keys():
        choices += [Columns(prompt=a, completion=b) for a, b in both(_COMPLETIONS)]
    choices += [Columns(messages=name) for name in holding_lists(_MESSAGES)]
    choices += [Columns(tokens=name, label=label_of_ids) for name in holding_lists(_TOKENS)]
    if len(choices) == 1:
        return choices[0]
    ways = " or ".join(map(str, choices)) or ways_to_read()
    raise ValueError(
        f"{source}: it is not clear what to read. Its columns are: "
        f"{', '.join(map(str, values)) or 'none'}. Choose with {ways}"
    )
