"""Lists of classes: a tag for each word, or several labels for a text.

They stay text until all are known, as the one label of labels.py does.
"""

from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from varlen.data.prepare import labels
from varlen.data.prepare.catted import lengths_of, lists_of
from varlen.data.prepare.inputs.rows import Rows
from varlen.data.prepare.labels import Examples
from varlen.data.prepare.options import LabelOptions, PrepareOptions
from varlen.data.prepare.side_columns import SideColumn
from varlen.data.spelling import option
from varlen.data.store.kinds import NO_LOSS
from varlen.data.store.manifest import Classes


def _owners(lists: pa.Array) -> NDArray[np.int64]:
    return np.repeat(np.arange(len(lists)), lengths_of(lists))


def of_words(rows: Rows, options: PrepareOptions) -> pa.Array:
    """A tag that is null or -100 becomes null: that word has none."""
    lists = rows.columns["tags"]
    tags = lists.flatten()
    has = np.array(pc.not_equal(tags, str(NO_LOSS)).fill_null(False), bool)
    name, owners = str(options.columns.tags), _owners(lists)[has]
    checked = labels.check_items(rows, tags.filter(pa.array(has)), owners, name, options.labels)
    return lists_of(checked.take(pa.array(has.cumsum() - 1, mask=~has)), lengths_of(lists))


def of_samples(rows: Rows, options: PrepareOptions) -> SideColumn:
    lists, name = rows.columns["label"], str(options.columns.label)
    for index in np.flatnonzero(np.array(lists.is_null(), bool)):
        rows.reject(index, f'column "{name}" has no labels; [] is a text of no class')
    owners, lengths = _owners(lists), lengths_of(lists)
    is_flag = pc.match_substring_regex(lists.flatten(), r"^([01](\.0*)?|true|false)$")
    flags = np.bincount(owners[np.array(is_flag.fill_null(False), bool)], minlength=len(rows))
    for index in np.flatnonzero((flags == lengths) & (lengths > 1)):
        if len(set(lists[int(index)].as_py())) < lengths[index]:
            rows.reject(
                index,
                f'column "{name}" seems to hold a 0 or 1 for every class; list the names or '
                "numbers of the text's classes instead",
            )
    checked = labels.check_items(rows, lists.flatten(), owners, name, options.labels)
    return SideColumn("list", lists_of(checked, lengths))


def examples_in(lists: pa.Array, place: Callable[[int], str]) -> Examples:
    items = lists.flatten()
    owners, items = _owners(lists)[np.array(items.is_valid(), bool)], items.drop_null()
    examples = labels.examples_in(items, lambda at: place(owners[at]))
    for at in np.flatnonzero(np.array(pc.match_substring_regex(items, r"^-\d+$"), bool))[:1]:
        examples["negative"] = [items[int(at)].as_py(), place(owners[at])]
    return examples


def classes_of(
    blocks: Iterable[pa.Array], examples: Examples, huge: list[str] | None, options: LabelOptions
) -> Classes:
    examples = dict(examples)
    negative, to_names = examples.pop("negative", None), option("label_type", "class")
    items = (lists.flatten().drop_null() for lists in blocks)
    if not examples and not options.classes:
        raise ValueError("no row has a tag or a label, so there are no classes")
    label_type = labels.type_of(examples, options)
    if label_type == "class":
        names = labels.classes_in(items, options)
        return Classes(count=len(names), names=names)
    if label_type == "float":
        label, place = examples.get("float") or examples["whole"]
        raise ValueError(
            f"{place}: the label {label} is no class's name or number. Pass "
            f"{option('label_type', 'integer')} if 1.0 means 1, or {to_names} if it is a name"
        )
    if negative:
        raise ValueError(
            f"{negative[1]}: the label {negative[0]} is no class's number, since those begin at 0; "
            f"pass {to_names} to number the labels afresh"
        )
    labels.require_few_classes(huge)
    highest = max(int(labels.numbers_of(one, "integer", {}).max(initial=0)) for one in items)
    return Classes(count=highest + 1, names=None)


def numberer(classes: Classes) -> Callable[[pa.Array], NDArray[np.int32]]:
    """What gives the numbers of some lists' items."""
    numbering = labels.numbering_of(classes["names"] or ())

    def numbers_of(lists: pa.Array) -> NDArray[np.int32]:
        items = lists.flatten()
        numbers = np.full(len(items), NO_LOSS, np.int32)
        numbers[np.array(items.is_valid(), bool)] = labels.numbers_of(
            items.drop_null(), "class" if numbering else "integer", numbering
        )
        return numbers

    return numbers_of
