"""How messages name an option: as a flag, as an argument in Python, or as a key of a config."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_section: ContextVar[str | None] = ContextVar("section", default=None)


def option(name: str, value: str | bool | None = None) -> str:
    """`--on-error skip`, or `data.on_error=skip`. `True` is the value of a switch."""
    if _section.get() is not None:
        return argument(name) if value is None else argument(name, value)
    flag = f"--{name.replace('_', '-')}"
    return f"{flag} {value}" if isinstance(value, str) else flag


def argument(name: str, *values: str | bool) -> str:
    """`overlong="drop" or "split"`, or `data.overlong=drop or split`."""
    section = _section.get()
    key = name if section is None else f"{section}.{name}"
    if not values:
        return key
    *others, last = map(_in_python if section is None else _in_config, values)
    return f"{key}={', '.join(others)} or {last}" if others else f"{key}={last}"


def _in_python(value: str | bool) -> str:
    return f'"{value}"' if isinstance(value, str) else str(value)


def _in_config(value: str | bool) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


@contextmanager
def options_as_keys(section: str) -> Iterator[None]:
    """Within this, on this thread, messages name the keys of a config's `section`."""
    token = _section.set(section)
    try:
        yield
    finally:
        _section.reset(token)


def unescape(text: str) -> str:
    """`\\n` and `\\t` as a line break and a tab, which are hard to type in a shell or in YAML."""
    return "\\".join(part.replace("\\n", "\n").replace("\\t", "\t") for part in text.split("\\\\"))
