"""Makes a prompt of several columns."""

from collections.abc import Mapping
from string import Formatter

import pyarrow as pa
import pyarrow.compute as pc

from varlen.data.spelling import option

TEMPLATE_ROLE = "template"  # With a space and a column's name, the role of that column.
PARAGRAPH = "\n\n"


def pieces_of(template: str) -> list[tuple[str, str | None]]:
    """Each stretch of plain text, and the column that follows it."""
    try:
        pieces = list(Formatter().parse(template))
    except ValueError:
        pieces = []
    names = [name for _, name, _, _ in pieces if name is not None]
    if not names or not all(names) or any(spec or conversion for *_, spec, conversion in pieces):
        raise ValueError(
            f"{option('prompt_template')} takes columns' names in braces, as in "
            f"'{{title}}: {{body}}', and {{{{ or }}}} for a brace itself; got {template!r}"
        )
    return [(text, name) for text, name, _, _ in pieces]


def _text(text: str | None) -> pa.Scalar:
    return pa.scalar(text, pa.large_string())


def filled(template: str, columns: Mapping[str, pa.Array]) -> pa.Array:
    """A null counts as an empty text."""
    parts = []
    for text, name in pieces_of(template):
        parts += [_text(text), *([columns[f"{TEMPLATE_ROLE} {name}"]] if name else [])]
    return pc.binary_join_element_wise(*parts, _text(""), null_handling="replace")


def breaks_after(texts: pa.Array) -> pa.Array:
    """A blank line for each text that is not empty, and nothing for the others."""
    is_filled = pc.greater(pc.binary_length(texts), 0).fill_null(False)
    return pc.if_else(is_filled, _text(PARAGRAPH), _text(""))


def paragraphs(first: pa.Array | None, second: pa.Array | None) -> pa.Array:
    """The two with a blank line between them. Where one is empty or null, the other."""
    if first is None or second is None:
        return second if first is None else first
    has_first, has_second = (pc.greater(pc.binary_length(one), 0) for one in (first, second))
    both = pc.binary_join_element_wise(first, second, _text(PARAGRAPH))
    has_first, has_second = has_first.fill_null(False), has_second.fill_null(False)
    alone = pc.if_else(has_second, second, pc.coalesce(first, second))
    return pc.if_else(pc.and_(has_first, has_second), both, alone)
