from pathlib import Path
from typing import Annotated

import typer


def demo(
    out: Annotated[
        Path | None, typer.Option(help="Where it writes; by default a new folder in runs/.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="How long it trains.")] = 600,
) -> None:
    """Prepare real text and train a small Llama on it, in about a minute and with no download."""
    from varlen.train.demo import run_demo

    result = run_demo(out, steps)
    if result.signal is not None:
        raise typer.Exit(128 + result.signal)
