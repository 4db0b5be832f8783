"""`prepare` beside `datasets` load + map, and beside the bare tokenizer, which is the limit."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import awkward  # noqa: F401 (imports are timed for nobody)
import datasets
import gigatoken
import numpy as np
import pyarrow.compute as pc
import transformers
import trl
from tokenizers import Tokenizer

import varlen
from benchmarks import workloads
from benchmarks.memory import peak_bytes
from benchmarks.tables import report

BERT = "google-bert/bert-base-uncased"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
CORES = len(os.sched_getaffinity(0))
TURNS = 40_000
# As `datasets` tokenizes: no end token, and a special token's spelling is that token.
LIKE_THE_PEER = {"eos": False, "parse_special_tokens": True, "quiet": True}

Result = TypeVar("Result")
Row = dict[str, Any]


def timed(call: Callable[[], Result]) -> tuple[float, Result]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def fastest(call: Callable[[], Result], rounds: int) -> tuple[float, Result]:
    return min((timed(call) for _ in range(rounds)), key=lambda run: run[0])


def code_rows(megabytes: float) -> list[Row]:
    """In a seeded order, so that the first tenth is like the whole."""
    files = workloads.code_files()
    random.Random(0).shuffle(files)
    rows, size = [], 0
    for file in files:
        if size < megabytes * 1e6 and (data := file.read_bytes()).strip():
            rows.append({"text": data.decode(errors="replace")})
            size += len(data)
    return rows


def chat_rows() -> list[Row]:
    turns = (text.split("\n", 1) for text in workloads.gsm8k_texts())
    return [
        {"messages": [{"role": "user", "content": ask}, {"role": "assistant", "content": answer}]}
        for ask, answer in turns
    ]


def long_chat(turns: int) -> Row:
    """A tool call and its result, and then GSM8K's problems."""
    function = {"name": "add", "arguments": {"a": 1, "b": 2}}
    call = {"id": "call00001", "type": "function", "function": function}
    messages = [
        {"role": "user", "content": "1 + 2?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "3", "tool_call_id": call["id"]},
        {"role": "assistant", "content": "It is 3."},
    ]
    messages += [message for row in chat_rows()[:turns] for message in row["messages"]]
    return {"messages": messages[:turns]}


class Bench:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))

    def file_of(self, rows: list[Row]) -> Path:
        file = self.folder() / "rows.jsonl"
        with file.open("w") as lines:
            lines.writelines(json.dumps(row) + "\n" for row in rows)
        return file

    def ours(self, file: Path, name: str) -> varlen.Store:
        return varlen.prepare(file, self.folder() / "store", tokenizer=name, **LIKE_THE_PEER)

    def peer(self, file: Path, name: str, num_proc: int | None) -> datasets.Dataset:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)

        def tokenize(batch: Row) -> Row:
            if "messages" in batch:
                ids = tokenizer.apply_chat_template(batch["messages"], return_dict=False)
                return {"input_ids": ids}
            only_ids = {"return_attention_mask": False, "return_token_type_ids": False}
            return {"input_ids": tokenizer(batch["text"], **only_ids)["input_ids"]}

        loaded = datasets.Dataset.from_json(str(file), cache_dir=str(self.folder()))
        mapped = loaded.map(
            tokenize, batched=True, num_proc=num_proc, remove_columns=loaded.column_names
        )
        # A map in several processes leaves the tokenizer's threads off, for all that come after it.
        os.unsetenv("TOKENIZERS_PARALLELISM")
        return mapped

    def bare_seconds(self, rows: list[Row], store: varlen.Store, is_bpe: bool) -> float:
        """Loading the tokenizer, and encoding texts that are in memory, with no result kept."""
        store.save_tokenizer(folder := self.folder())
        described, texts = (folder / "tokenizer.json").read_text(), [row["text"] for row in rows]

        def encode() -> None:
            if is_bpe:
                gigatoken.Tokenizer.from_json(described).encode_batch(texts)
                return
            tokenizer = Tokenizer.from_str(described)
            for first in range(0, len(texts), 256):
                tokenizer.encode_batch_fast(texts[first : first + 256])

        return timed(encode)[0]

    def compare(self, title: str, rows: list[Row], name: str) -> list[object]:
        file, tenth = self.file_of(rows), self.file_of(rows[: len(rows) // 10])
        self.ours(self.file_of(rows[:1]), name)  # Downloads the tokenizer.
        counts = {None, *(count for count in (CORES // 2, CORES) if count > 1)}
        # On a tenth of the chats, starting processes would cost more than they save on the whole.
        trial, rounds = (file, 2) if "messages" in rows[0] else (tenth, 1)
        best = min(counts, key=lambda count: timed(lambda: self.peer(trial, name, count))[0])
        theirs, mapped = fastest(lambda: self.peer(file, name, best), rounds)
        ours, store = fastest(lambda: self.ours(file, name), rounds)
        ids = mapped.data.column("input_ids")
        assert np.array_equal(store.lengths, pc.list_value_length(ids).to_numpy())
        for sample, expected in zip(store, ids, strict=True):
            assert np.array_equal(sample["input_ids"].numpy(), expected.values.to_numpy())
        bare = self.bare_seconds(rows, store, name != BERT) if "text" in rows[0] else None
        millions = store.num_tokens / 1e6
        return [
            f"{title}, {file.stat().st_size / 1e6:.0f} MB",
            millions / ours,
            millions / theirs,
            best or "none",
            bare and millions / bare,
            theirs / ours,
            bare and f"{bare / ours:.0%}",
        ]

    def by_turns(self, name: str) -> list[object]:
        """Equal numbers of turns, in short chats and in long ones."""
        template = Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja"
        tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT)
        tokenizer.chat_template = template.read_text()

        def seconds(row: Row, copies: int) -> float:
            file, out = self.file_of([row] * copies), self.folder() / "store"
            options = {"tokenizer": CHAT, "chat_template": template, **LIKE_THE_PEER}
            taken, store = timed(lambda: varlen.prepare(file, out, **options))
            expected = tokenizer.apply_chat_template(row["messages"], return_dict=False)
            assert store[-1]["input_ids"].tolist() == expected
            return taken

        seconds(long_chat(4), 1)  # Compiles the template.
        short, long = (seconds(long_chat(turns), TURNS // turns) for turns in (100, 1000))
        return [name, short, long, long / short]

    def command(self, title: str, file: Path, *options: str) -> list[Any]:
        """The whole command in a new process, imports included."""
        program = (
            "import atexit, sys; from varlen.cli import main\n"
            "atexit.register(lambda: print(open('/proc/self/status').read())); main(sys.argv[1:])"
        )
        out = self.folder() / "store"
        command = [sys.executable, "-c", program, "prepare", file, "--out", out, "--quiet"]
        command += ["--tokenizer", workloads.GPT2, *options]
        seconds, status = timed(lambda: subprocess.check_output(command, text=True))
        size = sum(path.stat().st_size for path in out.iterdir())
        return [
            f"{title}, {file.stat().st_size / 1e6:.0f} MB",
            seconds,
            peak_bytes(status) / 1e6,
            size / varlen.Store(out).num_tokens,
        ]


def chat_tables(bench: Bench) -> None:
    report(
        "prepare-chats",
        "From chats in JSON Lines to tokens on disk, in millions of tokens a second",
        ["Input", "varlen", "`datasets`", "its `num_proc`", "× peer"],
        [
            [*row[:4], row[5]]
            for row in (
                bench.compare("GSM8K, 2 turns", chat_rows(), CHAT),
                bench.compare("GSM8K five times, 10 turns", joined(chat_rows() * 5, 5), CHAT),
            )
        ],
    )
    report(
        "prepare-turns",
        f"Seconds for {TURNS:,} turns, in chats that begin with a tool call",
        ["TRL's template", "100 turns a chat", "1,000 turns a chat", "The longer / the shorter"],
        [bench.by_turns(name) for name in ("qwen2_5", "qwen3", "llama3_1")],
    )


def joined(rows: list[Row], count: int) -> list[Row]:
    random.Random(0).shuffle(rows)
    groups = (rows[first : first + count] for first in range(0, len(rows), count))
    return [{"messages": [one for row in group for one in row["messages"]]} for group in groups]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=100, help="of code, for GPT-2")
    parser.add_argument("--only-chats", action="store_true", help="just the two tables of chats")
    arguments = parser.parse_args()
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch))
        chat_tables(bench)
        if arguments.only_chats:
            return
        rows = code_rows(arguments.megabytes)
        report(
            "prepare",
            "From JSON Lines to tokens on disk, in millions of tokens a second",
            ["Input", "varlen", "`datasets`", "its `num_proc`", "Bare", "× peer", "% of bare"],
            [
                bench.compare("Code, GPT-2", rows, workloads.GPT2),
                bench.compare("Code, BERT", rows[: len(rows) // 5], BERT),
            ],
        )
        small = bench.command("Code", bench.file_of(rows[: len(rows) // 10]))
        large = bench.command("Code", bench.file_of(rows))
        report(
            "prepare-scale",
            "The whole `varlen prepare` command with GPT-2's tokenizer",
            ["Input", "Seconds", "Peak memory, MB", "Bytes a token on disk"],
            [
                bench.command("GSM8K", workloads.GSM8K, "--separator", "\n"),
                small,
                large,
                ["The larger / the smaller", large[1] / small[1], large[2] / small[2], None],
            ],
        )


if __name__ == "__main__":
    main()
