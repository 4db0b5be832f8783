"""Chooses what to read from the usual names of columns, unless another column speaks against it."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from varlen.data.prepare import columns as names
from varlen.data.prepare.columns import ABSENT, InputRow, find, fold
from varlen.data.prepare.inputs import list_cells
from varlen.data.prepare.options import ANSWERED_KINDS, Columns, ways_to_read
from varlen.data.spelling import option

_PREFERENCE = re.compile(r"(\w+_)?(chosen|rejected)(_\w+)?")
_MEDIA = re.compile(
    r"(audio|image|video)s?(_(path|paths|filepath|file|url|bytes))?"
    r"|speech|wav|pixel_values|input_features|input_values"
)
VERDICTS = ("label", "labels", "kto_tag", "reward", "rewards", "correct", "is_correct")
_MESSAGES_AS_JSON = re.compile(r'\s*\[\s*\{\s*"(role|from|content|value)"')
_ANSWER_AS_JSON = re.compile(r'\s*(\[\s*){0,2}\{\s*"(role|from|content|value)"')
# Two texts that begin with so many equal characters have their prompt in them.
_LEAST_COMMON_START = 8


def merged(rows: Sequence[InputRow]) -> dict[Any, Any]:
    """One row with a value, if there is any, for each column of `rows`."""
    values: dict[Any, Any] = {}
    for row in rows:
        values |= {key: value for key, value in row.items() if _is_blank(values.get(key))}
    return values


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value)


def filled_in(row: InputRow) -> list[Any]:
    return [key for key, value in row.items() if not _is_blank(value)]


def _is_list(value: Any) -> bool:
    if isinstance(value, str):
        return value.lstrip().startswith("[")
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _holds_messages(name: str | None, row: InputRow) -> bool:
    if name is None or (value := find(name, row)[1]) is ABSENT:
        return False
    if isinstance(value, str):
        return bool(_MESSAGES_AS_JSON.match(value))
    return _is_list(value) and all(isinstance(item, Mapping) for item in value)


def _holds_answers(name: str | None, row: InputRow) -> bool:
    """Whether a column has a message, a list of them, or a list of such lists."""
    if name is None or (value := find(name, row)[1]) is ABSENT:
        return False
    if isinstance(value, str):
        return bool(_ANSWER_AS_JSON.match(value))
    return isinstance(value, Mapping) or (_is_list(value) and not _holds_texts(value))


def _holds_texts(value: Any) -> bool:
    try:
        return any(isinstance(item, str) for item in list_cells.items_of(value))
    except (TypeError, ValueError, RecursionError):
        return False


def complete(given: Columns, row: InputRow, source: str) -> Columns:
    """The columns to read, given those that were named and the merged first rows of `source`."""
    has = {fold(key): key for key in row if isinstance(key, str)}
    labels = [has[name] for name in names.LABELS if name in has and not _is_list(row[has[name]])]
    # Beside ids, a column with nothing in it so far may yet hold a label for each token.
    label_of_ids = next((name for name in labels if not _is_blank(row[name])), None)
    chosen = given
    if not given.named():
        chosen = _guess(row, has, next(iter(labels), None), label_of_ids, source)
        require_unopposed(chosen, filled_in(row), source)
        chosen = replace(chosen, system=given.system)
    if chosen.kind == "tokens":
        return replace(chosen, label=label_of_ids)
    if chosen.kind == "tags" and chosen.words is None:
        words = next((has[name] for name in names.WORDS if name in has), names.WORDS[0])
        return replace(chosen, words=words)
    label = ABSENT if chosen.label is None else find(chosen.label, row)[1]
    if chosen.kind == "choices":
        return replace(chosen, numbered=isinstance(label, Integral))
    if chosen.kind == "label" and list_cells.is_list(label):
        return replace(chosen, lists=("label",))
    if chosen.kind in ANSWERED_KINDS:
        chosen = _as_chat_if_so(chosen, row, has, is_guess=not given.named())
    if chosen.is_chat or (chosen.joins_texts and not given.named()):
        system = next((has[name] for name in names.SYSTEMS if name in has), None)
        chosen = replace(chosen, system=chosen.system or system)
    return chosen


def _as_chat_if_so(chosen: Columns, row: InputRow, has: dict[str, str], is_guess: bool) -> Columns:
    roles = ("prompt", "completion")
    lists = tuple(role for role in roles if _holds_messages(getattr(chosen, role), row))
    sides = ("chosen", "rejected")
    lists += tuple(role for role in sides if _holds_answers(getattr(chosen, role), row))
    if _holds_answers(chosen.completions, row) and len(find(str(chosen.completions), row)[1]):
        lists += ("completions",)
    only_in_chats = (row[has[name]] for name in ("history", "tools") if name in has)
    is_chat = lists or (is_guess and any(map(_is_list, only_in_chats)))
    return replace(chosen, lists=lists) if is_chat else chosen


def _guess(
    row: InputRow, has: dict[str, str], label: str | None, label_of_ids: str | None, source: str
) -> Columns:
    def holding_lists(usual: Sequence[str]) -> list[str]:
        return [has[name] for name in usual if name in has and _is_list(row[has[name]])]

    def both(pairs: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
        return [(has[a], has[b]) for a, b in pairs if a in has and b in has]

    choices = [Columns(text=a, text_pair=b, label=label) for a, b in both(names.PAIRS) if label]
    choices = choices or [Columns(text=has[one], label=label) for one in names.TEXTS if one in has]
    pairs, is_alpaca = both(names.COMPLETIONS), {"instruction", "input"} <= has.keys()
    # A prompt without the context that came with it would be a wrong sample.
    if "context" not in has and not is_alpaca:
        choices += [Columns(prompt=a, completion=b) for a, b in pairs]
    choices += [Columns(messages=name) for name in holding_lists(names.MESSAGES)]
    ids = [name for name in holding_lists(names.TOKENS) if not _holds_texts(row[name])]
    choices += [Columns(tokens=name, label=label_of_ids) for name in ids]
    # Alpaca's own files also have its three columns joined, as "text".
    if not choices and is_alpaca and "context" not in has:
        choices = [
            Columns(prompt=a, context=has["input"], completion=b)
            for a, b in pairs
            if a == has["instruction"]
        ]
    choices = _with_structure(choices, row, has)
    if len(choices) == 1:
        return choices[0]
    if not any(choice.kind == "preference" for choice in choices):
        _require_no_preferences(row, source)
    ways = " or ".join(map(str, choices)) or ways_to_read()
    if "context" in has and pairs:
        joined = f"'{{{has['context']}}}\\n\\n{{{pairs[0][0]}}}'"
        ways += f". {option('prompt_template', joined)} makes a prompt of several columns"
    raise ValueError(
        f"{source}: it is not clear what to read. Its columns are: "
        f"{', '.join(map(str, row)) or 'none'}. Choose with {ways}"
    )


def _with_structure(plain: list[Columns], row: InputRow, has: dict[str, str]) -> list[Columns]:
    """The readings, with groups and tags among them. These never displace one that works."""

    def among(usual: Sequence[str]) -> list[str]:
        return [has[name] for name in usual if name in has]

    def lists_among(usual: Sequence[str]) -> list[str]:
        return [name for name in among(usual) if _is_list(row[name])]

    def or_none(optional: Sequence[str | None]) -> Sequence[str | None]:
        return optional or [None]

    prompts = among(names.PROMPTS)
    if not any(_is_blank(row.get(has.get(side))) for side in ("chosen", "rejected")):
        return _preferences(row, has, prompts or lists_among(names.MESSAGES))
    words = [name for name in among(names.WORDS) if _holds_texts(row[name])]
    tagged = [Columns(words=one, tags=tags) for one in words for tags in lists_among(names.TAGS)]
    found = [
        Columns(text=text, choices=listed, label=label)
        for text in prompts
        for listed in lists_among(names.CHOICES)
        for label in among(names.RIGHT_CHOICES)
    ]
    if found and len(plain) == 1 and isinstance(row.get(plain[0].completion), Integral):
        return found
    if plain:
        # Beside a text, "tokens" that are words leave it open what is meant.
        return plain + (tagged if has.get("tokens") in words else [])
    found += [
        Columns(prompt=prompt, completions=listed, rewards=rewards)
        for prompt in prompts
        for listed in lists_among(["completions"])
        for rewards in or_none(lists_among(names.REWARDS))
    ]
    found += [
        Columns(text=has[query], text_pair=has[match], negatives=negatives)
        for query, match in names.MATCHES
        if query in has and match in has
        for negatives in or_none(among(names.NEGATIVES))
    ]
    return found + tagged


def _preferences(row: InputRow, has: dict[str, str], prompts: list[str]) -> list[Columns]:
    pair = Columns(chosen=has["chosen"], rejected=has["rejected"])
    if list(map(fold, prompts)) == ["instruction", "input"]:
        return [replace(pair, prompt=prompts[0], context=prompts[1])]
    if prompts:
        return [replace(pair, prompt=prompt) for prompt in prompts]
    # Where the sides are bare answers, another text may well be their prompt.
    sides = [row[pair.chosen], row[pair.rejected]]
    has_others = sum(isinstance(row[key], str) for key in filled_in(row)) > 2
    is_whole = _holds_answers(pair.chosen, row) or (
        len(os.path.commonprefix(list(map(str, sides)))) >= _LEAST_COMMON_START  # noqa: RUF071
    )
    return [pair] if is_whole or not has_others else []


def _require_no_preferences(keys: Iterable[Any], source: str) -> None:
    found = {side[2]: key for key in keys if (side := _PREFERENCE.fullmatch(fold(key)))}
    if len(found) == 2:
        pair = Columns(chosen=found["chosen"], rejected=found["rejected"])
        raise ValueError(
            f'{source}: the columns "{pair.chosen}" and "{pair.rejected}" hold preferences. Read '
            f"them with {pair}, and {option('prompt', 'COL')} if they have one. To learn the "
            f"chosen answers alone, name their column with {option('messages')}, or with "
            f"{option('completion')} beside {option('prompt')}"
        )


def require_unopposed(guess: Columns, keys: Iterable[Any], source: str) -> None:
    """Raises if one of the columns `keys` says that the rows mean something else than `guess`."""
    keys = [key for key in keys if key not in guess.named().values()]
    if guess.kind != "preference":
        _require_no_preferences(keys, source)
    for key in keys:
        if _MEDIA.fullmatch(fold(key)):
            cause = "holds media, without which the text may make no sense; only text is prepared"
        elif (
            fold(key) in VERDICTS
            and guess.kind in ("chat", "completion", "completions")
            and not guess.rewards
        ):
            cause = "may mark some answers as bad, and all of them would be learned"
        else:
            continue
        raise ValueError(
            f'{source}: the column "{key}" {cause}. To leave it unused all the same, pass {guess}'
        )
