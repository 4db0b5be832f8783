"""CoNLL and CoNLL-U: a word a line, and a blank line after each sentence. A sentence is a row."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from varlen import _core
from varlen.data.prepare import columns
from varlen.data.prepare.catted import Catted, lists_of
from varlen.data.prepare.columns import Holds
from varlen.data.prepare.inputs.csv_header import FENCE
from varlen.data.prepare.inputs.remote_path import AnyPath
from varlen.data.prepare.inputs.rows import Block, Fields, Rows
from varlen.data.prepare.inputs.text_files import Bytes, Parsed, TextFile, newline_of
from varlen.data.prepare.options import Reading
from varlen.data.spelling import option
from varlen.data.store.printing import counted

_UNIVERSAL = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
# In these, "_" says that a word has no value.
_MAY_BE_UNSPECIFIED = ("upos", "xpos", "head", "deprel")
_NO_WORD = r"^(-DOCSTART-(\s|$)|#(begin|end) document|#\s*[\w.-]+( id)? =( |$))"
# A token of several words, which follow it, and an empty node.
_NO_UNIVERSAL_WORD = r"^(#|\d+[-.]\d+\s)"
_PROBED_LINES = 2000


@dataclass(frozen=True)
class _ConllLayout:
    delimiter: str | None  # None for any run of spaces and tabs.
    names: tuple[str, ...]  # Of the columns.

    @property
    def is_universal(self) -> bool:
        return self.names == _UNIVERSAL

    def place_of(self, name: str) -> int | None:
        """A column goes by its name or its number."""
        places = {"words": 1, "tags": 3} if self.is_universal else {}
        places |= {key: at for at, own in enumerate(self.names) for key in (own, str(at))}
        return places.get(columns.fold(name))


def _layout_of(head: str, delimiter: str | None, is_universal: bool) -> _ConllLayout:
    lines = [line.strip(" \t") for line in re.split(r"[\r\n]+", head, maxsplit=_PROBED_LINES)]
    lines = [line for line in lines[:_PROBED_LINES] if line and not re.match(_NO_WORD, line)]
    lines = [line for line in lines if not line.startswith("#")] or lines
    if delimiter is None and 2 * sum("\t" in line for line in lines) > len(lines):
        delimiter = "\t"
    delimiter = None if delimiter == " " else delimiter
    split = [line.split(delimiter) if delimiter else re.split(r"[ \t]+", line) for line in lines]
    widths = Counter(map(len, split))
    width = max(widths, key=lambda one: (widths[one], one), default=2)
    numbered = sum(bool(re.fullmatch(r"\d+([-.]\d+)?", cells[0])) for cells in split)
    has_ids = width > 2 and numbered > 0.9 * len(split)
    if is_universal or (has_ids and width == len(_UNIVERSAL)):
        return _ConllLayout(delimiter, _UNIVERSAL)
    names = list(map(str, range(width)))
    names[-1], names[has_ids] = (
        "tags",
        "words",
    )  # A lone column has words that are yet to be tagged.
    return _ConllLayout(delimiter, tuple(names))


def _matches(lines: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return np.array(pc.match_substring_regex(lines, pattern), bool)


class ConllFile(TextFile):
    def __init__(
        self, path: AnyPath, reading: Reading, name: str | None, is_universal: bool = False
    ) -> None:
        super().__init__(path, reading, name)
        self._is_universal = is_universal

    @cached_property
    def _layout(self) -> _ConllLayout:
        head = self._head().decode(errors="replace")
        return _layout_of(head, self._reading.delimiter, self._is_universal)

    def first_rows(self) -> list[Mapping[Any, Any]]:
        return [{name: ["text"] for name in self._layout.names}] if self._head().strip() else []

    def blocks(self, fields: Fields, block_bytes: int) -> Iterator[Block]:
        if not self.first_rows():
            return iter(())
        for field in fields.values():
            if field.holds not in (Holds.TEXTS, Holds.LABELS):
                raise ValueError(
                    f"{self.name} is read as CoNLL, whose columns are for {option('words')} and "
                    f"{option('tags')} alone"
                )
            if self._layout.place_of(field.name) is None:
                cause = columns.missing(field.name, self._layout.names, "it")
                raise ValueError(f"{self.name}: {cause}")
        newline = newline_of(self._head())
        return self._blocks_of_lines(
            fields, block_bytes, newline, lambda data: _core.read_lines(data, newline)
        )

    def _end_of_rows(self, held: bytes, newline: bytes) -> int:
        found = re.match(rb"(?s).*%b[ \t\r]*?%b" % (newline, newline), held)
        return found.end() if found else 0

    def _rows(self, fields: Fields, parse: Callable[[], Parsed], data: Bytes, line: int) -> Rows:
        ((_, offsets, values),), numbers, _, unreadable, *_ = parse()
        layout, faults = self._layout, dict(unreadable)
        lines = pc.ascii_trim(Catted(values, offsets).as_bytes(pa.large_string()), " \t\r")
        cells = (
            pc.split_pattern(lines, layout.delimiter)
            if layout.delimiter
            else pc.ascii_split_whitespace(lines)
        )
        widths = pc.list_value_length(cells).to_numpy()
        fits = widths == len(layout.names)
        is_word = ~_matches(lines, _NO_UNIVERSAL_WORD if layout.is_universal else _NO_WORD)
        is_word &= fits | ~_matches(lines, r"^#( |$)")
        for at in np.flatnonzero(is_word & ~fits):
            faults[int(numbers[at])] = self._misfit(lines[int(at)].as_py(), widths[at])
        is_word &= fits

        # Blank lines have no number here, so a gap begins a sentence.
        filled = np.union1d(numbers, list(faults)).astype(np.int64)
        firsts = filled[np.diff(filled, prepend=-2) > 1]
        faulty = np.searchsorted(firsts, list(faults), "right") - 1
        owners = np.searchsorted(firsts, numbers[is_word], "right") - 1
        sentences = np.union1d(owners, faulty)
        rows = Rows(firsts[sentences] + line, self._place)
        for number, sentence in sorted(zip(faults, faulty, strict=True), reverse=True):
            index = int(np.searchsorted(sentences, sentence))
            rows.numbers[index], rows.bad[index] = line + number, faults[number]

        lengths = np.bincount(owners, minlength=len(firsts))[sentences]
        cells, unread = cells.filter(pa.array(is_word)), set(layout.names)
        for role, field in fields.items():
            place = layout.place_of(field.name)
            assert place is not None
            items = pc.ascii_trim(pc.list_element(cells, place), " ")
            if layout.names[place] in _MAY_BE_UNSPECIFIED:
                items = pc.if_else(pc.equal(items, "_"), pa.scalar(None, items.type), items)
            rows.columns[role] = lists_of(items, lengths)
            unread.discard(layout.names[place])
        rows.keys.update(
            dict.fromkeys([*unread, *(one.name for one in fields.values())], len(rows))
        )
        return rows

    def _misfit(self, text: str, width: int) -> str:
        if re.match(FENCE, text):
            return str(_core.CODE_FENCE)
        wanted = len(self._layout.names)
        return f"this line, {text[:40]!r}, has {counted(width, 'column')}, but a word has {wanted}"
