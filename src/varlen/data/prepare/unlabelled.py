"""Reads rows whose labels are yet to be predicted.

They get stand-ins for labels, and so the very tokens that `prepare` would make of them. A word's
tag is its number.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from varlen.data.prepare import columns as names
from varlen.data.prepare import guessing
from varlen.data.prepare.catted import lengths_of, lists_of, offsets_of
from varlen.data.prepare.columns import Holds, RowField, fold
from varlen.data.prepare.inputs.rows import Rows
from varlen.data.prepare.intake import Intake, Request
from varlen.data.prepare.options import Columns, LabelOptions
from varlen.data.prepare.reporter import Reporter
from varlen.data.spelling import option
from varlen.data.store.kinds import Kind

ANSWERS = ("label", "tags", "rewards")  # The roles that are not read.

_STAND_INS: dict[str, Any] = {"label": 0, "tags": [0]}
_FLAGS = {
    "text": "text",
    "label": "text",
    "pair": "text text_pair",
    "completion": "prompt completion",
    "chat": "messages",
    "preference": "chosen rejected",
    "choices": "text choices",
    "tags": "words",
}


def with_stand_ins(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `prepare` without any for labels, but for what makes them valid."""
    left_out = (*ANSWERS, "label_type", "classes")
    given = {key: value for key, value in arguments.items() if key not in left_out}
    needs = {"choices": "label", "words": "tags"}
    return given | {role: role for key, role in needs.items() if given.get(key) is not None}


class ScoringMode(NamedTuple):
    """One in which the rows could be scored."""

    kinds: Sequence[str]  # Of the samples that it takes.
    embeds: bool  # Whether a text is then made as those of matches are.


class UnlabelledIntake(Intake):
    """`way` is the number of the first of the `ways` that the rows allow."""

    def __init__(
        self,
        request: Request,
        ways: Sequence[ScoringMode],
        id_column: str | None,
        reporter: Reporter,
        stack: ExitStack,
    ) -> None:
        self._ways, self.way, self._splits_text = ways, 0, False
        super().__init__(request, reporter, stack)
        options, fields = self.options, self.selection.fields
        self.kind: Kind = "matches" if ways[self.way].embeds else options.columns.kind
        if ways[self.way].embeds and request.options.eos is None:
            options = replace(options, eos=request.training_format.options.get("eos", False))
        has_labels = options.columns.label or options.columns.tags
        self.options = replace(options, labels=LabelOptions("integer" if has_labels else None))
        self.selection.guess = None
        for role in ANSWERS:
            fields.pop(role, None)
        if self._splits_text:
            fields["text"] = RowField(fields.pop("words").name, Holds.TEXT)
        if id_column is not None:
            fields["id"] = RowField(id_column, Holds.ID)
        # The roles whose values a prediction is no use without.
        self.carried = ["id"] * (id_column is not None) + ["words"] * self._splits_text

    def complete(self, rows: Rows) -> None:
        """Adds the stand-ins."""
        columns = self.options.columns
        if self._splits_text:
            # A word's tag is that of its first token, so punctuation must not cling to it.
            texts = pc.replace_substring_regex(rows.columns["text"], r"([\pP\pS])", r" \1 ")
            texts = pc.utf8_trim_whitespace(texts)
            rows.columns["words"] = pc.utf8_split_whitespace(
                pc.if_else(pc.equal(texts, ""), pa.scalar(None, texts.type), texts)
            ).cast(pa.large_list(pa.large_string()))
        if columns.tags:
            counts = lengths_of(rows.columns["words"])
            numbers = np.arange(counts.sum()) - np.repeat(offsets_of(counts)[:-1], counts)
            rows.columns["tags"] = lists_of(pa.array(numbers).cast(pa.large_string()), counts)
        elif columns.label:
            is_empty = lengths_of(rows.columns["choices"]) == 0 if columns.choices else None
            zeros = pa.array(np.zeros(len(rows), np.int64), mask=is_empty)
            rows.columns["label"] = zeros.cast(pa.large_string())

    def _complete(self, first: Mapping[Any, Any], source: str) -> tuple[Columns, bool]:
        given = self._request.options.columns
        named = {role: name for role, name in given.named().items() if role not in ANSWERS}
        as_trained = {} if named else self._request.training_format.roles_in(first, ANSWERS)
        for roles in (as_trained, {}) if as_trained else (named,):
            for self.way, (kinds, _) in enumerate(self._ways):  # noqa: B020
                try:
                    chosen = self._as_one_of(kinds, {"system": given.system} | roles, first, source)
                except ValueError:
                    continue
                if chosen.kind in kinds:
                    if chosen.kind == "label" and not roles:
                        self._require_single(chosen, first, source)
                    return chosen, not roles
        kinds = [kind for some, _ in self._ways for kind in some if kind in _FLAGS]
        flags = (" ".join(option(r, "COL") for r in _FLAGS[kind].split()) for kind in kinds)
        cause = (
            f"this model does not read {self._flags(given)}"
            if named
            else "it is not clear what to read"
        )
        raise ValueError(
            f"{source}: {cause}. Its columns are: {', '.join(map(str, first)) or 'none'}. "
            f"Choose with {', or '.join(dict.fromkeys(flags))}"
        )

    def _require_single(self, guess: Columns, first: Mapping[Any, Any], source: str) -> None:
        """A reranker would score a passage without its query, and nothing would show it."""
        asked = [key for key in first if fold(key) in ("query", "question")]
        if asked or self._request.training_format.kind == "pair":
            cause = (
                f'"{asked[0]}" may belong with it' if asked else "the model was trained on pairs"
            )
            raise ValueError(
                f'{source}: the column "{guess.text}" holds a text, but {cause}. Choose with '
                f"{option('text', 'COL')} {option('text_pair', 'COL')}, or {option('text')} alone"
            )

    def _as_one_of(
        self, kinds: Sequence[str], roles: dict[str, Any], first: Mapping[Any, Any], source: str
    ) -> Columns:
        answer = "tags" if "tags" in kinds else "label" if {"label", "choices"} & {*kinds} else None
        stand_in = {answer: _STAND_INS[answer]} if answer else {}
        is_named = len(roles) > 1
        usual: tuple[str, ...] = (*names.LABELS, *names.TAGS, *guessing.VERDICTS, *names.REWARDS)
        usual += names.RIGHT_CHOICES if "choices" in kinds else ()
        row = {key: value for key, value in first.items() if is_named or fold(key) not in usual}
        self._splits_text = False
        if answer == "tags" and not is_named and not any(fold(key) in names.WORDS for key in row):
            roles = roles | {"text": guessing.complete(Columns(), row, source).text}
        if answer == "tags" and roles.get("text") and not roles.get("words"):
            roles, self._splits_text = roles | {"text": None, "words": roles["text"]}, True
        if answer and len(roles) > 1:
            roles = roles | {answer: answer}
        return guessing.complete(Columns(**roles), row | stand_in, source)

    def _flags(self, columns: Columns) -> str:
        flags = str(columns)
        for role in _STAND_INS:
            flags = flags.replace(f" {option(role, role)}", "")
        return flags.replace(option("words"), option("text")) if self._splits_text else flags
