"""Rows as every reader gives them, whatever the format."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from varlen import _core
from varlen.data.prepare.catted import Catted, lengths_of, offsets_of
from varlen.data.prepare.columns import ABSENT, Holds, RowField
from varlen.data.prepare.inputs import list_cells

MAX_ROW_BYTES = 256 * 2**20
TOO_LARGE = f"this row is larger than {MAX_ROW_BYTES >> 20} MiB, which is the limit"

# As CellKind in csrc/rows/rows.h.
_MISSING, _NULL, _TEXT, _NUMBER, _BOOLEAN, _NESTED = range(6)
_CELL_NAMES = {_NUMBER: "a number", _BOOLEAN: "true or false", _NESTED: "a list or an object"}
_WANTED = {
    Holds.TEXT: "text",
    Holds.INTEGERS: "a list of integers",
    Holds.LABEL: "a number or a class name",
    Holds.TEXTS: "a list of texts",
    Holds.LABELS: "a list of names or numbers",
    Holds.NUMBERS: "a list of numbers",
    Holds.ID: "a text or a number",
}
_LISTS_OF_TEXT = (Holds.TEXTS, Holds.LABELS)
_TEXT_LISTS = pa.large_list(pa.large_string())

Fields = Mapping[str, RowField]


@dataclass
class Rows:
    """Some rows' columns, by role.

    Text and labels are Arrow large strings, and lists of them large lists. Integers and numbers
    are Catted, and JSON and ids are lists. A null is null, an empty row or None. A bad row keeps
    its slot, with anything in it.
    """

    numbers: NDArray[np.int64]  # Each row's line, say.
    place: Callable[[int], str]  # Names a number.
    unreadable: list[tuple[int, str]] = field(default_factory=list)  # These have no slot.
    columns: dict[str, Any] = field(default_factory=dict)
    bad: dict[int, str] = field(default_factory=dict)
    # Where rows have keys of their own: how many have something under each.
    keys: Counter[Any] = field(default_factory=Counter)
    # The numbers of rows with nothing in them, which have no slot either.
    blank: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))

    def __len__(self) -> int:
        return len(self.numbers)

    def reject(self, index: int | np.integer[Any], cause: str) -> None:
        self.bad.setdefault(int(index), cause)

    def good(self) -> NDArray[np.bool_]:
        flags = np.ones(len(self), bool)
        flags[list(self.bad)] = False
        return flags

    def problems(self) -> list[str]:
        found = [(int(self.numbers[index]), cause) for index, cause in self.bad.items()]
        return [f"{self.place(at)}: {cause}" for at, cause in sorted(found + self.unreadable)]

    def _wrong(self, index: int, wanted: RowField, found: str) -> None:
        self.reject(index, f'column "{wanted.name}" holds {found}, not {_WANTED[wanted.holds]}')

    def from_cells(
        self, wanted: RowField, kinds: NDArray[np.uint8], cells: Catted, lacks: Callable[[int], str]
    ) -> Any:
        """A column from what csrc/rows found. `lacks` explains a row without it."""
        if not wanted.optional:
            for index in np.flatnonzero(kinds == _MISSING).tolist():
                self.reject(index, lacks(index))
        if wanted.holds is Holds.JSON and not len(cells.values):  # Most chats have no tools, say.
            return [None] * cells.rows
        strings = cells.as_bytes(pa.large_string())
        if wanted.holds in (Holds.JSON, Holds.NUMBERS, *_LISTS_OF_TEXT):
            return self.from_values(wanted, strings.to_pylist())
        if wanted.holds is Holds.ID:
            pairs = zip(kinds.tolist(), strings.to_pylist(), strict=True)
            return self.from_values(wanted, [p if p[0] > _NULL else None for p in pairs], _of_cell)
        if wanted.holds is Holds.INTEGERS:
            values, offsets, bad = _core.read_integer_lists(cells.values, cells.offsets)
            for index in [*bad, *np.flatnonzero(kinds == _NUMBER)]:
                self._wrong(index, wanted, _brief(strings[index].as_py()))
            return Catted(values, offsets)
        last_taken = _TEXT if wanted.holds is Holds.TEXT else _BOOLEAN
        for index in np.flatnonzero(kinds > last_taken).tolist():
            self._wrong(index, wanted, _CELL_NAMES[kinds[index]])
        if (kinds <= _NULL).any():
            return pc.if_else(pa.array(kinds > _NULL), strings, pa.scalar(None, strings.type))
        return strings

    def from_arrow(self, wanted: RowField, array: pa.Array) -> Any:
        if pa.types.is_dictionary(array.type):
            array = array.dictionary_decode()
        is_opaque = wanted.holds is Holds.ID or isinstance(array.type, pa.JsonType)
        if isinstance(array, pa.ExtensionArray) and not is_opaque:
            array = array.storage
        kind, types = array.type, pa.types
        if wanted.holds in (Holds.TEXT, Holds.LABEL):
            if kind in (pa.string(), pa.large_string(), pa.string_view()):
                array = array.cast(pa.large_string()).view(pa.large_binary())
            if array.type in (pa.binary(), pa.large_binary()) or (
                wanted.holds is Holds.LABEL and types.is_integer(kind)
            ):
                try:
                    return array.cast(pa.large_string())
                except pa.ArrowInvalid:
                    pass  # Some row is not UTF-8, and is found below.
        elif wanted.holds is Holds.INTEGERS and hasattr(kind, "value_type"):
            flat = array.flatten()
            if wanted.optional and types.is_boolean(flat.type):  # A mask.
                flat = flat.cast(pa.int8())
            if types.is_integer(flat.type) and flat.null_count == 0:
                lengths = pc.list_value_length(array).fill_null(0).to_numpy()
                return Catted(flat.to_numpy(), offsets_of(lengths))
        elif hasattr(kind, "value_field") and (lists := _as_lists(wanted.holds, array)) is not None:
            return lists
        try:
            return self.from_values(wanted, array.to_pylist(), _restorer(kind))
        except UnicodeError:
            return self.from_values(wanted, list(array), lambda cell: cell.as_py())

    def from_values(
        self, wanted: RowField, values: Sequence[Any], restore: Callable[[Any], Any] | None = None
    ) -> Any:
        """A column from Python objects."""
        convert = _CONVERTERS[wanted.holds]
        takes_lists = wanted.holds in (Holds.NUMBERS, *_LISTS_OF_TEXT)
        converted = []
        for index, value in enumerate(values):
            try:
                if restore is not None and value is not None:
                    value = restore(value)
                is_null = (
                    value is None or value is ABSENT or (type(value) is float and math.isnan(value))
                )
                is_null |= takes_lists and isinstance(value, str) and not value.strip()
                converted.append(None if is_null else convert(value))
                continue
            except TypeError:
                self._wrong(index, wanted, f"{type(value).__name__} {_brief(value)}")
            except UnicodeError as error:
                self.reject(index, f'column "{wanted.name}" is not valid UTF-8: {error}')
            except (ValueError, RecursionError) as error:
                self.reject(index, f'column "{wanted.name}" cannot be read: {error}')
            converted.append(None)
        if wanted.holds in (Holds.JSON, Holds.ID):
            return converted
        if wanted.holds in _LISTS_OF_TEXT:
            return pa.array(converted, _TEXT_LISTS)
        if wanted.holds in (Holds.INTEGERS, Holds.NUMBERS):
            lists = [np.empty(0, np.int64) if row is None else row for row in converted]
            flat = np.concatenate([np.empty(0, np.int64), *lists])
            return Catted(flat, offsets_of([len(row) for row in lists]))
        return pa.array(converted, pa.large_binary()).view(pa.large_string())


def _as_lists(holds: Holds, array: pa.Array) -> Any:
    """A column of Arrow's lists with no Python for each row, or None if it needs a closer look."""
    if holds in (Holds.JSON, Holds.ID):
        return None
    flat, types = array.flatten(), pa.types
    offsets = offsets_of(lengths_of(array))
    if holds is Holds.NUMBERS:
        is_whole = types.is_signed_integer(flat.type) or types.is_boolean(flat.type)
        if flat.null_count or not (is_whole or types.is_floating(flat.type)):
            return None
        return Catted(np.array(flat, np.int64 if is_whole else np.float64), offsets)
    is_text = flat.type in (pa.string(), pa.large_string())
    if not is_text and not (holds is Holds.LABELS and types.is_integer(flat.type)):
        return None
    flat = flat.cast(pa.large_string())
    try:
        flat.validate(full=True)
    except pa.ArrowInvalid:
        return None
    return pa.LargeListArray.from_arrays(offsets, flat, mask=array.is_null())


