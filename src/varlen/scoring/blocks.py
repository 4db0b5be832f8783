"""The input of `predict`, a block of rows at a time, with what became of each row."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from varlen import _core
from varlen.data.prepare.account import InputUse
from varlen.data.prepare.catted import lengths_of
from varlen.data.prepare.inputs.rows import Block, Rows
from varlen.data.prepare.samples import SampleMaker, Samples
from varlen.data.prepare.shards import PendingShardWriter
from varlen.data.prepare.unlabelled import UnlabelledIntake
from varlen.data.spelling import option
from varlen.data.store import Store
from varlen.data.store.columns import ColumnValues
from varlen.data.store.integrity import Checks
from varlen.data.store.kinds import NO_LOSS


class BlockStore(Store):
    """One shard, which has no manifest and no label for each sample."""

    path: Path

    def __init__(self, shard: Path, samples: Samples, intake: UnlabelledIntake) -> None:
        self.path, self._manifest, self._checks = shard, None, Checks(shard.parent, [])
        self._native = _core.open_shards([shard], shard.parent, _core.LabelType.none)
        self.kind = intake.kind
        self.num_tokens = self.num_loss_tokens = len(samples.ids.values)
        if intake.tokenizer is not None:
            facts = intake.tokenizer.files.facts
            self.pad_token_id, self.eos_token_id = facts["pad_token_id"], facts["eos_token_id"]
            self.special_token_ids = tuple(facts["special_token_ids"])


@dataclass
class ReadBlock:
    store: BlockStore | None  # None if no row gave a sample that will be scored
    places: NDArray[np.int64]  # of the store's samples, among all the block's rows
    notes: list[str | None]  # for each row
    given: dict[str, list[Any]]  # what is carried along, for each row
    highest_id: int
    progress: int


class Blocks:
    """A sequence over `max_length` is noted, and with `overlong` "error" it is a bad row."""

    def __init__(
        self, intake: UnlabelledIntake, scratch: Path, max_length: int | None, overlong: str
    ) -> None:
        self._intake, self._scratch = intake, scratch
        self._max_length, self._overlong = max_length, overlong
        self.uses: Counter[InputUse] = Counter()
        self.counts: Counter[str] = Counter()

    def read(self, block_bytes: int) -> Iterator[ReadBlock]:
        """The next block is tokenized while this one is scored."""
        intake = self._intake
        parts = (part for unit in intake.units for part in unit.parts)
        blocks = (block for part in parts for block in intake.selection.blocks(part, block_bytes))
        # gigatoken's work is checked as it goes, and may have to be done again from the start.
        with intake.sample_maker(fast=False) as maker, ThreadPoolExecutor(1) as pool:
            ahead = None
            for number, block in enumerate(blocks):
                ready, ahead = ahead, pool.submit(self._made, maker, block, number)
                if ready is not None:
                    yield from _used_once(ready.result())
            if ahead is not None:
                yield from _used_once(ahead.result())
        for unit in intake.units:
            unit.require_unchanged()

    def _made(self, maker: SampleMaker, block: Block, number: int) -> ReadBlock:
        rows = block.rows()
        self._intake.complete(rows)
        samples = maker.make(rows)
        self.uses.update(samples.uses + self._intake.selection.uses_of(rows))
        self.counts.update(samples.counts)
        notes: dict[int, str] = {}
        is_scored = self._note_overlong(rows, samples, notes)
        if self._intake.options.on_error == "stop" and (problems := rows.problems()):
            raise ValueError(problems[0])

        unreadable = np.array([at for at, _ in rows.unreadable], np.int64)
        numbers = np.concatenate([rows.numbers, unreadable])
        places = np.concatenate([numbers, rows.blank]).argsort(kind="stable").argsort()
        noted: list[str | None] = np.full(len(places), "empty", object)  # type: ignore[assignment]
        noted[places[samples.rows]] = None
        causes = rows.bad | {len(rows) + k: cause for k, (_, cause) in enumerate(rows.unreadable)}
        notes |= {k: f"skipped: {rows.place(int(numbers[k]))}: {c}" for k, c in causes.items()}
        for index, note in notes.items():
            noted[places[index]] = note
        given = {}
        for role in self._intake.carried:
            values = np.full(len(places), None, object)
            column = rows.columns[role]
            cells = column if isinstance(column, list) else column.to_pylist()
            values[places[: len(rows)]] = np.fromiter(cells, object, len(rows))
            given[role] = values.tolist()
        highest = int(samples.ids.values.max(initial=0))
        store = self._store_of(rows, samples, number) if is_scored.any() else None
        return ReadBlock(store, places[samples.rows], list(noted), given, highest, block.progress)

    def _note_overlong(self, rows: Rows, samples: Samples, notes: dict[int, str]) -> Any:
        """Returns which samples will be scored."""
        longest, limit = samples.ids.lengths(), self._max_length
        if samples.groups is not None and len(longest):
            longest = np.maximum.reduceat(longest, samples.groups[:-1])
        is_long = longest > (limit or np.inf)
        for index, length in zip(samples.rows[is_long].tolist(), longest[is_long], strict=True):
            cause = f"it has {length:,} tokens, and the limit is {limit:,}"
            if self._intake.kind == "pair" and samples.cuts and not len(samples.cuts.values):
                cause += ", and this tokenizer's pairs lose their second text first"
            if self._overlong == "error":
                rows.reject(index, f"{cause}; {option('overlong', 'truncate')} scores its start")
            else:
                notes[index] = (
                    f"{'truncated' if self._overlong == 'truncate' else 'skipped'}: {cause}"
                )
        return ~is_long | (self._overlong == "truncate")

    def _store_of(self, rows: Rows, samples: Samples, number: int) -> BlockStore:
        tags, base = samples.columns.get("tags"), self._scratch / f"block-{number}"
        samples.labels, samples.columns, samples.problems = None, {}, []
        writer = PendingShardWriter(base, self._intake.options.columns.kind == "pair")
        writer.append(samples, int(samples.ids.values.max()))
        writer.finish()
        shard = base.with_suffix(".shard")
        if tags is not None:
            numbers = tags.lists.flatten().cast("int32").fill_null(NO_LOSS).to_numpy()
            counts = lengths_of(rows.columns["words"])[samples.rows]
            columns = (
                ColumnValues("tags", "token", numbers),
                ColumnValues("words", "sample", counts),
            )
            _core.write_with_columns(shard, base, [column.native() for column in columns])
            base.replace(shard)
        return BlockStore(shard, samples, self._intake)


def _used_once(block: ReadBlock) -> Iterator[ReadBlock]:
    yield block
    if block.store is not None:
        block.store.path.unlink()
