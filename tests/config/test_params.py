import dataclasses
from dataclasses import InitVar, dataclass, field

import pytest

from varlen.config import allow_extra_fields, create_nested_dataclass, instantiate_dataclass, params


@allow_extra_fields
@dataclass
class Inner:
    width: int = 8


@dataclass
class Outer:
    inner: Inner = field(default_factory=Inner)
    maybe: Inner | None = None
    many: list[Inner] = field(default_factory=list)
    named: dict[str, Inner] = field(default_factory=dict)
    pair: tuple[int, Inner] | None = None
    plain: dict = field(default_factory=dict)


def test_scalars_are_defaults_and_dicts_nest():
    made = create_nested_dataclass("Made", {"a": 1, "b": None, "c": {"d": {"e": "x"}}, "f": (1, 2)})
    assert made.__name__ == "Made"
    assert dataclasses.asdict(made()) == {"a": 1, "b": None, "c": {"d": {"e": "x"}}, "f": (1, 2)}
    assert made(a=5).a == 5


def test_containers_start_empty_and_are_not_shared():
    made = create_nested_dataclass("Made", {"a": [1], "b": {2}, "c": {"d": [3]}, "e": {0: "no"}})
    first, second = made(), made()
    first.a.append(1), first.b.add(1), first.c.d.append(1), first.e.clear()
    assert (second.a, second.b, second.c.d, second.e) == ([], set(), [], {0: "no"})


def test_a_key_that_cannot_be_a_field_is_named():
    with pytest.raises(ValueError, match="'top-k' cannot name a field of Made"):
        create_nested_dataclass("Made", {"top-k": 1})


def test_extra_keywords_become_attributes_and_stay_as_given():
    given = {"rank": 4, "on": {"layers": [1, 2]}, "names": {0: "no"}}
    inner = Inner(16, lora=given, note="x")
    assert (inner.width, inner.note, inner.lora.rank) == (16, "x", 4)
    assert dataclasses.is_dataclass(inner.lora.on)
    assert (inner.lora.on.layers, inner.lora.names) == ([1, 2], {0: "no"})
    assert inner._extra_fields == {"lora": given, "note": "x"}
    assert Inner()._extra_fields == {}
    assert not hasattr(Inner(), "lora")


def test_extras_are_announced_through_a_replaceable_print_rank(monkeypatch, caplog):
    Inner(first=1)
    assert "Inner has no field 'first'" in caplog.text
    said = []
    monkeypatch.setattr(params, "print_rank", lambda log, message: said.append(message))
    Inner(width=1, second=2)
    assert len(said) == 1
    assert "'second'" in said[0]


def test_frozen_classes_init_vars_and_post_init_work():
    seen = []

    @allow_extra_fields
    @dataclass(frozen=True)
    class Frozen:
        scale: InitVar[int] = 1

        def __post_init__(self, scale):
            seen.append(scale * self.extra)

    assert Frozen(scale=3, extra=2)._extra_fields == {"extra": 2}
    assert seen == [6]


def test_the_decorator_needs_a_dataclass():
    with pytest.raises(TypeError, match="not a dataclass"):
        allow_extra_fields(type("Plain", (), {}))


def test_nested_dataclasses_are_built_by_their_hints():
    one = {"width": 1}
    data = {"inner": one | {"more": 2}, "maybe": one, "many": [one], "named": {"a": one}}
    outer = instantiate_dataclass(Outer, data | {"pair": (3, one), "plain": one})
    assert outer == Outer(Inner(1), Inner(1), [Inner(1)], {"a": Inner(1)}, (3, Inner(1)), one)
    assert outer.inner.more == 2
    assert instantiate_dataclass(Outer, {"maybe": None, "inner": Inner(2)}) == Outer(Inner(2))


@pytest.mark.parametrize("cls", [dict, int, None, Inner()])
def test_for_another_type_the_data_itself_comes_back(cls):
    data = {"a": 1}
    assert instantiate_dataclass(cls, data) is data


def test_hints_that_do_not_resolve_are_a_runtime_error():
    broken = dataclasses.make_dataclass("Broken", [("x", "Nowhere")])
    with pytest.raises(RuntimeError, match="Failed to get type hints for Broken"):
        instantiate_dataclass(broken, {"x": 1})
