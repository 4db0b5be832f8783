"""Encoder-decoders train where they need no inputs for their decoder, and else say so."""

import dataclasses

import pytest

import varlen
from tests.train.cases import config_for
from tests.train.objective_cases import CASES, assert_as_plain, rows
from varlen.train import run

T5 = {"model_type": "t5", "vocab_size": 257, "d_model": 16, "d_ff": 16, "d_kv": 8}
T5 |= {"num_layers": 1, "num_heads": 2, "dropout_rate": 0.0, "classifier_dropout": 0.0}
BART = {"model_type": "bart", "vocab_size": 257, "d_model": 16, "dropout": 0.0}
BART |= {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "decoder_start_token_id": 3}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 16}
BATCHING = {"max_tokens": 100, "batches_per_step": 2, "layout": "padded"}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("tags", {"model": T5}),
        ("classification", {"model": BART, "columns": {"text": "text", "label": "kind"}}),
    ],
)
def test_a_head_that_needs_no_decoder_inputs_equals_the_plain_loop(
    name, changes, masking, tmp_path
):
    case = dataclasses.replace(CASES[name], **changes)
    store = varlen.prepare(list(rows(60, 0)), tmp_path / "s", tokenizer=masking, **case.columns)
    out = run(case.config(store, tmp_path / "out", BATCHING), progress=False).out
    assert_as_plain(out, case.plain_loop(store, BATCHING))


@pytest.mark.parametrize(
    ("model", "columns", "cause"),
    [
        (T5, {"text_pair": "prompt"}, "T5Model refuses .* It is an encoder-decoder, which"),
        (BART, {"label": "kind", "eos": False}, "refuses a batch of input_ids, .*: Each .*<eos>"),
    ],
)
def test_a_failing_call_names_the_cause(model, columns, cause, make_store, tmp_path):
    store = make_store(10, text="text", **columns)
    with pytest.raises(ValueError, match=f"^model: .*{cause}"):
        run(config_for(store.path, tmp_path, model), ["data.max_tokens=200"], progress=False)


def test_completions_are_an_error_for_t5_and_a_warning_for_bart(
    make_store, masking, tmp_path, capsys
):
    store = make_store(20, tokenizer=masking, prompt="prompt", completion="text")
    with pytest.raises(ValueError, match="transformers has no AutoModelForCausalLM of type t5"):
        run(config_for(store.path, tmp_path, T5))
    run(config_for(store.path, tmp_path, BART, steps=1), ["data.layout=padded"])
    assert "warning: this is no sequence-to-sequence training" in capsys.readouterr().out
