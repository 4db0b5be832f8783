"""Notes, the progress bar and the closing summary."""

import io
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any

from varlen.data.remote import Remote
from varlen.data.spelling import option
from varlen.data.store import Store, manifest
from varlen.data.store.printing import account_lines, columns_of, counted, describe, printable

_NOTES = {
    "empty": "{:,} empty: no sample is made of a row whose text is empty or null",
    "special_tokens": (
        "{:,} with a special token's spelling in the text, which stays text; "
        "{parse} makes it that token"
    ),
    "without_loss": "{:,} with no token that carries loss",
    "equal_sides": "{:,} whose two sides are equal, so that they teach nothing",
    "lost_tags": "{:,} with a word that gives no token, whose tag is lost",
    "lost_tool_calls": "{:,} with tool calls, which this chat template leaves out",
}


class Reporter:
    def __init__(self, quiet: bool, keeps_store: bool = True) -> None:
        self._keeps_store = keeps_store
        self._quiet = quiet or os.environ.get("RANK", "0") != "0"
        self._start = time.perf_counter()
        self._bar: Any = None
        self._bytes = 0
        self.reused_shards = 0

    def say(self, line: str) -> None:
        if not self._quiet:
            print(printable(line, sys.stderr), file=sys.stderr, flush=True)

    @contextmanager
    def progress(self, total: int) -> Iterator[None]:
        self._bytes = 0
        if self._quiet or not sys.stderr.isatty():
            yield
            return
        from rich import console, progress

        columns = progress.BarColumn, progress.DownloadColumn, progress.TransferSpeedColumn
        with progress.Progress(
            *(column() for column in (*columns, progress.TimeRemainingColumn)),
            console=console.Console(file=sys.stderr),
            transient=True,
        ) as self._bar:
            self._task = self._bar.add_task("", total=total or None)
            yield

    def advance(self, size: int) -> None:
        self._bytes += size
        if self._bar is not None:
            self._bar.update(self._task, completed=self._bytes)

    def tell_of_rows(self, account: list[manifest.AccountLine], counts: Mapping[str, int]) -> None:
        for line in account_lines(account):
            self.say(f"  {line}")
        parse = option("parse_special_tokens", True)
        for key, note in _NOTES.items():
            if count := counts.get(key):
                self.say("  rows: " + note.format(count, parse=parse))

    def summary(self, store: Store, name: str, was_current: bool) -> None:
        described = store._manifest
        assert described is not None
        seconds = time.perf_counter() - self._start
        size = sum(file["bytes"] for file in manifest.files_of(described))
        done = "is up to date" if was_current else f"was written in {seconds:.1f} s"
        samples, tokens = counted(len(store), "sample"), counted(store.num_tokens, "token")
        if store._is_grouped:
            samples += f" of {counted(int(store.length_counts()[1].sum()), 'sequence')}"
        kept = f"{name} {done}: {samples}, {tokens}, {size / 1e6:,.2f} MB"
        self.say(kept if self._keeps_store else f"The input has {samples}, {tokens}")
        if self.reused_shards:
            self.say(
                f"  shards reused from another process or an earlier run: {self.reused_shards:,}"
            )
        if store.num_labels:
            self.say(f"  labels: {describe(store)}")
        if columns := columns_of(store):
            self.say(f"  columns: {', '.join(map(str, columns))}")
        if (
            described["tokenizer"]
            and described["vocab_size"] > described["tokenizer"]["vocab_size"]
        ):
            self.say(
                f"  ids reach {described['vocab_size'] - 1:,}, beyond the tokenizer's "
                f"{described['tokenizer']['vocab_size']:,} entries"
            )
        self.tell_of_rows(described["source"].get("account", []), described["rows"])
        if skipped := described["skipped"]:
            path = store.path / skipped["name"]
            listed = f", all listed in {path}" * self._keeps_store
            self.say(f"  rows: {described['rows']['skipped']:,} skipped{listed}")
            head = io.BytesIO(path.read(0, 2**16)) if isinstance(path, Remote) else path.open("rb")
            with head as file:
                for line in islice(file, 10):
                    self.say(f"    {line.decode(errors='replace').rstrip()}")
