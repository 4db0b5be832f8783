import dataclasses
import re
from pathlib import Path
from unittest import mock

import pytest
from huggingface_hub.errors import HfHubHTTPError

import varlen
from tests.data.prepare.making import texts_of
from tests.data.prepare.test_workbooks import workbook
from tests.train.cases import config_for
from tests.train.jobs import write_config
from varlen.train.data import PREPARE_KEYS
from varlen.train.loop import lr_factor
from varlen.train.sections import Config, ScheduleSection
from varlen.train.settings import flatten, load_config

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stesp=3", "train.stesp: unknown key. Did you mean train.steps?"),
        ("trian.steps=3", "trian: unknown key. Did you mean train?"),
        ("steps=3", "steps: unknown key. Did you mean train.steps?"),
        ("train.lr=1", "train.lr: unknown key. Did you mean optimizer.lr?"),
        ("data.max_token=3", "data.max_token: unknown key. Did you mean data.max_tokens?"),
        ("data.rank=3", "data.rank: unknown key"),
        ("optimizer.beta=[0, 0]", "optimizer.beta: unknown key. Did you mean optimizer.betas?"),
        ("optimizer.momentum=0.9", "optimizer.momentum: unknown key"),
        ("optimizer.name=AdamW", 'optimizer.name: "AdamW" is not registered. Did you mean adamw?'),
        ("optimizer.lr=fast", "optimizer.lr: must be a number of at least 0, got 'fast'"),
        ("optimizer.betas=[2, 0]", "optimizer: Invalid beta"),
        ("train.steps=0", "train.steps: must be an integer of at least 1, got 0"),
        ("train.epochs=1", "train: give steps or epochs, not both"),
        ("train.epochs=1", "add train.epochs=null or train.steps=null"),
        ("train.dtype=float16", "train.dtype: Unsupported dtype: 'float16'"),
        ("train.dtype=int8", "train.dtype: a model trains in fp32, bf16 or fp16"),
        ("train.eval_every=5", "train.eval_every: needs data.eval_store"),
        ("train=5", "train: must be a section"),
        ("model=null", "model: this key is required"),
        ("data.max_tokens=many", "data.max_tokens: must be an integer, got 'many'"),
        ("data.max_tokens=0", "data: max_tokens must be from 1"),
        ("data.layout=padding", "data.layout: must be one of flat, padded"),
        ("data.store=null", "data: give store, or files"),
        ("data.store=nowhere", "nowhere: there is no such store"),
        ("data.text=text", "data.text: this is an option for data.files"),
        ("data.mlm_probability=0.1", "data.mlm_probability: this is for masked_lm"),
        ("parallel.replicate=2", "parallel.replicate: 2 does not divide the number of ranks, 1"),
        ("model.task=regression", "and this holds text. These would: causal_lm"),
        ("model.task=masked_lm", "transformers has no AutoModelForMaskedLM of type llama"),
        ("model.name=./no/such/folder", 'model.name: cannot load "./no/such/folder"'),
        ("model.name=./no/such/folder", "There is no folder ./no/such/folder"),
        ("model.config.model_type=lama", "'lama' is unknown. Did you mean llama?"),
        ("model.config.hiden_size=8", "Did you mean model.config.hidden_size?"),
        ("model.config.hidden_size=wide", "model.config.hidden_size: "),
        ("model.config.hidden_size=15", "model.config: "),
        ("model.config.rope_theta=big", "model.config.rope_theta: must be a number above 0"),
        ("model.config.pad_token_id=300", "pad_token_id: 300 is not below vocab_size, 257"),
        ("model.config={model_type: gpt2, rope_theta: 5}", "gpt2 has no rotary parameters"),
        ("model.config={model_type: whisper}", "whisper reads input_features, and varlen trains"),
        ("model.config={model_type: wav2vec2}", "wav2vec2 reads input_values"),
        ("model.config={model_type: musicgen}", "musicgen writes audio"),
        ("imports=no_such_module", "imports: cannot import no_such_module"),
        ("imports=[absent.py]", "imports: there is no file"),
    ],
)
def test_a_mistake_gets_one_message(cli, store, tmp_path, override, message):
    path = write_config(tmp_path, config_for(store.path, tmp_path / "out"))
    code, _, errors = cli("train", path, override)
    assert (code, errors.count("\n")) == (1, 1)
    assert message in errors
    assert list(tmp_path.iterdir()) == [path]


def test_a_missing_file_is_named(cli, tmp_path):
    code, _, errors = cli("train", tmp_path / "absent.yaml")
    assert (code, errors) == (1, f"error: {tmp_path}/absent.yaml: No such file or directory\n")


