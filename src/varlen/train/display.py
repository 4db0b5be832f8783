"""Progress for a person: a live bar on a terminal, and a line now and then in a log."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

from rich import progress
from rich.console import Console

_SECONDS_BETWEEN_LINES = 5.0
_SECONDS_OF_SILENCE = 2.0


class Display:
    def __init__(self, visible: bool) -> None:
        self._console = Console(
            quiet=not visible, markup=False, emoji=False, highlight=False, soft_wrap=True
        )
        self._bar: progress.Progress | None = None
        self._steps = 0
        self._next_line = 0.0

    def say(self, text: str) -> None:
        self._console.print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in text))

    @contextlib.contextmanager
    def waiting(self, text: str) -> Iterator[None]:
        """Says what is going on, if it takes long enough to make a person wonder."""
        timer = threading.Timer(_SECONDS_OF_SILENCE, self.say, [f"{text} ..."])
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()

    @contextlib.contextmanager
    def training(self, done: int, steps: int) -> Iterator[None]:
        self._steps = steps
        bar = progress.Progress(
            progress.BarColumn(bar_width=20),
            progress.TextColumn("{task.description}", markup=False),
            progress.TimeRemainingColumn(compact=True),
            console=self._console,
            transient=True,
            refresh_per_second=4,
        )
        if self._console.quiet or not self._console.is_terminal:
            yield
            return
        bar.add_task("", total=steps, completed=done)
        with bar:
            self._bar = bar
            try:
                yield
            finally:
                self._bar = None

    def show_step(self, line: dict[str, Any]) -> None:
        text = (
            f"step {line['step']:>{len(str(self._steps))}}/{self._steps}  loss {line['loss']:.4f}  "
            f"{line['tokens_per_second']:,.0f} tokens/s"
        )
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=line["step"], description=text)
        if time.monotonic() >= self._next_line or line["step"] == self._steps:
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            self.say(f"{text}  lr {line['lr']:.2e}  grad norm {line['grad_norm']:.3g}")

    def show_evaluation(self, line: dict[str, Any]) -> None:
        scores = ", ".join(f"{key} {value:.4f}" for key, value in line.items() if key != "step")
        self.say(f"held out, after {line['step']} steps: {scores}")
