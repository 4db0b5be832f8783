"""Dataclasses from dicts."""

import copy
import dataclasses
import functools
import keyword
import logging
import types
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

from varlen.config.printing import print_rank

__all__ = ["allow_extra_fields", "create_nested_dataclass", "instantiate_dataclass", "print_rank"]

T = TypeVar("T")

logger = logging.getLogger(__name__)


def create_nested_dataclass(name: str, data: Mapping[str, Any]) -> type:
    """A dataclass type with a field for each key of `data`.

    Scalars become defaults and dicts nested dataclasses. Lists and sets default to empty ones.

    >>> Options = create_nested_dataclass("Options", {"lr": 0.1, "adam": {"betas": [0.9, 0.99]}})
    >>> Options().lr, Options().adam.betas
    (0.1, [])
    """
    for key in data:
        if not _can_name_field(key):
            raise ValueError(f"create_nested_dataclass: {key!r} cannot name a field of {name}")
    return dataclasses.make_dataclass(
        name, [(key, *_field_for(f"{name}_{key}", value)) for key, value in data.items()]
    )


def allow_extra_fields(cls: type[T]) -> type[T]:
    """Lets a dataclass take keywords that are not its fields.

    Each becomes an attribute (a dict as a nested dataclass), stays as given in `_extra_fields`,
    and is announced through `print_rank`. `__post_init__` sees them.

    >>> @allow_extra_fields
    ... @dataclasses.dataclass
    ... class Model:
    ...     width: int = 8
    >>> Model(lora={"rank": 4}).lora.rank
    4
    """
    if not dataclasses.is_dataclass(cls):
        raise TypeError(f"allow_extra_fields: {cls!r} is not a dataclass; put it above @dataclass")
    plain_init = cls.__init__
    # Unlike fields(), this has the InitVars too.
    declared = cls.__dataclass_fields__

    @functools.wraps(plain_init)
    def init(self: T, /, *args: Any, **kwargs: Any) -> None:
        extra = {key: kwargs.pop(key) for key in list(kwargs) if key not in declared}
        # object.__setattr__ also serves frozen dataclasses.
        object.__setattr__(self, "_extra_fields", getattr(self, "_extra_fields", {}) | extra)
        for key, value in extra.items():
            print_rank(logger.warning, f"{cls.__name__} has no field '{key}': kept as an extra")
            object.__setattr__(self, key, _as_attribute(f"{cls.__name__}_{key}", value))
        plain_init(self, *args, **kwargs)

    cls.__init__ = init  # type: ignore[method-assign,assignment]
    return cls


def instantiate_dataclass(cls: Any, data: Any) -> Any:
    """Builds `cls` from a dict, and its nested dataclasses by their type hints.

    Hints may wrap a dataclass in an optional, a list, a tuple or a dict. For a `cls` that is no
    dataclass, the result is `data` itself.

    >>> Options = create_nested_dataclass("Options", {"adam": {"eps": 1e-8}})
    >>> instantiate_dataclass(Options, {"adam": {"eps": 0.5}}).adam.eps
    0.5
    """
    if not _is_dataclass_type(cls):
        return data
    try:
        hints = typing.get_type_hints(cls)
    except Exception as error:
        raise RuntimeError(f"Failed to get type hints for {cls.__name__}: {error}") from error
    if not isinstance(data, Mapping):
        raise TypeError(f"instantiate_dataclass: {cls.__name__} needs a dict, got {data!r}")
    return cls(**{key: _instantiate(hints.get(key), value) for key, value in data.items()})


def _instantiate(hint: Any, value: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if not _holds_dataclass(hint):
        return value
    if _is_dataclass_type(hint) and isinstance(value, Mapping):
        return instantiate_dataclass(hint, value)
    if origin in (typing.Union, types.UnionType):
        return _instantiate(next(filter(_holds_dataclass, arguments)), value)
    if origin is not None and isinstance(value, Mapping):
        return {key: _instantiate(arguments[-1], item) for key, item in value.items()}
    if origin is not None and isinstance(value, list | tuple):
        one_each = origin is tuple and arguments[-1] is not Ellipsis
        hints = arguments if one_each else arguments[:1] * len(value)
        return type(value)(_instantiate(*pair) for pair in zip(hints, value, strict=True))
    return value


def _is_dataclass_type(hint: Any) -> bool:
    return isinstance(hint, type) and dataclasses.is_dataclass(hint)


def _holds_dataclass(hint: Any) -> bool:
    return _is_dataclass_type(hint) or any(map(_holds_dataclass, typing.get_args(hint)))


def _can_name_field(key: object) -> bool:
    return isinstance(key, str) and key.isidentifier() and not keyword.iskeyword(key)


def _nests(value: object) -> bool:
    """A dict such as {0: "no", 1: "yes"} is data, and stays a dict."""
    return isinstance(value, Mapping) and all(map(_can_name_field, value))


def _field_for(name: str, value: Any) -> tuple[Any, Any]:
    if _nests(value):
        nested = create_nested_dataclass(name, value)
        return nested, dataclasses.field(default_factory=nested)
    if isinstance(value, list | set):
        return type(value), dataclasses.field(default_factory=type(value))
    if type(value).__hash__ is None:
        return type(value), dataclasses.field(default_factory=lambda: copy.deepcopy(value))
    return Any if value is None else type(value), dataclasses.field(default=value)


def _as_attribute(name: str, value: Any) -> Any:
    if not _nests(value):
        return value
    filled = {key: _as_attribute(f"{name}_{key}", item) for key, item in value.items()}
    return create_nested_dataclass(name, value)(**filled)
