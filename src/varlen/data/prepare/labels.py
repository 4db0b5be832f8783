"""The one label of each sample.

Labels stay text until all are known, since a CSV file does not say whether "1" is an integer, a
float or a class name, and classes are numbered over the whole input.
"""

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from varlen.data.prepare.inputs.remote_path import AnyPath
from varlen.data.prepare.inputs.rows import Rows
from varlen.data.prepare.options import LabelOptions
from varlen.data.spelling import option
from varlen.data.store.manifest import LabelType

SCHEMA = pa.schema([("label", pa.large_string())])
MOST_CLASSES = 1_000_000

_INTEGER = r"^[+-]?(0|[1-9]\d{0,17})$"
_FLOAT = r"^[+-]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][+-]?\d+)?$"
_BEYOND_CLASSES = r"^\+?[1-9]\d{6,17}$"  # From MOST_CLASSES on.
# Numbers in a form that could mean two things, or that spreadsheets write for none.
_UNCLEAR = r"^[+-]?\d+([.,]\d+)*,\d+(\.\d+)?$"
_NO_NUMBER = r"(?i)^[+-]?(nan|inf|infinity)$"
_END_MARK = b"VARLENST"

# The first label of each form, with its place. One that is "huge" is also of another form.
Examples = dict[str, list[str]]