def test_an_error_cannot_steer_the_terminal(cli, tmp_path):
    assert cli("train", tmp_path / "\x1b[2Jü")[2].startswith(f"error: {tmp_path}/\\x1b[2Jü: No")


def test_the_hubs_whole_reason_is_given(cli, tmp_path, monkeypatch):
    def gated(*args, **keywords):
        reason = HfHubHTTPError(
            "403 Forbidden.\nAsk for access.", response=mock.MagicMock(headers={})
        )
        raise OSError("We could not connect.\nPlease log in.") from reason

    monkeypatch.setattr("transformers.AutoConfig.from_pretrained", gated)
    config = config_for("s", tmp_path / "out") | {"model": {"name": "a/b"}}
    errors = cli("train", write_config(tmp_path, config))[2]
    assert errors.endswith("connect. Please log in. The hub says: 403 Forbidden. Ask for access.\n")


@pytest.mark.parametrize(
    ("line", "override", "text"),
    [
        (r"separator: '\n'", None, "\n"),
        (r'separator: "\n"', None, "\n"),
        (r"separator: a\\nb\t", None, "a\\nb\t"),
        ("", r"data.separator=\n### A: ", "\n### A: "),
        ("", "data.separator=~", "~"),
    ],
)
def test_a_separator_is_read_as_the_flag_is(tmp_path, line, override, text):
    (tmp_path / "c.yaml").write_text(f"model: {{name: m}}\ndata:\n  files: f\n  {line}\n")
    config = load_config(tmp_path / "c.yaml", filter(None, [override]))
    assert config.data.options == {"separator": text}


@pytest.mark.parametrize("name", ["01", "1.0", "1e3", "2"])
def test_sheets_and_columns_are_named_as_typed(tmp_path, name):
    (path := tmp_path / "c.yaml").write_text(
        f"model: {{name: m}}\ndata: {{files: f, text: {name}}}"
    )
    config = load_config(path, [f"data.sheet={name}"])
    assert config.data.options == {"text": name, "sheet": name}


def test_a_sheet_without_a_header_trains(tmp_path):
    file = workbook(tmp_path / "a.xlsx", **{"00": [["zero"]], "01": [["x", "one"], ["y", "two"]]})
    config = config_for("", tmp_path / "out", stop_after=1)
    config["data"] = {"files": file, "tokenizer": "bytes"}
    out = varlen.train.run(config, ["data.sheet=01", "data.no_header=true", "data.text=1"]).out
    assert texts_of(varlen.Store(out / "data" / "train.store")) == ["one", "two"]


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert load_config(config_for("s", "~/run")).train.out == str(tmp_path / "run")


def test_a_file_is_no_output_folder(cli, store, tmp_path):
    path = write_config(tmp_path, config_for(store.path, tmp_path / "out"))
    assert "train.out: must be a folder" in cli("train", path, f"train.out={path}")[2]


def test_null_unsets_an_option_of_the_data():
    data = {"files": "rows.csv", "text": "a", "tokenizer": "bytes", "layout": "padded"}
    unset = [f"data.{key}=null" for key in data]
    config = load_config({"model": {"name": "m"}, "data": data}, [*unset, "data.store=s"])
    assert config.data.options == {}


PLAIN = {"model": {"name": "m"}, "data": {"store": "s"}}


@pytest.mark.parametrize(
    ("name", "given", "other"),
    [
        ("objective", {"name": "dpo", "beta": 0.5}, "causal_lm"),
        ("optimizer", {"name": "sgd", "momentum": 0.9}, "adamw"),
        ("schedule", {"name": "wsd", "decay": "linear"}, "constant"),
    ],
)
def test_null_drops_a_key_of_another_function_but_not_a_misspelled_one(name, given, other):
    key = list(given)[1]
    config = load_config(PLAIN | {name: given}, [f"{name}.name={other}", f"{name}.{key}=null"])
    assert getattr(config, name).options == {}
    with pytest.raises(ValueError, match=f"{name}.{key}x: unknown key"):
        load_config(PLAIN | {name: given}, [f"{name}.{key}x=null"])


@pytest.mark.parametrize("override", ["optimizer.lr=", "train.out=", "train.keep_checkpoints=null"])
def test_a_key_that_needs_a_value_does_not_fall_to_its_default(override):
    with pytest.raises(ValueError, match=f"{override.partition('=')[0]}: must be .*, got None"):
        load_config(PLAIN, [override])


def test_null_stays_where_it_is_a_value():
    config = load_config(PLAIN, ["optimizer.max_grad_norm=null", "train.checkpoint_every=null"])
    assert (config.optimizer.max_grad_norm, config.train.checkpoint_every) == (None, None)