def _brief(value: object) -> str:
    text = repr(value[:80] if isinstance(value, str | bytes | list) else value)
    return text if len(text) <= 40 else f"{text[:37]}..."


def _restorer(kind: pa.DataType) -> Callable[[Any], Any]:
    """From what `to_pylist` gives for a value of this type, not null, to what was put in."""
    if isinstance(kind, pa.JsonType):  # As `datasets` keeps objects that differ in shape.
        return json.loads
    if pa.types.is_struct(kind):
        # Arrow gives each dict of a column every key that any of them has.
        by_key = {one.name: _restorer(one.type) for one in kind}
        return lambda row: {key: by_key[key](item) for key, item in row.items() if item is not None}
    if pa.types.is_map(kind):
        of_item = _restorer(kind.item_type)
        return lambda row: {key: None if item is None else of_item(item) for key, item in row}
    if hasattr(kind, "value_field"):
        of_item = _restorer(kind.value_type)
        return lambda row: [None if item is None else of_item(item) for item in row]
    return lambda value: value


def _to_text(value: Any) -> bytes:
    if isinstance(value, bytes):
        value = value.decode()
    if not isinstance(value, str):
        raise TypeError
    return value.encode()


def _to_label(value: Any) -> bytes:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, Decimal):
        return format(value, "f").encode()
    return json.dumps(value).encode() if isinstance(value, int | float) else _to_text(value)


