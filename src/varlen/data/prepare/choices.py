"""Which choice a label names: by its number, its letter or its text.

The label 2 among the choices 1, 2 and 3 fits in two ways, and only the other rows can tell which is
meant. So each row keeps what it would be in each way until all have been read.
"""

import re
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from varlen.data.prepare.catted import lists_of
from varlen.data.prepare.inputs.rows import Rows
from varlen.data.prepare.labels import Examples
from varlen.data.prepare.options import LabelOptions, PrepareOptions
from varlen.data.prepare.side_columns import SideColumn
from varlen.data.spelling import option
from varlen.data.store.printing import counted

_NUMBER, _LETTER, _TEXT = _WAYS = range(3)
_UNFIT = -1


def label_column(rows: Rows, options: PrepareOptions) -> SideColumn:
    """Each row's choice in each of the ways. Rejects the rows that fit none."""
    name, found = options.columns.label, []
    cells = zip(rows.columns["label"].to_pylist(), rows.columns["choices"].to_pylist(), strict=True)
    for index, (given, listed) in enumerate(cells):
        label, texts = (given or "").strip(), [(one or "").strip() for one in listed or ()]
        found += (readings := _readings(label, texts, options.labels))
        if label and max(readings) == _UNFIT:
            rows.reject(
                index,
                f'column "{name}" holds {label[:60]!r}, which is outside this row\'s '
                f"{counted(len(texts), 'choice')}{_advice(label, len(texts), options.labels)}",
            )
        elif texts and not label:
            rows.reject(index, f'column "{name}" has no label')
    lengths = np.full(len(rows), len(_WAYS))
    return SideColumn("sample", lists_of(pa.array(found, pa.int64()), lengths))


def _readings(label: str, texts: list[str], options: LabelOptions) -> list[int]:
    readings = [_UNFIT] * len(_WAYS)
    if options.classes:
        readings[_NUMBER] = options.classes.index(label) if label in options.classes else _UNFIT
    else:
        if options.type != "class" and (number := re.fullmatch(r"([0-9]{1,9})(\.0*)?", label)):
            readings[_NUMBER] = int(number[1])
        if options.type is None and (letter := re.fullmatch(r"\(?([A-Za-z])[).]?", label)):
            readings[_LETTER] = ord(letter[1].upper()) - ord("A")
        if options.type != "integer" and label in texts:
            readings[_TEXT] = texts.index(label)
    return [one if one < len(texts) else _UNFIT for one in readings]


def _advice(label: str, count: int, options: LabelOptions) -> str:
    if options.type:
        return ""
    if count and label == str(count):
        numbers = ",".join(map(str, range(1, count + 1)))
        return f". Numbers begin at 0; if these begin at 1, pass {option('classes', numbers)}"
    return ". A label is a choice's number from 0, its letter, or its text"


def _table(lists: pa.Array) -> NDArray[np.int64]:
    return np.asarray(lists.flatten().to_numpy()).reshape(-1, len(_WAYS))


def _is_unclear(table: NDArray[np.int64]) -> NDArray[np.bool_]:
    return np.asarray(((table != _UNFIT) & (table != table.max(1, keepdims=True))).any(1))


def examples_in(lists: pa.Array, given: pa.Array, place: Callable[[int], str]) -> Examples:
    if not len(unclear := np.flatnonzero(_is_unclear(_table(lists)))):
        return {}
    at = int(unclear[0])
    return {"unclear": [given[at].as_py()[:60], place(at)]}


def chooser(
    blocks: Iterable[pa.Array], examples: Examples, are_numbers: bool
) -> Callable[[pa.Array], NDArray[np.int64]]:
    """What gives the rows' choices. `are_numbers` says that the input has its labels as such."""
    if "unclear" not in examples:
        return lambda lists: _table(lists).max(1)
    fit_all = np.all([(_table(lists) != _UNFIT).all(0) for lists in blocks], axis=0)
    if fit_all.sum() != 1 and not (are_numbers and fit_all[_NUMBER]):
        label, place = examples["unclear"]
        raise ValueError(
            f"{place}: the label {label!r} is one choice's text, and another's number or letter. "
            f"Pass {option('label_type', 'class')} for texts, {option('label_type', 'integer')} "
            f"for numbers, or {option('classes', 'A,B,C,D')} for letters"
        )
    return lambda lists: _table(lists)[:, fit_all.argmax()]
