"""Tiny models of every family, and batches for them built from plain lists."""

import itertools

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM

VOCABULARY = 61
ENCODERS = {"bert", "camembert", "distilbert", "electra", "modernbert", "roberta", "xlm-roberta"}
LENGTHS = (7, 1, 40, 19, 2, 22)

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "initializer_range": 0.15,
    "pad_token_id": 1,
    "bos_token_id": 2,
    "eos_token_id": 2,
}
_WHERE_KNOWN = {
    "intermediate_size": 48,
    "hidden_dim": 48,
    "ffn_dim": 48,
    "word_embed_proj_dim": 32,
    "embedding_size": 16,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "sliding_window": 5,
    "use_sliding_window": True,
    "max_window_layers": 1,
    "moe_intermediate_size": 16,
    "num_experts_per_tok": 2,
}
_MIXED_LAYERS = {"layer_types": ["sliding_attention", "full_attention"]}
_SPECIAL = {
    "gemma2": {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    "gemma3_text": _MIXED_LAYERS,
    "olmo3": _MIXED_LAYERS,
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.2},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "modernbert": {"local_attention": 6, "cls_token_id": 2, "sep_token_id": 2},
    "qwen3_moe": {"num_experts": 4},
    "olmoe": {"num_experts": 4},
    "cohere2": _MIXED_LAYERS,
    "exaone4": _MIXED_LAYERS,
    "smollm3": {"no_rope_layer_interval": 2},
}


def tiny_config(model_type, **changes):
    fields = AutoConfig.for_model(model_type).to_dict()
    known = {name: value for name, value in _WHERE_KNOWN.items() if name in fields}
    return AutoConfig.for_model(
        model_type, **_COMMON | known | _SPECIAL.get(model_type, {}) | changes
    )


def tiny_model(model_type, attention="eager", **changes):
    torch.manual_seed(0)
    auto = AutoModelForMaskedLM if model_type in ENCODERS else AutoModelForCausalLM
    model = auto.from_config(tiny_config(model_type, **changes), attn_implementation=attention)
    with torch.no_grad():  # norms start at 1 and biases at 0, which would hide faults
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model.eval()


def random_samples(lengths=LENGTHS, device="cpu"):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(VOCABULARY, (n,), generator=generator).to(device) for n in lengths]


def flat_batch(samples):
    device = samples[0].device
    lengths = [len(sample) for sample in samples]
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    return {
        "input_ids": torch.cat(samples)[None],
        "position_ids": torch.cat([torch.arange(n, device=device) for n in lengths])[None],
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": max(lengths),
        "max_length_k": max(lengths),
    }


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())
