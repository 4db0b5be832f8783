"""Tables as text: CSV, TSV and the like."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from varlen import _core
from varlen.data.prepare import columns
from varlen.data.prepare.columns import ABSENT, Holds
from varlen.data.prepare.inputs.csv_header import Header, find_header, records_in, unquoted
from varlen.data.prepare.inputs.remote_path import AnyPath
from varlen.data.prepare.inputs.rows import MAX_ROW_BYTES, Block, Fields, Rows
from varlen.data.prepare.inputs.text_files import Bytes, Parsed, TextFile
from varlen.data.prepare.inputs.text_stream import HEAD_BYTES
from varlen.data.prepare.options import Reading
from varlen.data.spelling import option

_TOTAL = re.compile(
    r"((grand |sub-?)?totals?|total général|totale|totaal|sum(me)?|gesamt(summe|ergebnis)?|итого"
    r"|всего|合计|总计|合計|총계)\s*:?\s*(\(?\d[\d., ]*(rows|records|items)?\)?)?",
    re.IGNORECASE,
)
_FIGURE = re.compile(r"[\W\d]*(rows|records|items)?|=.*")
_THREE_LINES = re.compile(rb"([^\r\n]*+[\r\n]++){3}")
_COLUMNS_AT_ONCE = 256


class CsvFile(TextFile):
    def __init__(
        self, path: AnyPath, reading: Reading, name: str | None, say: Callable[[str], None]
    ) -> None:
        super().__init__(path, reading, name)
        self._say = say
        self._guessed: Header | None = None  # By `first_rows`; it spares `blocks` a search.

    def _head(self) -> bytes:
        """It reaches past the first row, however wide the table."""
        with self._open() as stream:
            head = stream.read(HEAD_BYTES)
            while not _THREE_LINES.match(head) and len(head) < MAX_ROW_BYTES // 16:
                if not (more := stream.read(HEAD_BYTES)):
                    break
                head += more
        return head

    def _header(self, head: bytes, wanted: Sequence[str]) -> Header | None:
        is_tsv = not {".tsv", ".tab"}.isdisjoint(map(str.lower, self.path.suffixes))
        return find_header(head, wanted, self._reading, is_tsv)

    def _read(self, header: Header, positions: Sequence[int], data: Bytes, last: bool) -> Parsed:
        return _core.read_csv(
            data,
            last,
            delimiter=header.delimiter,
            quotes=header.quotes,
            quotes_in_doubt=header.quotes_in_doubt,
            spaced=header.spaced,
            fields=len(header.names),
            header=header.text if len(header.names) > 1 else b"",
            positions=positions,
        )

    def first_rows(self) -> list[Mapping[Any, Any]]:
        head = self._head()
        if (header := self._header(head, [])) is None:
            return []
        self._guessed = header
        data = np.frombuffer(head[header.end :], np.uint8)
        starts = self._read(header, [], data, True)[2]
        data = data[: starts[1] if len(starts) > 1 else None]
        row = {}
        # The parser sets room for a whole block aside for each column.
        for first in range(0, len(header.names), _COLUMNS_AT_ONCE):
            positions = range(len(header.names))[first : first + _COLUMNS_AT_ONCE]
            cells = self._read(header, positions, data, True)[0]
            for at, (_, _, values) in zip(positions, cells, strict=True):
                row[header.names[at]] = values.tobytes().decode()
        return [row]

    def blocks(self, fields: Fields, block_bytes: int) -> Iterator[Block]:
        wanted = [field.name for field in fields.values() if not field.optional]
        header, self._guessed = self._guessed, None
        if header is None or header.line > 1 or not set(wanted) <= set(header.names):
            header = self._header(head := self._head(), wanted)
            if header is None:
                if head.strip(b' \t\r\n,;"'):
                    raise ValueError(f"{self.name}: no header was found in its first lines")
                return iter(())
        positions = [self._position(header, field) for field in fields.values()]
        if header.titles:
            (line, text), more = header.titles[0], len(header.titles) - 1
            self._say(
                f"{self._place(line)}: {text[:60]!r} is passed over as a title"
                + (f", with {more} more above the table" if more else "")
            )
        self._has_decimal_commas = header.delimiter == ";"
        return self._blocks_in_turn(
            fields,
            block_bytes,
            lambda data, last, _: self._read(header, positions, data, last),
            skip=header.end,
            line=header.first_row,
            last_row_fault=lambda text: _total_cause(text, header),
        )

    def _position(self, header: Header, field: columns.RowField) -> int:
        name, place = columns.match(field.name, header.names), self._place(header.line)
        if name is ABSENT and not field.optional:
            cause = columns.missing(field.name, header.names, "the header" if header.text else "it")
            if header.text and field.name.isdecimal():
                cause += f"; if the table has no header, pass {option('no_header', True)}"
            raise ValueError(f"{place}: {cause}")
        if header.names.count(name) > 1:
            raise ValueError(f'{place}: the header has "{name}" twice')
        return -1 if name is ABSENT else header.names.index(name)

    def _rows(self, fields: Fields, parse: Callable[[], Parsed], data: Bytes, line: int) -> Rows:
        rows = super()._rows(fields, parse, data, line)
        for role, field in fields.items():
            if field.holds is Holds.LABEL and self._has_decimal_commas:
                # 1,234 could as well be over a thousand, and is left for labels.py to ask about.
                labels = rows.columns[role]
                pointed = pc.replace_substring_regex(labels, r"^(\s*-?\d+),(\d+\s*)$", r"\1.\2")
                unclear = pc.match_substring_regex(labels, r"^\s*-?[1-9]\d?\d?,\d\d\d\s*$")
                rows.columns[role] = pc.if_else(unclear, labels, pointed)
        return rows


def _total_cause(text: str, header: Header) -> str | None:
    """Why the last row of a table, with which `text` begins, is no sample."""
    record = next(records_in(text, header.delimiter), [])
    first, *rest = [cell for field in record if (cell := unquoted(field).strip())] or [""]
    if _TOTAL.fullmatch(first.strip("*")) and all(map(_FIGURE.fullmatch, rest)):
        return (
            f"this last row, {first!r}, looks like the table's total. Delete it, or pass "
            f"{option('on_error', 'skip')}; if it is a sample, move it up"
        )
    return None
