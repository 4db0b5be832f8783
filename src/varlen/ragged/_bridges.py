"""Reads other descriptions of a batch: masks, offsets, jagged tensors, choices of sequences."""

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from varlen import _core
from varlen._dispatch import define_op
from varlen.ragged._lengths import Integers, new_integers, on_host, rows_of, unknown_size


def _read_mask(mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    sizes = new_integers(mask.shape[0])
    runs = _core.ragged_mask_runs(mask.bool().cpu().contiguous(), sizes)
    return sizes, runs, torch.arange(1, len(runs), 2, device="cpu")


_mask_runs = define_op(
    "ragged_mask_runs",
    "(Tensor mask) -> (Tensor, Tensor, Tensor)",
    _read_mask,
    fake=lambda mask: tuple(map(new_integers, (mask.shape[0], unknown_size(), unknown_size()))),
)


def read_mask(mask: Tensor, caller: str) -> tuple[Tensor, Tensor, Tensor]:
    """The lengths of a mask `[B, L]`, its runs when read as one line, and which runs are on.

    With the runs as the lengths of a catted batch, unpadding is choosing sequences.
    """
    rows_of(mask, caller)
    if mask.ndim != 2:
        raise ValueError(f"{caller}: the mask must be [B, L], got shape {list(mask.shape)}")
    return _mask_runs(mask.detach())


def read_offsets(offsets: Integers, rows: int, caller: str, name: str) -> Tensor:
    """The lengths, on the host."""
    host = on_host(offsets, caller, name)
    sizes = host.diff()
    if not is_compiling():
        if len(host) == 0 or host[0] != 0 or host[-1] != rows:
            ends = f"{int(host[0])} to {int(host[-1])}" if len(host) else "no entries"
            raise ValueError(f"{caller}: {name} must run from 0 to the {rows} rows, got {ends}")
        if (at := _core.ragged_find_short(sizes, -1)) >= 0:
            found = f"{name}[{at + 1}] is {int(host[at + 1])} after {int(host[at])}"
            raise ValueError(f"{caller}: {name} must never fall, but {found}")
    return sizes


def read_jagged(tensor: Tensor, caller: str) -> tuple[Tensor, Tensor]:
    """The rows, and offsets that cover exactly those. Copies only if the tensor has holes."""
    if not isinstance(tensor, Tensor) or tensor.layout != torch.jagged:
        raise TypeError(f"{caller}: expected a nested tensor of layout torch.jagged")
    if getattr(tensor, "_ragged_idx", 1) != 1:
        raise ValueError(f"{caller}: dimension 1 must be the ragged one, got {list(tensor.shape)}")
    if tensor.lengths() is not None:  # type: ignore[attr-defined]
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return tensor.values(), tensor.offsets()  # type: ignore[attr-defined]


def require_same_sizes(masked: Tensor, sizes: Tensor, caller: str) -> None:
    if masked.shape != sizes.shape:
        found = f"the mask has {masked.shape[0]} rows, but there are {sizes.shape[0]} sequences"
        raise ValueError(f"{caller}: {found}")
    if not is_compiling() and not torch.equal(masked, sizes):
        row = int((masked != sizes).nonzero()[0])
        found = f"row {row} of the mask has {int(masked[row])} tokens"
        raise ValueError(f"{caller}: {found}, but the sequence has {int(sizes[row])}")


def read_choice(indices: Integers | slice, count: int, caller: str) -> Tensor:
    """The numbers of the sequences chosen by numbers, a slice or bools, on the host."""
    if isinstance(indices, slice):
        return on_host(np.arange(count)[indices], caller)
    if not isinstance(indices, Tensor) and not is_compiling():
        array = np.array(indices)
        indices = torch.from_numpy(array) if array.dtype == bool else array
    if isinstance(indices, Tensor) and indices.dtype is torch.bool:
        if indices.shape != (count,):
            raise ValueError(f"{caller}: expected {count} bools, got shape {list(indices.shape)}")
        return indices.cpu().nonzero().flatten()
    return on_host(indices, caller, "indices")
