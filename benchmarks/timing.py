"""Times contenders side by side."""

import statistics
import time
from collections.abc import Callable

import torch


def best_device() -> torch.device:
    """The GPU where there is one, else the CPU. `CUDA_VISIBLE_DEVICES=` forces the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def race(
    contenders: dict[str, Callable[[], object]],
    device: torch.device | str = "cpu",
    *,
    rounds: int = 5,
    seconds: float = 0.02,
) -> dict[str, float]:
    """Median wall seconds a call, host overhead included.

    Contenders take turns, so that a noisy moment hits them alike. A turn lasts about `seconds`.
    """
    wait = torch.cuda.synchronize if torch.device(device).type == "cuda" else lambda: None

    def turn(call: Callable[[], object], calls: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        return (time.perf_counter() - start) / calls

    counts = {}
    for name, call in contenders.items():
        turn(call, 1)
        counts[name] = max(1, round(seconds / turn(call, 1)))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            times[name].append(turn(call, counts[name]))
    return {name: statistics.median(values) for name, values in times.items()}


def copy_of(moved_bytes: int, device: torch.device | str) -> Callable[[], object]:
    """The limit for an op that reads and writes `moved_bytes` in all: a copy of half as many."""
    source = torch.rand(max(1, moved_bytes // 8), device=device)
    target = torch.empty_like(source)
    return lambda: target.copy_(source)
