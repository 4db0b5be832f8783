"""Saying something once in a job of many processes."""

from collections.abc import Callable, Collection

import torch.distributed as dist


def print_rank(
    log: Callable[[str], object], message: str, ranks: int | Collection[int] = 0
) -> None:
    """Calls `log(message)` on the given ranks, or in any process that has no process group.

    >>> print_rank(print, "ready")
    ready
    """
    chosen = [ranks] if isinstance(ranks, int) else ranks
    if not (dist.is_available() and dist.is_initialized()) or dist.get_rank() in chosen:
        log(message)
