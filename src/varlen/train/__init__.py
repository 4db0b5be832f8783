"""Training from one config, in one process or on many machines. See docs/training.md."""

import importlib
from typing import TYPE_CHECKING, Any

from varlen.train.registries import models, optimizers, schedules

if TYPE_CHECKING:
    from varlen.train.job import run
    from varlen.train.loop import Result
    from varlen.train.sharding import configure_hsdp_gradient_sync

__all__ = ["Result", "configure_hsdp_gradient_sync", "models", "optimizers", "run", "schedules"]

# These bring in transformers and FSDP2, which take seconds to import.
_HOMES = {"Result": "loop", "configure_hsdp_gradient_sync": "sharding", "run": "job"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
