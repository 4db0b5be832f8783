import sys
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.train import jobs
from tests.train.cases import LLAMA, assert_columns, column, config_for, fresh, lines, mean_loss
from varlen.train import run

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_plugins.py"

OWN = """
import torch
from varlen.train import models, optimizers

@models.register("bigram")
class Bigram(torch.nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(257, width), torch.nn.Linear(width, 257)
        self.head.weight = self.embed.weight
        self.register_buffer("offset", torch.randn(width))

    def forward(self, input_ids, attention_mask):
        return self.head(self.embed(input_ids) + self.offset)

@optimizers.register("counting")
class Counting(torch.optim.Optimizer):
    def __init__(self, groups, lr):
        super().__init__(groups, {"lr": lr, "calls": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["calls"] += 1
            for p in group["params"]:
                seen = self.state[p]["seen"] = self.state[p].get("seen", 0) + 1
                p.add_(p.grad, alpha=-group["lr"] * (seen + group["calls"]))
"""


@pytest.fixture
def lora(store, tmp_path):
    fresh(LLAMA).save_pretrained(tmp_path / "base")
    config = config_for(store.path, tmp_path / "out", steps=6) | {
        "imports": [str(EXAMPLE)],
        "model": {"name": "lora", "base": str(tmp_path / "base"), "rank": 2},
        "optimizer": {"name": "rmsprop", "lr": 1e-3, "alpha": 0.9},
        "schedule": {"name": "plateau", "decay_share": 0.5, "warmup_steps": 0},
    }
    config["data"]["eval_store"] = str(store.path)
    return config


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_the_example_trains_an_adapter(lora, store, tmp_path, dtype):
    out = run(lora, [f"train.dtype={dtype}"]).out
    assert column(out, "lr") == pytest.approx([1e-3] * 4 + [2e-3 / 3, 1e-3 / 3])
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    tuned = peft.PeftModel.from_pretrained(base, out / "final")
    before, after = (line["loss"] for line in lines(out, "eval.jsonl"))
    assert tuned.peft_config["default"].r == 2
    assert after == pytest.approx(mean_loss(tuned, store).item(), abs=1e-3)
    assert after < before - 2e-3


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.rnak=4", r"model.rnak: unknown key. Did you mean model.rank\?"),
        ("model.rank=low", "model.rank: must be an integer"),
        ("model={name: lora}", "model.base: this key is required"),
        ("optimizer.alpah=1", r"Did you mean optimizer.alpha\?"),
        ("schedule.final_ratio=1", "schedule.final_ratio: unknown key"),
    ],
)
def test_a_plugins_keys_are_checked(lora, override, message):
    with pytest.raises(ValueError, match=message):
        run(lora, [override])


def test_plugins_shard_and_resume_on_another_world_size(lora, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("own_parts.py").write_text(OWN)
    own = config_for(store.path, "own", steps=6) | {
        "imports": "own_parts",
        "model": {"name": "bigram", "width": 4},
        "optimizer": {"name": "counting", "lr": 0.1},
    }
    stopped = [config | {"train": config["train"] | {"stop_after": 3}} for config in (lora, own)]
    jobs.finish(2, tmp_path, jobs.train_each, stopped)
    for config in (lora, own):
        run(config, ["train.stop_after=4"])
        resumed = run(config).out
        whole = run(config, [f"train.out={resumed}-whole"]).out
        assert_columns(resumed, {"loss": column(whole)})
    weights = [load_file(out / "final" / "model.safetensors") for out in (resumed, whole)]
    assert weights[0].keys() == {"embed.weight", "head.bias", "offset"}
    torch.testing.assert_close(*weights)
