"""A sheet of a workbook. It is read as the CSV file that it would be saved as."""

import csv
import datetime
import io
import re
import tempfile
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

from varlen.data.durable import naming
from varlen.data.prepare.columns import ABSENT, match
from varlen.data.prepare.inputs.csv_file import CsvFile
from varlen.data.prepare.inputs.csv_header import Header, records_in
from varlen.data.prepare.inputs.file_part import FilePart
from varlen.data.prepare.inputs.text_stream import TextStream
from varlen.data.prepare.options import Reading
from varlen.data.spelling import option


def _as_typed(cell: object) -> str:
    if isinstance(cell, bool):
        return "TRUE" if cell else "FALSE"
    if isinstance(cell, float):
        # All numbers are stored as floats, of which a spreadsheet shows 15 digits.
        return str(int(cell)) if cell.is_integer() and abs(cell) < 2**63 else f"{cell:.15g}"
    if isinstance(cell, datetime.timedelta):
        minutes, seconds = divmod(round(abs(cell).total_seconds()), 60)
        return f"{'-' * (cell.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(cell)


class Sheet(CsvFile):
    def __init__(
        self, file: FilePart, reading: Reading, say: Callable[[str], None], stack: ExitStack
    ) -> None:
        as_saved = replace(reading, encoding="utf-8", delimiter=",", quotes=True)
        super().__init__(file.path, as_saved, file.name, say)
        self._stack = stack

    def _cells(self) -> list[list[Any]]:
        import python_calamine as calamine

        # As a file, so that its contents tell its format, and not its name.
        with self.path.open("rb") as opened, io.BytesIO(opened.read()) as file:
            try:
                book = calamine.CalamineWorkbook.from_filelike(file)
                kind, visible = calamine.SheetTypeEnum.WorkSheet, calamine.SheetVisibleEnum.Visible
                is_shown = {
                    one.name: one.visible == visible
                    for one in book.sheets_metadata
                    if one.typ == kind
                }
                sheet = self._choose(is_shown, book.get_sheet_by_name)
                return sheet.to_python(skip_empty_area=False) if sheet else []
            except calamine.CalamineError as error:
                raise ValueError(f"{self.name} cannot be read as a workbook: {error}") from None

    def _choose(self, is_shown: dict[str, bool], load: Callable[[str], Any]) -> Any:
        """The sheet that was asked for, or else the only one in which something can be seen."""
        names, given = list(is_shown), self._reading.sheet
        if given is None:
            filled = [sheet for sheet in map(load, filter(is_shown.get, names)) if sheet.height]
            if len(filled) < 2:
                return filled[0] if filled else None
            names = [sheet.name for sheet in filled]
        elif (name := match(given, names)) is not ABSENT:
            return load(name)
        elif given.isdecimal() and int(given) < len(names):
            return load(names[int(given)])
        raise ValueError(
            f"{self.name} has {'several sheets' if given is None else f'no sheet {given!r}'}; "
            f"choose with {option('sheet')} from {', '.join(map(repr, names))}"
        )

    @cached_property
    def _saved(self) -> Path:
        saved = Path(self._stack.enter_context(tempfile.TemporaryDirectory()), "sheet.csv")
        cells = self._cells()
        with naming(saved), saved.open("w", encoding="utf-8", newline="") as out:
            writer = csv.writer(out, quoting=csv.QUOTE_ALL, lineterminator="\n")
            writer.writerows(map(_as_typed, row) for row in cells)
        return saved

    def _header(self, head: bytes, wanted: Sequence[str]) -> Header | None:
        """A cell beside the table is a column without a name, and not half a text as in CSV."""
        if (header := super()._header(head, wanted)) is None or not header.text:
            return header
        width = len(next(records_in(header.text.decode("latin-1"), ",")))
        return replace(header, names=header.names + [""] * (width - len(header.names)))

    def _open(self) -> TextStream:
        return TextStream(self._saved, "utf-8")

    @cached_property
    def _first_lines(self) -> list[int]:
        """Of each row of the sheet, since a cell may have several."""
        rows = re.finditer(rb'(?:"[^"]*+"|,)*+\n', self._saved.read_bytes())
        return list(accumulate((len(row[0].splitlines()) for row in rows), initial=1))

    def _place(self, line: int) -> str:
        return f"{self.name}:{bisect_right(self._first_lines, line)}"
