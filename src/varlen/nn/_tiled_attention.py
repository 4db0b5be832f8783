"""Attention in torch's ops, for what no fused CUDA kernel does. It runs on any device.

It takes the CPU kernel's tiles, a batch of them at a time, and keeps no weights for backward. Tiles
of a batch share no rows. Short ones are filled up with a spare row of zeros after the last.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from varlen import _core
from varlen.nn._arguments import wide
from varlen.nn._attention_options import AttentionOptions
from varlen.ragged._lengths import send

_STRIPE_ROWS = 512
_MOST_SCORES = 1 << 25  # of a batch, unless one tile has more


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    lengths: Tensor,
    parents: Tensor | None,
    options: AttentionOptions,
    seed: int,
) -> tuple[Tensor, Tensor]:
    """The output, and the logarithm of each softmax's denominator."""
    rows, heads, dtype = *q.shape[:2], wide(q.dtype)
    output = q.new_zeros((rows + 1, heads, v.shape[2]), dtype=dtype)
    # Finite, so that a row that has seen no key yet gives weights of 0 and not NaN.
    log_sums = q.new_full((rows + 1, heads, 1), torch.finfo(dtype).min, dtype=dtype)
    if sinks is not None:
        log_sums = log_sums.maximum(sinks[:, None])
    with torch.autocast(q.device.type, enabled=False):
        for tiles in _batches(q, k, v, lengths, parents, options, seed):
            logits = tiles.logits()[0]
            before = tiles.of_queries(log_sums)
            after = before.logaddexp(logits.logsumexp(-1, keepdim=True))
            weights = tiles.dropped(logits.sub_(after).exp_()).to(v.dtype)
            sums = tiles.of_queries(output) * (before - after).exp() + weights @ tiles.v
            output[tiles.query_rows] = tiles.by_query(sums)
            log_sums[tiles.query_rows] = tiles.by_query(after)
    return _without_spare_row(output, q.dtype), _without_spare_row(log_sums[..., 0], dtype)


