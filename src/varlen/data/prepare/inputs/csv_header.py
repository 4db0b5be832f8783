"""Finds the header and the dialect of a table from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from varlen.data.prepare.columns import ABSENT, USUAL_NAMES, fold, match
from varlen.data.prepare.inputs.text_stream import HEAD_BYTES
from varlen.data.prepare.options import Reading

_DELIMITERS = ",\t;|"
_ONE_COLUMN = "\x1f"  # Under a header of one name, nothing divides a row.
_LINES_SEARCHED = 50


@dataclass(frozen=True)
class Header:
    names: list[str]
    line: int  # From 1.
    text: bytes
    end: int  # Where the rows begin.
    delimiter: str
    quotes: bool
    spaced: bool


def _quoted_or_plain(delimiter: str) -> re.Pattern[str]:
    stop = re.escape(delimiter)
    return re.compile(rf' ?"(?:[^"]++|"")*+(?:"(?=[{stop}\r\n]|\Z)|\Z)|[^{stop}\r\n]*')


def _records(text: str, delimiter: str) -> Iterator[list[str]]:
    """The fields of each record, quotes and all. The csv module would refuse long ones."""
    pattern, at, fields = _quoted_or_plain(delimiter), 0, []
    while at < len(text) and (found := pattern.match(text, at)):
        fields.append(found[0])
        at = found.end() + 1
        if text[at - 1 : at] != delimiter or at == len(text):
            if "".join(fields).strip():
                yield fields
            fields = []


def _uses_quotes(rows: str, delimiter: str) -> bool:
    """Tab-separated files are often written with no quoting at all."""
    if delimiter != "\t":
        return True
    needed = bare = False
    for record in islice(_records(rows, delimiter), 5000):
        for text in record:
            if re.fullmatch(r'"(?:[^"]++|"")*+"', text):
                needed |= '""' in text[1:-1]
            elif not (text.startswith('"') and rows.endswith(text) and len(rows) > HEAD_BYTES // 8):
                bare |= '"' in text  # Unless the end of the head has cut the field in two.
    return needed or not bare


def _is_spaced(records: Sequence[Sequence[str]]) -> bool:
    """Whether a space follows each delimiter, and so belongs to it and not to the text."""
    starts = {text[0] for record in records for text in record[1:] if text}
    return starts - {'"'} == {" "} and any(name.startswith(" ") for name in records[0][1:])


def find_header(head: bytes, wanted: Sequence[str], reading: Reading) -> Header | None:
    """The line that names most of `wanted` and is as wide as the rows below it.

    Titles and notes above it are passed over. With nothing wanted, usual names count.
    """
    lines = head.splitlines(keepends=True)
    declared = re.match(rb'"?sep=(.)"?[,;\t]*\r?$', lines[0].rstrip(b"\n")) if lines else None
    delimiters = reading.delimiter or (declared[1].decode("latin-1") if declared else _DELIMITERS)
    best: tuple[tuple[int, ...], Header] | None = None
    filled = ((at, line) for at, line in enumerate(lines, 1) if line.strip())
    for number, line in islice(filled, _LINES_SEARCHED):
        text = line.rstrip(b"\r\n")
        if len(text) > 2**16:
            break
        end = sum(map(len, lines[:number]))
        below = head[end : end + 2**15].decode(errors="replace")
        for delimiter in delimiters:
            decoded = text.decode(errors="replace")
            names = next(csv.reader([decoded], delimiter=delimiter, skipinitialspace=True))
            found = sum(match(name, names) is not ABSENT for name in wanted)
            found += not wanted and any(fold(name) in USUAL_NAMES for name in names)
            if not any(map(fold, names)) or (best is not None and found < best[0][0]):
                continue
            records = list(islice(_records(below, delimiter), 12))
            widths = Counter(map(len, records))
            fits = all(len(names) - width in (0, 1) for width, _ in widths.most_common(1))
            score = (
                found,
                bool(fits and (widths or number == 1)),
                len(names) > 1,
                -number,
                len(names),
            )
            if best is None or score > best[0]:
                spaced = len(names) > 1 and _is_spaced([*_records(decoded, delimiter), *records])
                divider = delimiter if len(names) > 1 else _ONE_COLUMN
                best = score, Header(names, number, text, end, divider, True, spaced)
        if best and best[0][:3] == (max(1, len(wanted)), True, True):
            break
    if best is None:
        return None
    header, quotes = best[1], reading.quotes
    if quotes is None:
        quotes = _uses_quotes(head[header.end :].decode(errors="replace"), header.delimiter)
    return replace(header, quotes=quotes)
