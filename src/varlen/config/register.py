"""Objects looked up by an id that a config names."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


class Register:
    """Maps ids to objects. `in` and iteration go over the ids.

    >>> losses = Register()
    >>> @losses.register("l1")
    ... def l1(x): return abs(x)
    >>> losses.get("l1")(-2)
    2
    """

    def __init__(self) -> None:
        self._registry: dict[Hashable, Any] = {}

    def register(self, id: Hashable) -> Callable[[T], T]:
        """A decorator that files its object under `id`, and returns it unchanged."""

        def add(entry: T) -> T:
            if id in self._registry:
                first = self._registry[id]
                name = getattr(first, "__name__", None) or repr(first)
                raise KeyError(f"ID '{id}' is already registered to {name}")
            self._registry[id] = entry
            return entry

        return add

    def get(self, id: object) -> Any:
        """The object filed under `id`, or a `KeyError` that lists the ids."""
        if id not in self:
            known = ", ".join(map(str, self)) or "nothing"
            raise KeyError(f"ID '{id}' is not registered (registered: {known})")
        return self._registry[id]

    def __contains__(self, id: object) -> bool:
        try:
            return id in self._registry
        except TypeError:  # unhashable, so never registered
            return False

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._registry)
