"""Classes with one instance."""

from typing import Any, ClassVar


class Singleton(type):
    """A metaclass whose classes keep their first instance, and ignore later arguments.

    >>> class Clock(metaclass=Singleton): ...
    >>> Clock() is Clock()
    True
    """

    _instances: ClassVar[dict[type, Any]] = {}

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls not in Singleton._instances:
            Singleton._instances[cls] = super().__call__(*args, **kwargs)
        return Singleton._instances[cls]
