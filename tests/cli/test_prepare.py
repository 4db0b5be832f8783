import subprocess
import sys

import pytest

from tests.data.prepare.making import ids_of, write, write_texts
from varlen import Store


def test_flags_reach_prepare_and_the_summary_is_printed(cli, tmp_path):
    file = write(tmp_path / "a.data", "q|a\nx|y\nbad\n")
    code, out, err = cli(
        *("prepare", file, "--out", tmp_path / "store", "--tokenizer", "bytes", "--format", "csv"),
        *(
            "--prompt",
            "q",
            "--completion",
            "a",
            "--separator",
            "\\n",
            "--no-eos",
            "--on-error",
            "skip",
        ),
    )
    assert (code, err) == (0, "")
    assert "1 sample, 3 tokens" in out
    assert "a.data:3: this row has 1 field" in out
    assert ids_of(Store(tmp_path / "store")) == [list(b"x\ny")]


@pytest.mark.parametrize(
    ("contents", "tokenizer", "message"),
    [
        ('{"text": "a"}\n{"text": }\n', "bytes", "a.jsonl:2: invalid JSON"),
        (
            '{"\\u001b[2J[bold]": 1}',
            "bytes",
            'column "text" is missing (this row has: \\x1b[2J[bold])',
        ),
        (
            '{"text": "a"}',
            "no/such/tokenizer",
            'the tokenizer "no/such/tokenizer" cannot be loaded',
        ),
        (None, "bytes", "a.jsonl: No such file or directory"),
    ],
)
def test_a_failure_is_one_message(cli, tmp_path, contents, tokenizer, message):
    file = tmp_path / "a.jsonl" if contents is None else write(tmp_path / "a.jsonl", contents)
    code, _, err = cli(
        "prepare", file, "--out", tmp_path / "store", "--tokenizer", tokenizer, "--text", "text"
    )
    assert (code, err.count("\n")) == (1, 1)
    assert message in err
    assert [path for path in tmp_path.iterdir() if path != file] == []


def test_preparing_and_inspecting_import_neither_torch_nor_transformers(tmp_path):
    program = """
import sys, varlen
from varlen.cli.commands.inspect import inspect
inspect(varlen.prepare(*sys.argv[1:], tokenizer="bytes").path, show=1)
sys.exit(len({"torch", "transformers"} & sys.modules.keys()))
"""
    file = write_texts(tmp_path / "a.jsonl", ["a"])
    subprocess.run([sys.executable, "-c", program, file, tmp_path / "s"], check=True)
