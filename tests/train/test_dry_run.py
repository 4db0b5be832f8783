"""A dry run says what the real one then does, and its estimate is near the allocator's count."""

import json
import random
import re
import tempfile

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import varlen
from tests.train import jobs, objective_cases, peaks
from tests.train.cases import GPT2, LLAMA, config_for, contents, fresh, rows, write_rows
from varlen.train import dry_run, models, optimizers, run
from varlen.train.steps import steps_of

WIDER = LLAMA | {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 192}
WIDER |= {"num_hidden_layers": 4, "head_dim": 32}
DOCUMENTED_ERROR = 0.15


@pytest.fixture
def from_files(tmp_path, monkeypatch):
    """A config of files, in a folder that also takes all temporary ones."""
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    first = {"prompt": "say \x1b[31m: ", "text": "[b]red"}
    files = write_rows(tmp_path / "rows.jsonl", [first, *rows(40, 0)])
    data = {"files": files, "tokenizer": "bytes", "prompt": "prompt", "completion": "text"}
    return {
        "model": {"config": LLAMA},
        "data": data | {"max_tokens": 96, "eval_files": files},
        "train": {"epochs": 1.5, "device": "cpu", "out": str(tmp_path / "out")},
    }


def test_it_foretells_the_run_and_leaves_all_files_alone(from_files, tmp_path, capsys):
    before, generator = contents(tmp_path), torch.get_rng_state()
    plan = dry_run(from_files, ranks=3)
    dry_run(from_files, [f"data.store={tmp_path / 'elsewhere'}"])
    assert contents(tmp_path) == before
    assert torch.get_rng_state().equal(generator)
    result = run(from_files, ["data.batches_per_step=3"], progress=False)
    trained = transformers.AutoModelForCausalLM.from_pretrained(result.out / "final")
    assert (plan.steps, plan.batches_per_step, plan.batch_tokens) == (result.steps, 3, 96)
    assert (plan.objective, plan.samples, plan.held_out_samples) == ("causal_lm", 41, 41)
    assert plan.trainable_parameters == plan.parameters == trained.num_parameters()
    (shard,) = result.out.glob("checkpoints/*/shard-*")
    size = sum(t.nbytes for t in load_file(shard).values() if t.ndim)
    assert size <= plan.checkpoint_bytes < size + plan.ranks  # A rank's share is rounded up.
    before = contents(tmp_path)
    dry_run(from_files, ["data.separator=other"])
    assert contents(tmp_path) == before
    assert "has a checkpoint to resume from" in capsys.readouterr().err


def test_a_refusal_names_the_key_of_the_files(from_files):
    with pytest.raises(ValueError, match=r"samples in \S+/data\.files are longer than 8 tokens"):
        dry_run(from_files, ["data.max_tokens=8"])


def test_the_command(from_files, tmp_path, cli, monkeypatch):
    config = jobs.write_config(tmp_path, from_files)
    monkeypatch.setenv("WORLD_SIZE", "2")
    code, out, _ = cli("train", config, "--dry-run", "train.device=cuda", "train.epochs=1")
    plan = dry_run(config, ["train.device=cuda", "train.epochs=1"], ranks=2)
    assert code == 0
    assert "(loss falls within ⟦ ⟧)\nsay \\x1b[31m: ⟦[b]red" in out
    assert f"steps       {plan.steps}, each 2 batches of up to 96 tokens\n" in out
    assert f"{plan.parameters:,} of {plan.parameters:,} train (100.00%)" in out
    assert f"checkpoint  {plan.checkpoint_bytes / 2**20:.2f} MiB" in out
    assert "in bf16 on cuda, with 2 ranks" in out
    assert out.split()[-3:] == ["peak", f"{plan.memory.peak / 2**20:.2f}", "MiB"]
    assert "with 4 ranks" in cli("train", config, "--dry-run", "--ranks", 4)[1]
    code, _, error = cli("train", config, "--ranks", 4)
    assert (code, "torchrun --nproc-per-node 4" in error) == (1, True)
    monkeypatch.setenv("RANK", "1")
    assert cli("train", config, "--dry-run") == (0, "", "")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("override", "ranks", "message"),
    [
        ("data.max_tokens=8", 1, "data: .*overlong"),
        ("objective.name=dpo", 1, "dpo does not suit"),
        ("optimizer={name: muon, momentum: 2}", 1, "momentum must be below 1"),
        ("parallel.replicate=2", 3, "2 does not divide the number of ranks, 3"),
        ("train.seed=0", 0, "ranks: must be an integer of at least 1"),
    ],
)
def test_it_refuses_what_the_run_would(from_files, tmp_path, override, ranks, message):
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        dry_run(from_files, [override], ranks=ranks)
    assert contents(tmp_path) == before


