"""Prints results as Markdown tables, and keeps each in build/bench for docs/performance.md."""

import platform
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from varlen import _core

RESULTS = Path(__file__).resolve().parents[1] / "build" / "bench"


def hardware(device: torch.device | str) -> str:
    if torch.device(device).type == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{model[1] if model else platform.machine()}, {_core.cpu_level()}, "
        f"{torch.get_num_threads()} threads, torch {torch.__version__}"
    )


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def report(
    key: str,
    title: str,
    header: Sequence[str],
    rows: Sequence[Sequence[object]],
    device: torch.device | str = "cpu",
) -> None:
    """Prints a table under its title and hardware, and saves it as `<key>.<device>.md`."""
    cells = [list(header), *([cell(value) for value in row] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells]
    text = f"{title} ({hardware(device)}):\n\n" + "\n".join(lines) + "\n"
    print(text, flush=True)
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{key}.{torch.device(device).type}.md").write_text(text)
