import pytest
import torch

from varlen.config import Register, Singleton, get_dtype


def test_each_dtype_has_its_name():
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    assert [get_dtype(name) for name in ("fp16", "bf16", "fp32", "fp64")] == floats
    for name in ("int8", "int16", "int32", "int64"):
        assert get_dtype(name) is getattr(torch, name)


@pytest.mark.parametrize("name", ["float16", "FP16", " fp16", "", None, 16, ["fp16"], torch.half])
def test_other_spellings_get_the_list(name):
    with pytest.raises(ValueError, match=r"Unsupported dtype.*fp16, bf16, fp32, fp64, int8"):
        get_dtype(name)


def test_a_register_returns_what_it_was_given():
    register = Register()
    assert register.register("a")(len) is len
    assert register.register(7)(None) is None
    assert (register.get("a"), register.get(7), list(register)) == (len, None, ["a", 7])
    assert "a" not in Register()


@pytest.mark.parametrize("first", [len, object(), None])
def test_an_id_is_registered_once(first):
    register = Register()
    register.register("a")(first)
    with pytest.raises(KeyError, match="already registered"):
        register.register("a")(max)
    assert register.get("a") is first


@pytest.mark.parametrize("id", ["b", "", None, 1.5, ["a"], {}, ([],)])
def test_an_unknown_id_of_any_type_is_a_key_error(id):
    register = Register()
    register.register("a")(len)
    with pytest.raises(KeyError, match=r"not registered \(registered: a\)"):
        register.get(id)


def test_a_singleton_keeps_its_first_instance_by_class(monkeypatch):
    monkeypatch.setattr(Singleton, "_instances", {})

    class Base(metaclass=Singleton):
        def __init__(self, value):
            self.value = value

    class Derived(Base):
        pass

    assert (Base(1).value, Base(2).value, Derived(3).value) == (1, 1, 3)
    assert Singleton._instances == {Base: Base(), Derived: Derived()}
    Singleton._instances.clear()
    assert Base(4).value == 4
