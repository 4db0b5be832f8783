"""Finds the layers of a model that we have kernels for, and swaps those in."""

from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import GradientCheckpointingLayer

from varlen import activation
from varlen.model import layers
from varlen.model.families import Family

_TORCH_ACTIVATIONS = {
    getattr(nn, name): getattr(activation, name)
    for name in (
        *("ReLU", "LeakyReLU", "PReLU", "ELU", "SELU", "GELU", "SiLU", "Mish", "Softplus"),
        *("Sigmoid", "Tanh", "Hardswish", "Hardsigmoid", "Hardtanh"),
    )
}
_TRANSFORMERS_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "SiLUActivation": activation.SiLU,
    "GELUActivation": activation.GELU,
    "MishActivation": activation.Mish,
    **dict.fromkeys(
        ("GELUTanh", "NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation"),
        lambda: activation.GELU("tanh"),
    ),
}


def fuse(model: Any, family: Family) -> None:
    """Changes stock layers only: a user's subclass, or a layer already changed, is left alone."""
    blocks = [block for block in model.modules() if isinstance(block, GradientCheckpointingLayer)]
    within_blocks = {module for block in blocks for module in block.modules()}
    for module in list(model.modules()):
        _swap_activations(module)
        if not _is_stock(module) or isinstance(module, layers.Layer):
            continue
        name, children = type(module).__name__, set(module._modules)
        if name.endswith("RMSNorm") and family.norm_offset is not None:
            _fuse_norm(module, family.norm_offset, module in within_blocks)
        elif name.endswith("Attention") and family.llama_attention:
            _fuse_attention(module)
        elif children == {"gate_proj", "up_proj", "down_proj", "act_fn"}:
            layers.mix_in(module, layers.GatedMlp)
        elif children == {"gate_up_proj", "down_proj", "activation_fn"}:
            layers.mix_in(module, layers.JoinedGatedMlp)


def _is_stock(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.")


def _swap_activations(parent: nn.Module) -> None:
    for name, child in list(parent.named_children()):
        if type(child) in _TORCH_ACTIVATIONS:
            child.__class__ = _TORCH_ACTIVATIONS[type(child)]  # ours add a forward and no state
        elif _is_stock(child) and (make := _TRANSFORMERS_ACTIVATIONS.get(type(child).__name__)):
            setattr(parent, name, make().train(child.training))


def _fuse_norm(norm: Any, offset: float, within_block: bool) -> None:
    norm._epsilon = float(norm.eps if hasattr(norm, "eps") else norm.variance_epsilon)
    norm._offset = offset
    norm._within_block = within_block
    layers.mix_in(norm, layers.RmsNorm)


def _fuse_attention(attention: Any) -> None:
    config = attention.config
    # As the stock layers do: a setting that a family does not read is ignored.
    shared_window = config.sliding_window if config.model_type in ("mistral", "mixtral") else None
    attention._window = getattr(attention, "sliding_window", shared_window)
    attention._softcap = config.attn_logit_softcapping if config.model_type == "gemma2" else None
    attention._normed_heads = hasattr(attention, "q_norm")
    layers.mix_in(attention, layers.LlamaAttention)
