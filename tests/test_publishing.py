"""From a benchmark's printed table to the docs."""

import shutil

import pytest

from benchmarks import tables
from benchmarks.publish import ROOT, publish, slots_in


@pytest.fixture
def root(tmp_path):
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copy(ROOT / "README.md", tmp_path)
    return tmp_path


def pages(root):
    return {str(page.relative_to(root)): page.read_text() for page in root.rglob("*.md")}


def test_the_summaries_are_those_of_the_tables(root):
    before = pages(root)
    publish({}, root)
    assert pages(root) == before, "run `python -m benchmarks.publish`"


def test_printed_output_reaches_its_page_and_the_summaries(root, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tables, "RESULTS", tmp_path / "results")
    print("a warning")
    tables.report("objectives-dpo", "DPO", ["dtype", "Ratio"], [["bf16", 2.0], ["fp32", 1234.0]])
    print("and another")
    before = pages(root)
    publish(slots_in(capsys.readouterr().out), root)
    changed = {name: text for name, text in pages(root).items() if text != before[name]}
    assert changed.keys() == {"README.md", "docs/performance.md", "docs/benchmarks/objectives.md"}
    assert "| TRL | 1234× |" in changed["README.md"]
    assert "| fp32  | 1,234 |\n<!-- end -->" in changed["docs/benchmarks/objectives.md"]
    assert "a warning" not in changed["docs/benchmarks/objectives.md"]


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_onnx_in_int8_is_quoted_whichever_dtype_ran_against_it(root, dtype):
    table = f"""| dtype | Peer | Ratio |
| --- | --- | --- |
| fp32 | sentence-transformers, batches of 16 | 2 |
| fp32 | ONNX Runtime in fp32, batches of 4 | 0.75 |
| {dtype} | ONNX Runtime in int8, batches of 4 | 0.25 |
"""
    publish({"objectives-embedding.cpu": table}, root)
    summary = pages(root)["docs/performance.md"]
    assert "| ONNX Runtime in fp32 | 0.75× |" in summary
    assert "| ONNX Runtime in int8 | 0.25× |" in summary


@pytest.mark.parametrize(
    ("name", "cause"),
    [("new.cpu", "<!-- new.cpu -->"), ("lora_bf16.cpu", 'lora_bf16.cpu has no "Ratio"')],
)
def test_a_table_that_does_not_fit_changes_nothing(root, name, cause):
    before = pages(root)
    with pytest.raises(LookupError, match=cause):
        publish({name: "| Trainer |\n| --- |\n| varlen |\n"}, root)
    assert pages(root) == before
