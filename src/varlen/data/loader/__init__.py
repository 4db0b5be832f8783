"""From stores to batches. Planning needs no torch, so `Loader` loads when first used."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from varlen.data.loader.loader import Loader

__all__ = ["Loader"]


def __getattr__(name: str) -> Any:
    if name == "Loader":
        from varlen.data.loader.loader import Loader

        return Loader
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