@pytest.mark.parametrize(
    ("overrides", "under_a_config", "in_python"),
    [
        (
            {"max_tokens": 8},
            "Raise data.max_length and data.max_tokens, or choose data.overlong=truncate, split or",
            'Raise max_length and max_tokens, or choose overlong="truncate", "split" or "drop"',
        ),
        (
            {"max_tokens": 96, "bucket": True},
            "data.bucket=true needs data.layout=padded",
            'bucket=True needs layout="padded"',
        ),
    ],
)
def test_the_loader_spells_its_options_as_its_user_does(
    store, tmp_path, overrides, under_a_config, in_python
):
    config = config_for(store.path, tmp_path)
    config["data"] |= overrides
    with pytest.raises(ValueError, match=re.escape(under_a_config)):
        varlen.train.dry_run(config)
    with pytest.raises(ValueError, match=re.escape(in_python)):
        varlen.Loader(store, **overrides)


def test_an_exponent_without_a_point_is_a_float_everywhere(tmp_path):
    (tmp_path / "config.yaml").write_text(
        "model: {config: {model_type: llama, rms_norm_eps: 1e-5}}\n"
        "data: {store: s}\noptimizer: {lr: 3e-4, eps: 1e-6}\ntrain: {steps: 1e3}\nparallel:\n"
    )
    config = load_config(tmp_path / "config.yaml")
    assert (config.optimizer.lr, config.optimizer.options) == (3e-4, {"eps": 1e-6})
    assert (config.model.config["rms_norm_eps"], config.train.steps) == (1e-5, 1000)


@pytest.mark.parametrize(
    ("name", "factors"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.8682, 0.55, 0.2318]),
    ],
)
def test_schedules_warm_up_and_decay(name, factors):
    found = [lr_factor(ScheduleSection(name, 2), step, 6) for step in range(1, 7)]
    assert found == pytest.approx(factors, abs=1e-4)


def test_the_docs_list_every_key():
    config = load_config(ROOT / "examples" / "gsm8k.yaml")
    page = (ROOT / "docs" / "config.md").read_text()
    own = [
        f"{section.name}.{key.name}"
        for section in dataclasses.fields(Config)
        if dataclasses.is_dataclass(section.type)
        for key in dataclasses.fields(section.type)
    ]
    assert set(own) <= set(re.findall(r"`([\w.]+)`", page))
    assert set(own) <= flatten(config).keys()
    assert PREPARE_KEYS.hints.keys() <= set(re.findall(r"`(\w+)`", page))


@pytest.mark.parametrize(
    ("name", "content", "overrides", "text"),
    [
        (
            "rows.csv",
            "cat,dog,runs\nthe,a,home\n",
            ["no_header=true", r"prompt_template={1}\n{0}", "separator= # ", "completion=2"],
            "dog\ncat # runs",
        ),
        (
            "rows.jsonl",
            '{"rule": "r", "messages": [{"role": "user", "content": "u"}, '
            '{"role": "assistant", "content": "a"}]}',
            [
                "messages=messages",
                "system=rule",
                "chat_template={% for m in messages %}{{ m.content }}{{ n + 1 }}{% endfor %}",
                "chat_template_kwargs.n=010",
            ],
            "r11u11a11",
        ),
    ],
)
def test_prepares_options_work_as_keys(tmp_path, name, content, overrides, text):
    (tmp_path / name).write_text(content)
    config = config_for("", tmp_path / "out", stop_after=1)
    config["data"] = {"files": tmp_path / name, "tokenizer": "bytes"}
    out = varlen.train.run(config, [f"data.{override}" for override in overrides]).out
    store = varlen.Store(out / "data" / "train.store")
    assert store.decode(store[0]["input_ids"]).removesuffix("<|endoftext|>") == text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Choose with data.text=COL for plain text; data.prompt=COL data.completion=COL for"),
        ({"prompt": "--text"}, "^data.prompt=--text is no way to read a row"),
        ({"text": "a", "separator": " "}, "^data.separator goes with data.prompt and"),
        ({"text": "a", "tokenizer": None}, "pass data.tokenizer with a name"),
        ({"text": "a", "format": "lines"}, "pass data.format=json or data.format=csv"),
        ({"text": "a", "label": "b"}, "data.label_type=class .* with data.on_error=skip"),
    ],
)
def test_an_error_in_preparing_names_keys_and_not_flags(tmp_path, options, message):
    file = tmp_path / "rows.jsonl"
    file.write_text('{"a": "x", "b": "1"}\n{"a": "y", "b": "one"}\n')
    config = config_for("", tmp_path / "out")
    config["data"] = {"files": str(file), "tokenizer": "bytes"} | options
    with pytest.raises(ValueError, match=message):
        varlen.train.run(config)
    with pytest.raises(ValueError, match="Choose with --text COL"):
        varlen.prepare(file, tmp_path / "store", tokenizer="bytes")
