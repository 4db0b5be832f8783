"""Models whose ranks would disagree about what to gather or reduce, if left to FSDP2."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tests.train import jobs
from tests.train.cases import assert_columns, column, config_for
from varlen.train import models, run

WIDTH = 6
OPT = {
    "model_type": "opt",
    "hidden_size": 16,
    "word_embed_proj_dim": 16,
    "ffn_dim": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "layerdrop": 0.5,
}


class Routed(nn.Module):
    """An expert runs only if a row starts with its id. Only padding and no row reach the last."""

    def __init__(self):
        super().__init__()
        self.starts = [*b"cdf", 0, 256, 255]
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in self.starts)

    def forward(self, hidden, ids):
        for start, expert in zip(self.starts, self.experts, strict=True):
            if (chosen := ids[:, 0] == start).any():
                hidden = hidden + chosen[:, None, None] * expert(hidden)
        return hidden.tanh()


class Irregular(nn.Module):
    def __init__(self, kind: str):
        super().__init__()
        self.kind = kind
        self.embed, self.head = nn.Embedding(257, WIDTH), nn.Linear(WIDTH, 257)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.register_buffer("mix", torch.eye(WIDTH))
        if kind == "routed":
            self.blocks, self.last = nn.ModuleList([Routed(), Routed()]), Routed()
        elif kind == "tied":
            self.blocks[1].weight = self.blocks[0].weight
        elif kind == "repeated":
            self.blocks[2] = self.blocks[0]
        elif kind == "nested":
            self.blocks = nn.ModuleList([self.blocks])
        else:
            self.register_buffer("mix", torch.randn(WIDTH, 2 * WIDTH)[:, ::2], persistent=False)
            self.register_buffer("counts", torch.arange(3, dtype=torch.int16))

    def forward(self, input_ids, attention_mask):
        hidden = self.embed(input_ids)
        hidden = hidden @ self.mix.to(hidden.dtype)
        if self.kind == "routed":
            for block in (*self.blocks, self.last):
                hidden = block(hidden, input_ids)
        else:
            for block in self.blocks[0] if self.kind == "nested" else self.blocks:
                hidden = block(hidden).tanh()
        return self.head(hidden)


def train_each(configs):
    models.register("irregular")(Irregular)
    jobs.train_each(configs)


def configs_in(folder, store):
    kinds = ("routed", "tied", "repeated", "nested", "buffers")
    chosen = {kind: {"name": "irregular", "kind": kind} for kind in kinds}
    return [
        config_for(store.path, folder / name, steps=6)
        | {"model": model, "data": {"store": str(store.path), "batch_size": 1}}
        for name, model in (chosen | {"layerdrop": {"config": OPT}}).items()
    ]


@pytest.mark.parametrize("replicate", [1, 2])
def test_ranks_train_what_a_lone_process_does(make_store, tmp_path, replicate):
    store = make_store(30, text="text")
    alone, together = (configs_in(tmp_path / place, store) for place in ("alone", "together"))
    for config in (*alone, *together):
        config["data"]["batches_per_step"] = 5  # the last batch of most ranks is a filler
    for config in together:
        config["parallel"] = {"replicate": replicate, "timeout": 30}
    jobs.finish(2 * replicate, tmp_path, train_each, together)
    if "irregular" not in models:
        models.register("irregular")(Irregular)
    for config in alone:
        one = run(config).out
        many = tmp_path / "together" / one.name
        assert_columns(many, {key: column(one, key) for key in ("loss", "grad_norm")})
        weights = [load_file(out / "final" / "model.safetensors") for out in (many, one)]
        torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
