import json

import numpy as np
import pytest

from tests.data.prepare.making import prepare


@pytest.mark.parametrize("lengths", [[5], [*range(1, 100)], [3] * 50 + [40, 9000]])
def test_json_has_the_counts_and_a_true_histogram(cli, tmp_path, lengths):
    prepare([{"ids": [1] * length} for length in lengths], tmp_path / "s", None, tokens="ids")
    facts = json.loads(cli("inspect", tmp_path / "s", "--json")[1])
    assert (facts["samples"], facts["tokens"]) == (len(lengths), sum(lengths))
    assert facts["lengths"]["median"] == np.quantile(lengths, 0.5, method="inverted_cdf")
    assert sum(one["samples"] for one in facts["histogram"]) == len(lengths)
    for one in facts["histogram"]:
        assert one["samples"] == sum(one["from"] <= length <= one["to"] for length in lengths)
    assert all(0 < fill <= 1 for fill in facts["fill"].values())


def test_show_marks_the_loss_and_keeps_text_as_text(cli, tmp_path):
    prepare([{"prompt": "[bold]\x1b[2J é", "completion": "ß"}], tmp_path / "s")
    code, out, _ = cli("inspect", tmp_path / "s", "--show", 5)
    assert code == 0
    assert "[bold]\\x1b[2J é⟦ß<|endoftext|>⟧" in out
    assert "padded, bucketed" in out


def test_show_names_the_class(cli, tmp_path):
    prepare([{"text": "a", "label": "good"}], tmp_path / "s")
    assert "Sample 0 (label good)\na<|endoftext|>" in cli("inspect", tmp_path / "s", "--show", 1)[1]


def test_plot_draws_whatever_the_stores_name(cli, tmp_path):
    prepare([{"text": "a"}, {"text": "bcd"}], store := tmp_path / "$\\oops$")
    assert cli("inspect", store, "--plot", tmp_path / "a.png")[0] == 0
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_verify_finds_a_changed_token(cli, tmp_path):
    prepare([{"text": "abc"}], store := tmp_path / "s")
    assert "all checksums match" in cli("inspect", store, "--verify")[1]
    (shard,) = store.glob("shard-*")
    shard.write_bytes(shard.read_bytes().replace(b"b\0", b"x\0"))
    code, _, err = cli("inspect", store, "--verify")
    assert (code, err) == (1, f"error: {shard} is damaged: it does not match its checksum\n")
