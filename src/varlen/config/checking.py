"""Checks plain data against type hints. Each error begins with the path of the key at fault."""

import collections.abc
import difflib
import inspect
import math
import os
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from varlen.config.scalars import Unquoted, resolved

_LISTS = (list, collections.abc.Sequence, collections.abc.Iterable, collections.abc.Collection)
_NAMES = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    type(None): "null",
}


@dataclass(frozen=True)
class AtLeast:
    """A lower bound, as in `Annotated[int, AtLeast(1)]`."""

    bound: float


@dataclass(frozen=True)
class Keys:
    """The keys that a section takes."""

    hints: dict[str, Any]
    required: frozenset[str] = frozenset()
    takes_any: bool = False

    @classmethod
    def of(cls, target: Callable[..., Any], *, skip: int = 0) -> "Keys":
        """The parameters of a function or class, past its first `skip`."""
        parameters = list(inspect.signature(target).parameters.values())[skip:]
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        scope = vars(inspect.getmodule(target) or typing)
        return cls(
            {p.name: _resolve(p.annotation, scope) for p in named},
            frozenset(p.name for p in named if p.default is p.empty),
            any(p.kind is p.VAR_KEYWORD for p in parameters),
        )

    def without(self, *names: str) -> "Keys":
        hints = {name: hint for name, hint in self.hints.items() if name not in names}
        return Keys(hints, self.required - set(names), self.takes_any)

    def __or__(self, other: "Keys") -> "Keys":
        """The keys of both. Where both have a key, this one's type and default count."""
        other = other.without(*self.hints)
        return Keys(
            self.hints | other.hints,
            self.required | other.required,
            self.takes_any or other.takes_any,
        )


def check_keys(
    section: Any, keys: Keys, path: str, *, elsewhere: Iterable[str] = ()
) -> dict[str, Any]:
    """`section` with each value checked. `elsewhere` has paths to suggest for a misplaced key."""
    if not isinstance(section, Mapping):
        raise ValueError(f"{path}: must be a section of keys and values, got {resolved(section)!r}")
    prefix = f"{path}." if path else ""
    for key in section:
        if key not in keys.hints and not (keys.takes_any and isinstance(key, str)):
            known = [prefix + name for name in keys.hints]
            raise ValueError(f"{prefix}{key}: unknown key. {_advice(str(key), known, elsewhere)}")
    if missing := sorted(keys.required - set(section)):
        raise ValueError(f"{prefix}{missing[0]}: this key is required")
    return {
        key: check_value(value, keys.hints.get(key, Any), prefix + key)
        for key, value in section.items()
    }


def check_value(value: Any, hint: Any, path: str) -> Any:
    """`value` as the type of `hint`: 3 serves as a float, 1e3 as an int and a list as a tuple."""
    try:
        return _convert(value, hint)
    except _MismatchError:
        value = resolved(value)
        message = f"{path}: must be {_describe(hint)}, got {value!r}"
        advice = suggest(str(value), map(str, _choices(hint)))
        raise ValueError(f"{message}. {advice}" if advice else message) from None