def backward(
    grad: Tensor,
    output: Tensor,
    log_sums: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    lengths: Tensor,
    parents: Tensor | None,
    options: AttentionOptions,
    seed: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q, k, v and the sinks."""
    rows, dtype = len(q), log_sums.dtype
    means = (grad.to(dtype) * output).sum(-1)
    sink_grad = means.new_zeros(q.shape[1])
    if sinks is not None:
        sink_grad -= ((sinks - log_sums).exp() * means).sum(0)
    q_grad, k_grad, v_grad = (x.new_zeros((rows + 1, *x.shape[1:]), dtype=dtype) for x in (q, k, v))
    grad, means, log_sums = map(_with_spare_row, (grad, means[..., None], log_sums[..., None]))
    with torch.autocast(q.device.type, enabled=False):
        for tiles in _batches(q, k, v, lengths, parents, options, seed):
            logits, squashed = tiles.logits()
            weights = logits.sub_(tiles.of_queries(log_sums)).exp_()
            grads = tiles.of_queries(grad)
            slopes = tiles.dropped((grads @ tiles.v.mT).to(dtype)).sub_(tiles.of_queries(means))
            slopes.mul_(weights).mul_(options.scale)
            if squashed is not None:
                slopes.mul_(1 - squashed.square_())
            slopes, weights = slopes.to(q.dtype), tiles.dropped(weights).to(q.dtype)
            q_grad[tiles.query_rows] += tiles.by_query(slopes @ tiles.k)
            k_grad[tiles.key_rows] += (slopes.mT @ tiles.q).transpose(1, 2)
            v_grad[tiles.key_rows] += (weights.mT @ grads).transpose(1, 2)
    q_grad, k_grad, v_grad = (_without_spare_row(x, q.dtype) for x in (q_grad, k_grad, v_grad))
    return q_grad, k_grad, v_grad, sink_grad


def _with_spare_row(tensor: Tensor) -> Tensor:
    return F.pad(tensor, (0, 0, 0, 0, 0, 1))


def _without_spare_row(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor[:-1].to(dtype, copy=True)  # forward mode takes no view as an op's result


class _Tiles:
    """A batch of tiles. Its tensors are `[tile, key head, group × query or key, *]`."""

    def __init__(
        self,
        table: Tensor,
        inputs: tuple[Tensor, ...],
        options: AttentionOptions,
        generator: torch.Generator,
    ) -> None:
        q, k, v = inputs
        self._options, self._key_heads = options, k.shape[1]
        queries = torch.arange(int(table[:, 1].max()), device=q.device)
        keys = torch.arange(int(table[:, 3].max()), device=q.device)
        sent = send(table.flatten().clone(), q.device).view(-1, 5, 1)
        query_begin, query_count, key_begin, key_count, lead = sent.unbind(1)
        real_queries, real_keys = queries < query_count, keys < key_count
        self.query_rows = torch.where(real_queries, query_begin + queries, len(q) - 1)
        self.key_rows = torch.where(real_keys, key_begin + keys, len(q) - 1)
        places = (lead + queries)[:, :, None]  # among the keys; distances would take 8 bytes a pair
        seen = real_queries[:, :, None] & real_keys[:, None, :]
        if options.causal:
            seen &= keys <= places
        if options.window:
            seen &= (keys > places - options.window) & (keys - options.window < places)
        self._hidden = ~seen.repeat(1, q.shape[1] // k.shape[1], 1)[:, None]
        self.q = self.of_queries(q)
        self.k, self.v = k[self.key_rows].transpose(1, 2), v[self.key_rows].transpose(1, 2)
        self._kept = None
        if options.dropout:
            shape = (*self.q.shape[:3], len(keys))
            drawn = torch.rand(shape, generator=generator, dtype=torch.float32, device=q.device)
            self._kept = drawn >= options.dropout

    def of_queries(self, tensor: Tensor) -> Tensor:
        """From `[T + 1, H, *]`."""
        heads = tensor[self.query_rows].transpose(1, 2)
        return heads.reshape(len(heads), self._key_heads, -1, heads.shape[3])

    def by_query(self, tensor: Tensor) -> Tensor:
        """To `[tile, query, H, *]`."""
        count, queries = self.query_rows.shape
        return tensor.reshape(count, -1, queries, tensor.shape[3]).transpose(1, 2)

    def logits(self) -> tuple[Tensor, Tensor | None]:
        """Masked, and with a cap also its tanh."""
        logits = (self.q @ self.k.mT).to(wide(self.q.dtype)).mul_(self._options.scale)
        squashed = None
        if cap := self._options.softcap:
            squashed = logits.div_(cap).tanh_()
            logits = squashed * cap
        return logits.masked_fill_(self._hidden, -torch.inf), squashed

    def dropped(self, weights: Tensor) -> Tensor:
        """In place."""
        rate = self._options.dropout
        if self._kept is None:
            return weights
        return weights.mul_(self._kept).mul_(1 / (1 - rate) if rate < 1 else 0)


def _batches(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor,
    parents: Tensor | None,
    options: AttentionOptions,
    seed: int,
) -> Iterator[_Tiles]:
    if (rows := _core.segments_measure(lengths, parents)[0]) != len(q):
        raise ValueError(f"attention: segments has {rows} rows, but q has {len(q)}")
    inputs = tuple(map(_with_spare_row, (q, k, v)))
    generator = torch.Generator(q.device).manual_seed(seed)
    rounds = _core.TileRounds(lengths, parents, options.causal, options.window, _STRIPE_ROWS)
    while tiles := rounds.next():
        table = torch.tensor(tiles, device="cpu")
        while len(table):
            # The gathered rows take room too, which matters in thin tiles.
            queries, keys = (table[:, column].cummax(0).values for column in (1, 3))
            sizes = q.shape[1] * (queries * keys + (queries + keys) * q.shape[2])
            counts = torch.arange(1, len(table) + 1, device="cpu")
            count = max(1, int((sizes * counts <= _MOST_SCORES).sum()))
            yield _Tiles(table[:count], inputs, options, generator)
            table = table[count:]
