import re

import varlen
from tests.train.cases import column


def test_the_demo_learns_real_text_in_a_folder_of_its_own(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs" / "demo").mkdir(parents=True)
    code, printed, _ = cli("demo", "--steps", 15)
    out = tmp_path / "runs" / "demo-2"
    losses = column(out)
    assert code == 0
    assert losses[-1] < losses[0] - 1
    assert f"{losses[0]:.2f} -> {losses[-1]:.2f}" in printed
    assert re.search(r"speed +[\d,]+ tokens/s\npadding saved +\d+% ", printed)
    store = varlen.Store(out / "docstrings.store")
    assert store.num_tokens > 500_000
    assert "Serialize ``obj`` to a JSON formatted" in (out / "docstrings.jsonl").read_text()