def suggest(word: str, known: Iterable[str]) -> str:
    """'Did you mean ...?' where one of `known` is near `word`, and otherwise nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f"Did you mean {nearest[0]}?" if nearest else ""


def _advice(key: str, known: list[str], elsewhere: Iterable[str]) -> str:
    # Where two paths end alike, the later one wins: this section's.
    paths = {path.rpartition(".")[2]: path for path in [*elsewhere, *known]}
    own = [path.rpartition(".")[2] for path in known]
    initials = "".join(word[:1] for word in key.split("_"))  # learning_rate for lr
    nearest = (
        [name for name in (key, key.lower()) if name in paths]
        or difflib.get_close_matches(key, own, n=1)
        or [name for name in own if name == initials]
        or difflib.get_close_matches(key, paths, n=1, cutoff=0.75)
        or [name for name in own if sorted(name) == sorted(key)]
    )
    return f"Did you mean {paths[nearest[0]]}?" if nearest else f"The keys are: {', '.join(own)}"


class _MismatchError(Exception):
    pass


def _resolve(annotation: Any, scope: dict[str, Any]) -> Any:
    """A hint that names something imported for type checkers alone is not checked."""
    if annotation is inspect.Parameter.empty:
        return Any
    holder = types.SimpleNamespace(__annotations__={"hint": annotation})
    try:
        return typing.get_type_hints(holder, scope, include_extras=True)["hint"]
    except (NameError, AttributeError):
        return Any


def _is_union(hint: Any) -> bool:
    return typing.get_origin(hint) in (typing.Union, types.UnionType)


def _convert(value: Any, hint: Any) -> Any:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint is Any or hint is object:
        return resolved(value)
    if isinstance(value, Unquoted) and origin is not Annotated:
        return _convert_unquoted(value, arguments if _is_union(hint) else (hint,))
    if _is_union(hint):
        # The value's own type goes first, so that `float | str` leaves "1" a string.
        for option in sorted(arguments, key=lambda option: option is not type(value)):
            try:
                return _convert(value, option)
            except _MismatchError:
                continue
    elif origin is Annotated:
        value = _convert(value, arguments[0])
        if all(value >= limit.bound for limit in arguments[1:] if isinstance(limit, AtLeast)):
            return value
    elif origin is Literal:
        if any(value == choice and type(value) is type(choice) for choice in arguments):
            return value
    elif origin in (int, float):
        return _convert_number(value, origin)
    elif _is_list(hint):
        return _convert_items(value, origin, arguments)
    elif origin in (dict, collections.abc.Mapping):
        if isinstance(value, Mapping):
            item_hint = arguments[1] if arguments else Any
            return {key: _convert(item, item_hint) for key, item in value.items()}
    elif origin is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    elif not isinstance(origin, type):
        return resolved(value)
    elif issubclass(origin, os.PathLike) and isinstance(value, str):
        return value if origin is os.PathLike else origin(value)  # type: ignore[call-arg]
    elif isinstance(value, origin):
        return resolved(value)
    raise _MismatchError


def _convert_unquoted(given: Unquoted, options: tuple[Any, ...]) -> Any:
    """The value for a type that takes it, and failing that the text for one that takes a string."""
    textual = [option for option in options if _is_text(option)]
    readings = [(given.value, option) for option in options if option not in textual]
    readings.sort(key=lambda reading: reading[1] is not type(given.value))
    # A list with a wrong item is a mistake, where a list was expected.
    if not (isinstance(given.value, list) and any(_is_list(option) for option in options)):
        at = 0 if isinstance(given.value, str) else len(readings)
        readings[at:at] = [(given.text, option) for option in textual]
    for value, option in readings:
        try:
            return _convert(value, option)
        except _MismatchError:
            continue
    raise _MismatchError


def _is_text(hint: Any) -> bool:
    origin = typing.get_origin(hint) or hint
    return isinstance(origin, type) and issubclass(origin, str | os.PathLike)


def _is_list(hint: Any) -> bool:
    return (typing.get_origin(hint) or hint) in (tuple, *_LISTS)


def _convert_number(value: Any, kind: type) -> Any:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise _MismatchError
    if isinstance(value, int):
        return kind(value)
    try:
        number = float(value)  # a string, where YAML 1.1 has read `3e-4`
    except ValueError:
        raise _MismatchError from None
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise _MismatchError
    return kind(number)


def _convert_items(value: Any, origin: type, arguments: tuple[Any, ...]) -> Any:
    if not isinstance(value, list | tuple):
        raise _MismatchError
    hints = arguments if _is_fixed(origin, arguments) else (arguments[:1] or (Any,)) * len(value)
    if len(hints) != len(value):
        raise _MismatchError
    items = list(map(_convert, value, hints))
    return tuple(items) if origin is tuple else items


def _is_fixed(origin: type, arguments: tuple[Any, ...]) -> bool:
    return origin is tuple and bool(arguments) and arguments[-1] is not Ellipsis


def _choices(hint: Any) -> list[Any]:
    if _is_union(hint):
        return [choice for option in typing.get_args(hint) for choice in _choices(option)]
    return list(typing.get_args(hint)) if typing.get_origin(hint) is Literal else []


def _describe(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if _is_union(hint):
        options = [option for option in arguments if option is not type(None)]
        return " or ".join(dict.fromkeys(map(_describe, options)))
    if origin is Annotated:
        limits = [f" of at least {x.bound:g}" for x in arguments[1:] if isinstance(x, AtLeast)]
        return _describe(arguments[0]) + "".join(limits)
    if origin is Literal:
        return f"one of {', '.join(map(str, arguments))}"
    if _is_fixed(origin, arguments):
        return f"a list [{', '.join(map(_describe, arguments))}]"
    if _is_list(hint):
        return f"a list, each item {_describe(arguments[0])}" if arguments else "a list"
    if origin in (dict, collections.abc.Mapping):
        return "a section of keys and values"
    if isinstance(origin, type) and issubclass(origin, os.PathLike):
        return "a path"
    return _NAMES.get(origin) or str(getattr(origin, "__name__", origin))
