import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import pytest

from varlen.config.checking import AtLeast, Keys, check_keys, check_value


@pytest.mark.parametrize(
    ("value", "hint", "result"),
    [
        (3, float, 3.0),
        ("3e-4", float, 3e-4),
        (1e3, int, 1000),
        (2**62 + 1, int, 2**62 + 1),
        ("1", float | str, "1"),
        (None, int | None, None),
        ([1, 2], tuple[float, float], (1.0, 2.0)),
        ((1, 2), Sequence[int], [1, 2]),
        ("a", Path, Path("a")),
        (Path("a"), str, "a"),
        ({"a": 1}, dict[str, float], {"a": 1.0}),
        (1, Annotated[int, AtLeast(1)] | None, 1),
    ],
)
def test_values_take_the_hinted_type(value, hint, result):
    assert repr(check_value(value, hint, "a.b")) == repr(result)


@pytest.mark.parametrize(
    ("value", "hint", "message"),
    [
        ("ten", int, "must be an integer, got 'ten'"),
        (1.5, int | None, "must be an integer, got 1.5"),
        (True, int, "must be an integer, got True"),
        (1, bool, "must be true or false, got 1"),
        (float("nan"), float, "must be a number, got nan"),
        (None, str, "must be a string, got None"),
        (0, Annotated[int, AtLeast(1)], "must be an integer of at least 1, got 0"),
        ([1], tuple[float, float], "must be a list [a number, a number], got [1]"),
        ("ab", list[str], "must be a list, each item a string, got 'ab'"),
        ("flatt", Literal["flat", "padded"], "flat, padded, got 'flatt'. Did you mean flat?"),
    ],
)
def test_a_wrong_value_names_its_path(value, hint, message):
    with pytest.raises(ValueError, match=rf"^a\.b: .*{re.escape(message)}$"):
        check_value(value, hint, "a.b")


def factory(first, *, width: "int", lr: float = 0.0, other: "Unknown" = None):  # noqa: F821
    pass


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"widht": 1}, "s.widht: unknown key. Did you mean s.width?"),
        ({"learning_rate": 1}, "Did you mean s.lr?"),
        ({"rl": 1}, "Did you mean s.lr?"),
        ({"steps": 1}, "Did you mean train.steps?"),
        ({"first": 1}, "The keys are: width, lr, other"),
        ({3: 1}, "s.3: unknown key"),
        ({}, "s.width: this key is required"),
        ({"width": "wide"}, "s.width: must be an integer"),
        ([], "s: must be a section"),
    ],
)
def test_a_section_is_checked_against_a_signature(section, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        check_keys(section, Keys.of(factory, skip=1), "s", elsewhere=["train.steps"])


def test_hints_that_do_not_resolve_and_open_signatures_take_anything():
    section = {"width": 1, "other": [1]}
    assert check_keys(section, Keys.of(factory, skip=1), "s") == section
    assert check_keys(section, Keys.of(lambda **keys: None), "s") == section
