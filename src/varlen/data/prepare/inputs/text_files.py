"""Text files; JSON and plain text among them. csrc/rows parses them; this feeds it whole rows."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from varlen import _core
from varlen.data.prepare import columns
from varlen.data.prepare.catted import Catted
from varlen.data.prepare.columns import ABSENT
from varlen.data.prepare.inputs.csv_header import FENCE
from varlen.data.prepare.inputs.file_part import FilePart, digest_of
from varlen.data.prepare.inputs.remote_path import AnyPath
from varlen.data.prepare.inputs.rows import MAX_ROW_BYTES, TOO_LARGE, Block, Fields, Rows
from varlen.data.prepare.inputs.text_stream import HEAD_BYTES, TextStream
from varlen.data.prepare.options import Reading
from varlen.data.spelling import option

CUT_SHORT = "the compressed file is cut short, so the rows from here on are lost"
_MOST_WAITING = 16

Bytes = NDArray[np.uint8]
Parsed = tuple[Any, ...]  # As csrc/bind/rows.cpp gives it.


class TextFile(FilePart):
    """The rows that begin in bytes `start` to `stop` of a file."""

    def __init__(self, path: AnyPath, reading: Reading, name: str | None = None) -> None:
        super().__init__(path, name)
        self._reading = reading
        self._start = 0
        self._stop: int | None = None

    def _open(self) -> TextStream:
        return TextStream(self.path, self._reading.encoding, self._start, self._stop)

    def _head(self) -> bytes:
        with TextStream(self.path, self._reading.encoding) as stream:
            return stream.read(HEAD_BYTES)

    def _has_one_row_a_line(self, head: bytes) -> bool:
        return False

    def split(self, size: int) -> list[Self]:
        """Parts of about `size` bytes, if the file can be entered in the middle."""
        with self._open() as stream:
            head = stream.read(HEAD_BYTES)
            if not (
                stream.is_plain and newline_of(head) == "\n" and self._has_one_row_a_line(head)
            ):
                return [self]
        starts = [0]
        with self.path.open("rb") as file:
            while starts[-1] < self.size:
                file.seek(min(starts[-1] + size, self.size) - 1)
                while (rest := file.readline(2**16)) and not rest.endswith(b"\n"):
                    pass
                starts.append(max(file.tell(), starts[-1] + 1))
        parts = [type(self)(self.path, self._reading, self.name) for _ in starts[1:]]
        for part, (start, stop) in zip(parts, pairwise(starts), strict=True):
            part._start, part._stop, part.size = start, stop, stop - start
        return parts

    def digest(self) -> str | None:
        # The head decides how the rest is read.
        head = digest_of(self.path, 0, min(self._start, HEAD_BYTES))
        body = digest_of(self.path, self._start, self._start + self.size)
        return f"{type(self).__name__} {head} {body}"

    @cached_property
    def _lines_before(self) -> int:
        """Costly in a large file, and needed only to name a bad row."""
        if not self._start:
            return 0
        with TextStream(self.path, None, 0, self._start) as stream:
            return sum(piece.count(b"\n") for piece in iter(partial(stream.read, 2**22), b""))

    def _place(self, line: int) -> str:
        return f"{self.name}:{self._lines_before + line}"

    def _rows(self, fields: Fields, parse: Callable[[], Parsed], data: Bytes, line: int) -> Rows:
        cells, lines, starts, bad, keys, blank, *_ = parse()
        rows = Rows(lines + line, self._place, [(line + at, cause) for at, cause in bad])
        rows.blank = blank + line
        rows.keys.update({key.decode(errors="replace"): count for key, count in keys})

        def lacks(name: str, index: int) -> str:
            text = data[starts[index] : starts[index + 1] if index + 1 < len(rows) else None]
            row, _ = _DECODER.raw_decode(text.tobytes().decode(errors="replace"))
            return columns.missing(name, row, "this row")

        for (role, field), (kinds, offsets, values) in zip(fields.items(), cells, strict=True):
            explain = partial(lacks, field.name)
            rows.columns[role] = rows.from_cells(field, kinds, Catted(values, offsets), explain)
        return rows

    def _problem(self, fields: Fields, line: int, cause: str) -> Block:
        rows = Rows(np.empty(0, np.int64), self._place, [(line, cause)])
        rows.columns = {role: rows.from_values(field, []) for role, field in fields.items()}
        return Block(lambda: rows, 0, 0)

    def _end_of_rows(self, held: bytes, newline: bytes) -> int:
        return held.rfind(newline) + 1

    def _blocks_of_lines(
        self, fields: Fields, block_bytes: int, newline: str, parse: Callable[[Bytes], Parsed]
    ) -> Iterator[Block]:
        """Line ends are easy to find, so the parsing can be left to other threads."""
        line, held, end_of_line = 1, b"", newline.encode()
        with self._open() as stream:
            while True:
                more = stream.read(_next_read(held, block_bytes))
                held += more
                is_last = not more and not stream.cut_short
                end = len(held) if is_last else self._end_of_rows(held, end_of_line)
                if end:
                    data = np.frombuffer(held, np.uint8, end)
                    rows = partial(self._rows, fields, partial(parse, data), data, line)
                    yield Block(rows, end, stream.advance())
                    line += int(np.count_nonzero(data == ord(newline)))
                    held = held[end:]
                elif len(held) > MAX_ROW_BYTES:
                    yield self._problem(fields, line, TOO_LARGE)
                    while held and end_of_line not in held:
                        held = stream.read(block_bytes)
                    line, held = line + 1, held.partition(end_of_line)[2]
                if not more:
                    break
            if stream.cut_short:
                yield self._problem(fields, line, CUT_SHORT)

    def _blocks_in_turn(
        self,
        fields: Fields,
        block_bytes: int,
        parse: Callable[[Bytes, bool, int], Parsed],
        skip: int = 0,
        line: int = 1,
        last_row_fault: Callable[[str], str | None] = lambda text: None,
    ) -> Iterator[Block]:
        """Where a row may span lines, only parsing finds its end."""
        # From the newest block that has a row on, until it is known whether that row is the last.
        waiting: list[Block] = []
        newest_row = b""
        with self._open() as stream:
            held = b""
            while len(held) < skip and (more := stream.read(block_bytes)):
                held += more
            held = held[skip:]
            while True:
                try:
                    more = stream.read(_next_read(held, block_bytes))
                    held += more
                    data = np.frombuffer(held, np.uint8)
                    parsed = parse(data, not more and not stream.cut_short, line)
                    _, _, starts, bad, *_, end, lines = parsed
                    if not end and len(held) > MAX_ROW_BYTES:
                        raise ValueError(f"{self._place(line)}: {TOO_LARGE}; is a quote left open?")
                except ValueError:
                    yield from waiting  # They may have an earlier bad row.
                    raise
                if len(starts):
                    yield from waiting
                    waiting, newest_row = [], held[starts[-1] : min(end, starts[-1] + 2**16)]
                if end:
                    rows = partial(self._rows, fields, partial(tuple, parsed), data[:end], line)
                    waiting.append(Block(rows, end, stream.advance()))
                elif bad:
                    waiting.append(self._problem(fields, line, bad[0][1]))
                if not newest_row or len(waiting) > _MOST_WAITING:
                    yield from waiting
                    waiting, newest_row = [], b""
                line, held = line + lines, held[end:]
                if not more:
                    break
            if newest_row and (cause := last_row_fault(newest_row.decode(errors="replace"))):
                waiting[0] = waiting[0]._replace(rows=partial(_without_last, waiting[0], cause))
            yield from waiting
            if stream.cut_short:
                yield self._problem(fields, line, CUT_SHORT)


def _without_last(block: Block, cause: str) -> Rows:
    rows = block.rows()
    rows.bad[len(rows) - 1] = cause
    return rows


def _next_read(held: bytes, block_bytes: int) -> int:
    """Doubling keeps the work on a long row linear in its size."""
    return min(max(block_bytes, len(held)), MAX_ROW_BYTES + 1 - len(held))


def newline_of(head: bytes) -> str:
    return "\r" if b"\r" in head and b"\n" not in head else "\n"


# Numbers stay unread: Python refuses very long ones.
_DECODER = json.JSONDecoder(parse_int=lambda digits: 0)


class LinesFile(TextFile):
    def first_rows(self) -> list[Mapping[Any, Any]]:
        return [{"text": ""}]

    def _has_one_row_a_line(self, head: bytes) -> bool:
        return True

    def blocks(self, fields: Fields, block_bytes: int) -> Iterator[Block]:
        require_text_alone(fields, self.name)
        head = self._head()
        newline = newline_of(head)
        # A pair of fences further down may be part of the text. Others are left from pasting.
        first = head.lstrip()[:80].partition(newline.encode())[0].decode(errors="replace")
        is_whole = len(head) < HEAD_BYTES
        is_closed = is_whole and head.rstrip().endswith(b"```") and head.count(b"```") == 1
        self._is_fenced = bool(re.match(FENCE, first)) or is_closed
        return self._blocks_of_lines(
            fields, block_bytes, newline, lambda data: _core.read_lines(data, newline)
        )

    def _rows(self, fields: Fields, parse: Callable[[], Parsed], data: Bytes, line: int) -> Rows:
        rows = super()._rows(fields, parse, data, line)
        if self._is_fenced:
            for index in np.flatnonzero(pc.match_substring_regex(rows.columns["text"], FENCE)):
                rows.reject(index, _core.CODE_FENCE)
        return rows


def require_text_alone(fields: Fields, name: str) -> None:
    if list(fields) != ["text"] or columns.fold(fields["text"].name) != "text":
        raise ValueError(
            f'{name} is read as plain text, which has the one column "text"; if it is a table, '
            f"pass {option('format', 'json')} or {option('format', 'csv')}, and for a word a "
            f"line {option('format', 'conll')}"
        )


class JsonFile(TextFile):
    """One object a line, objects that span lines, or an array of objects."""

    def _has_one_row_a_line(self, head: bytes) -> bool:
        if re.match(rb'\s*\[\s*(["{\]]|\Z)', head):
            return False
        # A first line that is cut off is a bad row of JSON Lines; one that goes on is not.
        first, _, rest = head.lstrip().partition(newline_of(head).encode())
        return not re.fullmatch(rb"\{\s*|\{.*[,\[{:]\s*", first, re.DOTALL) or bool(
            re.match(rb"\s*\{.*\}[ \t\r]*(\n|\Z)", rest) and first.rstrip()[-1:] != b"["
        )

    def first_rows(self) -> list[Mapping[Any, Any]]:
        rows: list[Mapping[Any, Any]] = []
        with TextStream(self.path, self._reading.encoding) as stream:
            held = b""
            while not rows and (more := stream.read(_next_read(held, 2**16))):
                held += more
                rows = _objects_in(held.decode(errors="replace"))
                if len(held) > MAX_ROW_BYTES // 4:
                    break
        return rows

    def blocks(self, fields: Fields, block_bytes: int) -> Iterator[Block]:
        head, rows = self._head(), self.first_rows()
        paths = []
        for field in fields.values():
            found = (columns.find(field.name, row) for row in rows)
            paths.append(next((keys for keys, value in found if value is not ABSENT), None))
        keys = [
            path or field.name.split(".")
            for path, field in zip(paths, fields.values(), strict=True)
        ]
        newline = newline_of(head)
        if self._has_one_row_a_line(head):
            return self._blocks_of_lines(
                fields,
                block_bytes,
                newline,
                lambda data: _core.read_json_lines(data, newline, keys),
            )
        reader = _core.JsonValuesReader(newline, keys)

        def parse(data: Bytes, last: bool, line: int) -> Parsed:
            parsed = reader.read(data, last)
            if reader.lost():
                at, cause = parsed[3][-1]
                raise ValueError(f"{self._place(line + at)}: {cause}; no later row can be found")
            return parsed

        return self._blocks_in_turn(fields, block_bytes, parse)


def _objects_in(text: str) -> list[Mapping[Any, Any]]:
    """The first whole objects. After one that is not, only a line's start can begin the next."""
    rows: list[Mapping[Any, Any]] = []
    at, pattern = 0, re.compile(r"[\s\[,\ufeff]*+\{")
    for _ in range(100):
        found = pattern.match(text, at) or re.compile(r"[\r\n]\{").search(text, at)
        if not found:
            break
        try:
            row, at = _DECODER.raw_decode(text, found.end() - 1)
            rows.append(row)
        except (ValueError, RecursionError):
            at = found.end()
    return rows
