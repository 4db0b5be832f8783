"""Hybrids and mixtures of experts: each scan, and whole steps, beside stock `transformers`."""

import argparse
import copy
import itertools

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

import varlen
from benchmarks import stock_training as stock
from benchmarks.products import best_rate, fair_dtype
from benchmarks.tables import report
from benchmarks.timing import best_device, race
from benchmarks.workloads import gsm8k_ids
from varlen.config import get_dtype
from varlen.nn import Segments, gated_delta_rule, state_space_scan
from varlen.train.learner import Learner
from varlen.train.sections import OptimizerSection, TrainSection
from varlen.train.world import World

# The published widths of Llama 3.2 1B, Qwen3.5-0.8B, Mamba2-370M and Granite 3.1 1B-A400M. The
# vocabulary is small, since beside a few layers a whole one would be most of the work.
VOCABULARY = 4096
MODELS = {
    "Llama": {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "Qwen 3.5": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 4,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
    "Mamba 2": {
        "model_type": "mamba2",
        "num_hidden_layers": 4,
        "hidden_size": 1024,
        "num_heads": 32,
        "n_groups": 1,
    },
    "Granite MoE": {
        "model_type": "granitemoe",
        "num_hidden_layers": 2,
        "hidden_size": 1024,
        "intermediate_size": 512,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
    },
}


def scans(lengths: list[int], dtype: str, device: torch.device) -> None:
    rows, segments = sum(lengths), Segments(lengths)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(rows, *shape, device=device).to(get_dtype(dtype))

    def gates(heads: int) -> torch.Tensor:
        return torch.rand(rows, heads, device=device)

    def stock_delta(*inputs):
        return torch_chunk_gated_delta_rule(*inputs)[0]

    def stock_mamba(chunk: int):
        return lambda x, dt, B, C: mamba2_chunk_scan(x, dt, A, B, C, chunk).to(x.dtype)

    A = -torch.rand(32, device=device)
    q, k = (F.normalize(normal(16, 128), dim=2) for _ in "qk")
    works = {
        "Delta rule, 16 heads of 128 × 128": (
            [q, k, normal(16, 128), -gates(16) / 4, gates(16)],
            lambda *inputs: gated_delta_rule(*inputs, segments),
            [stock_delta],
        ),
        "State space, 32 heads of 64 × 128": (
            [normal(32, 64), gates(32) / 4, normal(1, 128), normal(1, 128)],
            lambda x, dt, B, C: state_space_scan(x, dt, A, B, C, segments),
            [stock_mamba(chunk) for chunk in (32, 64, 256)],
        ),
    }
    table = []
    for name, (inputs, ours, peers) in works.items():
        grad = torch.randn_like(ours(*inputs))
        whole = [[each.requires_grad_() for each in inputs]]
        parts = zip(*(each.detach().split(lengths) for each in inputs), strict=True)
        alone = [[each[None].requires_grad_() for each in sample] for sample in parts]

        def both_ways(function, calls, grads):
            outputs = [function(*each) for each in calls]
            each_call = zip(outputs, calls, grads, strict=True)
            return [(o, *torch.autograd.grad(o, given, g)) for o, given, g in each_call]

        calls = {"varlen": lambda f=ours, c=whole, g=grad: both_ways(f, c, [g])}
        for number, peer in enumerate(peers):
            calls[number] = lambda f=peer, c=alone, g=grad: both_ways(
                f, c, g[None].split(lengths, 1)
            )
        for found, *pieces in zip(*calls["varlen"](), *calls[0](), strict=True):
            expected = torch.cat(pieces, 1)[0].float()
            assert (found - expected).norm() < 2e-2 * expected.norm(), name
        seconds = race(calls, device, rounds=3)
        own, best = seconds.pop("varlen"), min(seconds.values())
        table.append([name, 1e3 * own, 1e3 * best, best / own])
    header = ["Scan", "varlen, ms", "Stock, a call a sample, ms", "× stock"]
    report("scans", f"Scans both ways in {dtype}, on {rows:,} tokens", header, table, device)


def flops_a_token(model) -> float:
    """6 × the parameters that a token is multiplied by."""
    config = model.config
    share = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_local_experts", 1)
    named = model.named_parameters()
    return 6 * sum(p.numel() * (share if "experts" in name else 1) for name, p in named)


def steps(
    store, samples: int, names: list[str], rounds: int, dtype: str, device: torch.device
) -> None:
    lengths = store.lengths
    flat = next(iter(varlen.Loader(store, max_tokens=int(lengths.mean() * samples), device=device)))
    (grouped,) = stock.typical_batches(lengths, True, samples, 1)
    padded, probe = stock.padded(store, grouped, device), np.argsort(lengths)[:800:400]
    calls, tokens, flops = {}, {}, {}
    for name in names:
        torch.manual_seed(0)
        settings = MODELS[name] | {"vocab_size": VOCABULARY, "tie_word_embeddings": True}
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings)).to(device)
        variants = {
            "Llama": [],
            "Qwen 3.5": [{}],
            "Mamba 2": [{"chunk_size": chunk} for chunk in (64, 256)],
            "Granite MoE": [{"_experts_implementation": kind} for kind in ("grouped_mm", "eager")],
        }[name]
        with torch.no_grad():
            exact = model(**stock.padded(store, probe, device), use_cache=False).loss
        for number, variant in enumerate(variants):
            peer = copy.deepcopy(model)
            for holder, key in itertools.product([peer.config, *peer.modules()], variant):
                if hasattr(holder, key):
                    setattr(holder, key, variant[key])
            peer = stock.StockLearner(peer, device, get_dtype(dtype), most_slots=32768)
            calls[name, number] = lambda peer=peer: peer.step(padded)
            tokens[name, number] = int(lengths[grouped].sum())
        flops[name], train = flops_a_token(model), TrainSection(dtype=dtype)
        learner = Learner(model, "causal_lm", OptimizerSection(), train, World(device))
        with torch.no_grad():
            loss = model(**stock.flat(store, probe, device)).loss
        torch.testing.assert_close(loss, exact, rtol=2e-3, atol=0)
        calls[name, None] = lambda learner=learner: learner.step(1, [flat])
        tokens[name, None] = flat.step_tokens
    speeds = {key: tokens[key] / each for key, each in race(calls, device, rounds=rounds).items()}
    rates, table = {name: speeds[name, None] * flops[name] for name in names}, []
    product_rate = best_rate(get_dtype(dtype), device)
    for name in names:
        own = speeds.pop((name, None))
        best = max((speed for key, speed in speeds.items() if key[0] == name), default=None)
        share = f"{rates[name] / rates['Llama']:.0%}" if "Llama" in rates else None
        gains = [best and speed / best for speed in (own, product_rate / flops[name])]
        layers = MODELS[name]["num_hidden_layers"]
        table.append([name, layers, own, best, *gains, rates[name] / 1e9, share])
    header = ["Model", "Layers", "Tokens/s", "Stock", "× stock", "Limit, × stock"]
    header += ["GFLOP/s", "Of our Llama's"]
    report("hybrid-steps", f"Steps in {dtype}, of {samples} samples", header, table, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=["scans", "steps"])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=3)
    options, device = parser.parse_args(), best_device()
    on_gpu = device.type == "cuda"
    rows = [{"input_ids": np.asarray(ids) % VOCABULARY} for ids in gsm8k_ids(offline=on_gpu)]
    store, samples = varlen.Store.from_rows(rows), 64 if on_gpu else 11
    dtype = fair_dtype(device)
    if "scans" in options.parts:
        scans(store.lengths[:samples].tolist(), dtype, device)
    if "steps" in options.parts:
        steps(store, samples, options.models, options.rounds, dtype, device)


if __name__ == "__main__":
    main()
