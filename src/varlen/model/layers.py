"""Forward passes on varlen's kernels, as mixins over the layers of `transformers`.

Each goes back to the stock forward for whatever it does not cover.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from varlen import activation
from varlen.model.attention import Options, attend
from varlen.model.rms_norm import rms_norm
from varlen.model.rotary import rotate

_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# A result's dtype, and one that the kernels take beside it.
_DTYPE_PAIRS = {(dtype, other) for dtype in _KERNEL_DTYPES for other in (dtype, torch.float32)}


class Layer(nn.Module):
    def __reduce_ex__(self, protocol: Any) -> Any:
        # The class was made at run time, so pickle cannot find it by name.
        made = next(cls for cls in type(self).__mro__ if Layer in cls.__bases__[0].__bases__)
        return _blank, made.__bases__, self.__getstate__()


def mix_in(module: Any, mixin: type) -> None:
    """Gives one module the mixin's forward. Its class keeps its name, and stays a subclass."""
    module.__class__ = _mixed(mixin, module.__class__)


@functools.cache
def _mixed(mixin: type, stock: type) -> Any:
    return type(stock.__name__, (mixin, stock), {"__module__": stock.__module__})


def _blank(mixin: type, stock: type) -> Any:
    return object.__new__(_mixed(mixin, stock))


class RmsNorm(Layer):
    _epsilon: float
    _offset: float
    _within_block: bool
    weight: Tensor

    def forward(self, x: Tensor) -> Any:
        weight = self.weight
        dtype = x.dtype if self._offset else torch.promote_types(x.dtype, weight.dtype)
        if self._within_block and torch.is_autocast_enabled(x.device.type):
            # The layers that read this would each cast it, and each keep their copy.
            dtype = torch.get_autocast_dtype(x.device.type)
        if (dtype, x.dtype) in _DTYPE_PAIRS and (dtype, weight.dtype) in _DTYPE_PAIRS:
            return rms_norm(x, weight, self._epsilon, self._offset, dtype)
        return super().forward(x)


class GatedMlp(Layer):
    def forward(self: Any, x: Tensor) -> Any:
        gate, up, act = self.gate_proj(x), self.up_proj(x), self.act_fn
        if type(act) is activation.SiLU:
            return self.down_proj(activation.swiglu(gate, up))
        if type(act) is activation.GELU:
            return self.down_proj(activation.geglu(gate, up, act.approximate))
        return self.down_proj(act(gate) * up)


class JoinedGatedMlp(Layer):
    """One projection gives both the gate and what it gates."""

    def forward(self: Any, x: Tensor) -> Any:
        act = self.activation_fn
        if type(act) is activation.SiLU:
            return self.down_proj(activation.silu_and_mul(self.gate_up_proj(x)))
        if type(act) is activation.GELU:
            return self.down_proj(activation.gelu_and_mul(self.gate_up_proj(x), act.approximate))
        return super().forward(x)


class LlamaAttention(Layer):
    """On a flat batch, heads stay `[T, heads, D]` from the projections to the attention kernel."""

    _window: int | None
    _softcap: float | None
    _normed_heads: bool

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        cu_seqlens, angles = kwargs.get("cu_seq_lens_q"), kwargs.get("position_embeddings")
        if args or cu_seqlens is None or angles is None or angles[0].dtype not in _KERNEL_DTYPES:
            return super().forward(*args, **kwargs)
        hidden = kwargs["hidden_states"]
        heads = (hidden.shape[1], -1, self.head_dim)
        query, key = self.q_proj(hidden).view(heads), self.k_proj(hidden).view(heads)
        if self._normed_heads:
            query, key = self.q_norm(query), self.k_norm(key)
        cos, sin = angles[0][0], angles[1][0]
        if (query.dtype, cos.dtype) not in _DTYPE_PAIRS:
            cos, sin = cos.float(), sin.float()
        query, key = rotate(query, key, cos, sin, False)
        options = Options(
            causal=kwargs.get("is_causal", self.is_causal),
            scale=self.scaling,
            window=self._window,
            softcap=self._softcap,
            dropout=self.attention_dropout if self.training else 0.0,
        )
        value = self.v_proj(hidden).view(heads)
        output = attend(query, key, value, cu_seqlens, kwargs["max_length_q"], options)
        return self.o_proj(output.reshape(1, heads[0], -1)), None
