"""What users' subclasses need: names to register under, and their overrides being honoured."""

from collections.abc import Callable
from typing import Any, TypeVar

from varlen.instances.errors import ConfigurationError

Class = TypeVar("Class", bound=type)

_REGISTERED: dict[type, dict[str, tuple[type, str | None]]] = {}


class Registrable:
    """A base class whose subclasses can be found by name.

    >>> @DatasetReader.register("lines")
    ... class LineReader(DatasetReader): ...
    >>> reader = DatasetReader.by_name("lines")()
    """

    @classmethod
    def register(
        cls, name: str, constructor: str | None = None, exist_ok: bool = False
    ) -> Callable[[Class], Class]:
        """A class decorator. `constructor` names a classmethod to use in place of the class."""
        registered = _REGISTERED.setdefault(cls, {})

        def add(subclass: Class) -> Class:
            holder = registered.get(name, (subclass,))[0]
            # A notebook cell that is run again, or a script that a spawned worker imports,
            # defines the same class a second time.
            if holder.__qualname__ != subclass.__qualname__ and not exist_ok:
                raise ConfigurationError(
                    f"{cls.__name__} {name!r} is already registered, for {holder.__qualname__}"
                )
            registered[name] = subclass, constructor
            return subclass

        return add

    @classmethod
    def by_name(cls, name: str) -> Callable[..., Any]:
        """The class, or the constructor, that was registered under `name`."""
        if name not in _REGISTERED.get(cls, {}):
            raise ConfigurationError(
                f"{name!r} is not a registered {cls.__name__}; there are: {cls.list_available()}"
            )
        subclass, constructor = _REGISTERED[cls][name]
        found: Callable[..., Any] = getattr(subclass, constructor) if constructor else subclass
        return found

    @classmethod
    def list_available(cls) -> list[str]:
        return list(_REGISTERED.get(cls, {}))


def overrides(value: object, *methods: str) -> bool:
    """Whether a user wrote any of these methods, so that a fast path may not stand in for them."""
    for method in methods:
        module = getattr(getattr(value, method), "__module__", None) or ""
        if not module.startswith("varlen.instances."):
            return True
    return False