def test_a_large_model_needs_only_its_config(store, tmp_path):
    """Llama 3 8B, whose published size is 8,030,261,248 parameters."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
    transformers.LlamaConfig(vocab_size=128256, **sizes).save_pretrained(tmp_path / "base")
    config = config_for(store.path, tmp_path / "out", device="cuda")
    config["model"] = {"name": str(tmp_path / "base"), "lora": True, "quantize": "nf4"}
    plan = dry_run(config)
    adapter = 32 * 16 * (2 * (4096 + 4096) + 2 * (4096 + 1024) + 3 * (4096 + 14336))
    assert (plan.parameters, plan.trainable_parameters) == (8_030_261_248 + adapter, adapter)
    in_16_bits = 2 * 128256 * 4096 + 65 * 4096
    in_4_bits = 8_030_261_248 - in_16_bits
    assert plan.memory.weights == 2 * in_16_bits + in_4_bits * 9 // 16 + 6 * adapter


def test_added_tokens_train_under_lora(from_files, tmp_path):
    base = tmp_path / "base"
    run(from_files, ["train.epochs=0.1", f"train.out={base}"], progress=False)
    config = from_files | {"model": {"name": str(base / "final"), "lora": True}}
    plain, grown = dry_run(config), dry_run(config, ["model.add_tokens=[cat, dog]"])
    assert grown.trainable_parameters == plain.trainable_parameters + 2 * LLAMA["hidden_size"]


def test_a_users_model_and_optimizer(store, tmp_path):
    @models.register("bigram")
    class Bigram(torch.nn.Sequential):
        def __init__(self):
            super().__init__(torch.nn.Embedding(257, 4), torch.nn.Linear(4, 257))

    optimizers.register("rmsprop")(torch.optim.RMSprop)
    config = config_for(store.path, tmp_path) | {"model": {"name": "bigram"}}
    plan = dry_run(config | {"optimizer": {"name": "rmsprop", "centered": True, "momentum": 0.5}})
    assert (plan.parameters, plan.memory.optimizer) == (9 * 257, 3 * 4 * 9 * 257)
    assert dry_run(config | {"optimizer": {"name": "sgd"}}).memory.optimizer == 0


@pytest.mark.parametrize("case", objective_cases.CASES.values(), ids=objective_cases.CASES)
def test_each_objective(case, masking, tmp_path, cli):
    store = case.store(tmp_path / "store", masking, count=20)
    config = jobs.write_config(tmp_path, case.config(store, tmp_path / "out"))
    code, out, error = cli("train", config, "--dry-run")
    assert code == 0, error
    assert f" of {case.fresh().num_parameters():,} train" in out
    assert cli("inspect", store.path, "--show", 1)[1].partition("\nSample 0")[2] in out


@pytest.fixture(scope="module")
def sized(tmp_path_factory):
    """sized(model's keys, ...) is a config whose batches are all full."""
    folder, draw = tmp_path_factory.mktemp("sized"), random.Random(0)
    samples = [{"ids": [draw.randrange(250) for _ in range(32)]} for _ in range(64)]
    store = varlen.prepare(samples, folder / "store", tokens="ids", quiet=True)
    fresh(WIDER).save_pretrained(folder / "base")

    def config(model, tokens=256, batches=1, optimizer="adamw", **train):
        return {
            "model": model if "config" in model else {"name": str(folder / "base")} | model,
            "data": {"store": str(store.path), "max_tokens": tokens, "batches_per_step": batches},
            "optimizer": {"name": optimizer},
            "train": {"device": "cpu", "out": str(folder / "out")} | train,
        }

    return config


CASES = {
    "few tokens": ({}, {"tokens": 32}),
    "muon, two batches": ({}, {"batches": 2, "optimizer": "muon"}),
    "bf16": ({}, {"dtype": "bf16"}),
    "checkpointed": ({}, {"activation_checkpointing": True}),
    "frozen": ({"freeze": ["embed_tokens", "layers.[01]"]}, {}),
    "lora": ({"lora": {"dropout": 0.1}}, {}),
    "qlora": ({"lora": True, "quantize": "nf4"}, {"dtype": "bf16"}),
    "gpt2": ({"config": GPT2 | {"n_embd": 64, "n_layer": 3, "vocab_size": 512}}, {}),
    "gemma3": ({"config": WIDER | {"model_type": "gemma3_text"}}, {}),
    "mixtral": ({"config": WIDER | {"model_type": "mixtral", "num_local_experts": 4}}, {}),
}


@pytest.mark.parametrize(("model", "keys"), CASES.values(), ids=CASES)
def test_the_estimate_is_near_a_real_step(sized, model, keys):
    estimate, real = dry_run(sized(model, **keys)).memory, peaks.measured(sized(model, **keys))
    assert (estimate.weights, estimate.optimizer) == (real["weights"], real["optimizer"])
    assert estimate.peak == pytest.approx(real["peak"], rel=DOCUMENTED_ERROR)


def measure_each(configs, file):
    dist.init_process_group("gloo")
    found = [peaks.measured(config) for config in configs]
    if dist.get_rank() == 0:
        file.write_text(json.dumps(found))
    dist.destroy_process_group()


def test_the_estimate_is_near_a_real_step_on_two_ranks(sized, tmp_path):
    configs = [sized({}, 64, 2), sized({}, 64, 4) | {"parallel": {"replicate": 2}}]
    jobs.finish(2, tmp_path, measure_each, configs, tmp_path / "peaks.json")
    for config, real in zip(
        configs, json.loads((tmp_path / "peaks.json").read_text()), strict=True
    ):
        estimate = dry_run(config, ranks=2).memory
        assert estimate.optimizer == real["optimizer"]
        assert estimate.peak == pytest.approx(real["peak"], rel=DOCUMENTED_ERROR)


@pytest.mark.parametrize(("ranks", "idle"), [(2, 0), (3, 2), (5, 1)])
def test_ranks_that_would_lack_a_batch_get_a_notice(store, tmp_path, capsys, ranks, idle):
    options = {"max_tokens": 96, "batches_per_step": 4, "world_size": ranks}
    loaders = [varlen.Loader(store, **options, rank=rank) for rank in range(ranks)]
    first_step = [batch for loader in loaders for batch in next(steps_of(loader))]
    assert sum(not len(batch.sample_ids) for batch in first_step) == idle
    dry_run(config_for(store.path, tmp_path), ranks=ranks)
    found = re.findall(r"is 4, .* the (\d) ranks: in every step, (\d) of", capsys.readouterr().err)
    assert found == ([(str(ranks), str(idle))] if idle else [])