def _of_cell(cell: tuple[int, str]) -> Any:
    return cell[1] if cell[0] == _TEXT else json.loads(cell[1])


def _to_id(value: Any) -> Any:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, list | tuple | Mapping | np.ndarray):
        raise TypeError
    if isinstance(value, str | bytes):
        return _to_text(value).decode()
    is_plain = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else str(value)  # A date, say.


def _to_json(value: Any) -> Any:
    if isinstance(value, str):
        return json.loads(value) if value.strip() else None
    return _without_arrays(value)


def _without_arrays(value: Any) -> Any:
    """pandas gives each list of a Parquet file as an array, at any depth."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    return [_without_arrays(item) for item in value] if isinstance(value, list) else value


def _to_integers(value: Any) -> NDArray[Any]:
    array = np.asarray(_to_json(value) if isinstance(value, str) else value)
    if array.ndim != 1 or (array.dtype.kind not in "iu" and array.size):
        raise TypeError
    return array.astype(np.int64, copy=False)


_CONVERTERS: dict[Holds, Callable[[Any], Any]] = {
    Holds.TEXT: _to_text,
    Holds.LABEL: _to_label,
    Holds.JSON: _to_json,
    Holds.ID: _to_id,
    Holds.INTEGERS: _to_integers,
    Holds.TEXTS: list_cells.to_texts,
    Holds.LABELS: list_cells.to_labels,
    Holds.NUMBERS: list_cells.to_numbers,
}


class Block(NamedTuple):
    """Some megabytes of input. `rows` does the costly part of reading, on any thread."""

    rows: Callable[[], Rows]
    size: int  # Uncompressed.
    progress: int  # Its share of the part's size.


class InputPart(Protocol):
    """A file, a stretch of one, or of a table. It gives the same blocks each time."""

    name: str
    size: int

    def first_rows(self) -> list[Mapping[Any, Any]]: ...

    def blocks(self, fields: Fields, block_bytes: int) -> Iterator[Block]: ...

    def digest(self) -> str | None:
        """A hash of all that its rows depend on; None if it can be read only once."""

    def stamp(self, anew: bool = False) -> list[int] | None:
        """What changes, at little cost to find out, whenever the digest does.

        At a URL it is that of the first look, unless `anew`.
        """