def _normal(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _as_integers(labels: pa.Array) -> pa.Array:
    """Spells whole numbers such as 2.0 and 2e+00, which pandas and NumPy write, as integers."""
    is_float = pc.match_substring_regex(labels, _FLOAT)
    values = pc.utf8_ltrim(pc.if_else(is_float, labels, "0.5"), "+").cast(pa.float64())
    whole = pc.and_(pc.equal(values, pc.floor(values)), pc.less(pc.abs(values), 2.0**53))
    return pc.if_else(whole, values.cast(pa.int64(), safe=False).cast(labels.type), labels)


def check(rows: Rows, column: str, options: LabelOptions) -> pa.Array:
    """Rejects the rows whose label is absent or does not suit the options."""
    return check_items(rows, rows.columns["label"], None, column, options)


def check_items(
    rows: Rows,
    labels: pa.Array,
    owners: NDArray[np.int64] | None,
    column: str,
    options: LabelOptions,
) -> pa.Array:
    """`owners` has the row of each label, if they come in lists."""
    labels = pc.utf8_trim_whitespace(labels).fill_null("")
    lacks = "has no label" if owners is None else "has an empty item"

    def require(valid: pa.Array, wanted: str) -> None:
        for at in np.flatnonzero(~valid.to_numpy(zero_copy_only=False)):
            if (index := at if owners is None else owners[at]) not in rows.bad:
                found = labels[at].as_py()
                cause = f"holds {found[:60]!r}, which is not {wanted}" if found else lacks
                rows.reject(index, f'column "{column}" {cause}')

    require(pc.not_equal(labels, ""), "a label")
    if options.type != "class" and owners is None:  # "INF" is a usual tag.
        require(pc.invert(pc.match_substring_regex(labels, _NO_NUMBER)), "a finite number")
    if options.type == "integer":
        labels = _as_integers(labels)
        require(pc.match_substring_regex(labels, _INTEGER), "an integer")
    elif options.type == "float":
        labels = pc.replace_substring_regex(labels, r"^([+-]?\d+),(\d+)$", r"\1.\2")
        require(pc.match_substring_regex(labels, _FLOAT), "a number")
    elif options.classes:
        known = set(map(_normal, options.classes))
        spellings = [name for name in pc.unique(labels).to_pylist() if _normal(name) in known]
        listed = ", ".join(options.classes[:20]) + (", ..." if len(options.classes) > 20 else "")
        require(pc.is_in(labels, pa.array(spellings, labels.type)), f"one of the classes {listed}")
    return labels


def examples_in(labels: pa.Array, place: Callable[[int], str]) -> Examples:
    examples, rest = {}, pc.unique(labels)
    forms = {
        "integer": _INTEGER,
        "whole": _INTEGER,
        "float": _FLOAT,
        "unclear": _UNCLEAR,
        "name": "",
    }
    if len(found := rest.filter(pc.match_substring_regex(rest, _BEYOND_CLASSES))):
        examples["huge"] = [found[0].as_py(), place(pc.index(labels, found[0]).as_py())]
    for form, pattern in forms.items():
        matches = pc.match_substring_regex(_as_integers(rest) if form == "whole" else rest, pattern)
        if len(found := rest.filter(matches)):
            examples[form] = [found[0].as_py()[:60], place(pc.index(labels, found[0]).as_py())]
        rest = rest.filter(pc.invert(matches))
    return examples


def type_of(examples: Examples, options: LabelOptions) -> LabelType:
    if options.type:
        return options.type
    if unclear := examples.get("unclear"):
        raise ValueError(
            f"{unclear[1]}: the label {unclear[0]!r} has a comma. "
            f"Pass {option('label_type', 'float')} if that is a decimal comma, "
            f"or {option('label_type', 'class')} if it is a name"
        )
    number = examples.get("float") or examples.get("whole") or examples.get("integer")
    if number and (name := examples.get("name")):
        raise ValueError(
            f"{name[1]}: the label {name[0]!r} is no number, but {number[0]!r} ({number[1]}) is "
            f"one. Pass {option('label_type', 'class')} if all are names, "
            f"or {option('label_type', 'integer')} or float, "
            f"with {option('on_error', 'skip')} to leave out the rest"
        )
    return "class" if not number else "integer" if examples.keys() == {"integer"} else "float"


def require_few_classes(huge: list[str] | None) -> None:
    """An integer label is a class's number, and a model has an output for each up to the top."""
    if huge:
        raise ValueError(
            f"{huge[1]}: the label {huge[0]} would need as many classes, and {MOST_CLASSES:,} is "
            f"the limit. Choose a label_type: {option('label_type', 'class')} numbers "
            f"the labels afresh, and {option('label_type', 'float')} is for regression"
        )


def blocks_in(files: Sequence[AnyPath]) -> Iterator[pa.Array]:
    for path in files:
        with path.open("rb") as file:
            yield from (batch.column(0) for batch in pa.ipc.open_stream(file))


def classes_in(blocks: Iterable[pa.Array], options: LabelOptions) -> list[str]:
    if options.classes:
        return list(options.classes)
    names: set[str] = set()
    for labels in blocks:
        names.update(map(_normal, pc.unique(labels).to_pylist()))
        if len(names) > MOST_CLASSES:
            raise ValueError(
                f"the labels have more than {MOST_CLASSES:,} classes, which is the limit"
            )
    seen: dict[str, str] = {}
    for name in sorted(names) if options.type is None else ():
        other = seen.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if other != name:
            raise ValueError(
                f"the labels {other!r} and {name!r} look like one class spelled in two ways. "
                f"Correct the data, or pass {option('label_type', 'class')} to keep both"
            )
    return sorted(names)


def numbering_of(classes: Sequence[str]) -> dict[str, int]:
    return {_normal(name): number for number, name in enumerate(classes)}


def numbers_of(
    labels: pa.Array, label_type: LabelType, numbering: Mapping[str, int]
) -> NDArray[Any]:
    if label_type == "class":
        coded = labels.dictionary_encode()
        names = coded.dictionary.to_pylist()
        table = np.array([numbering[_normal(name)] for name in names], np.int64)
        return np.asarray(table[coded.indices.to_numpy()])
    as_type = pa.int64() if label_type == "integer" else pa.float64()
    return np.asarray(pc.utf8_ltrim(labels, "+").cast(as_type).to_numpy())


def write(
    files: Sequence[AnyPath], target: Path, label_type: LabelType, classes: Sequence[str]
) -> tuple[int, int]:
    """Writes the store's file of labels.

    Returns how many outputs a model needs for them, and the lowest if any is below 0, else 0.
    """
    numbering = numbering_of(classes)
    lowest = highest = 0
    with target.open("wb") as out:
        for labels in blocks_in(files):
            values = numbers_of(labels, label_type, numbering)
            if label_type != "class":
                if not (finite := np.abs(values) <= np.finfo(np.float32).max).all():
                    raise ValueError(f"the label {labels[int(finite.argmin())]} is beyond float32")
                lowest, highest = min(lowest, int(values.min())), max(highest, int(values.max()))
            out.write(values.tobytes())
        out.write(_END_MARK)
    return {"class": len(classes), "integer": highest + 1, "float": 1}[label_type], lowest
