"""Puts a batch of any structure on a device, in one copy."""

import copy
import operator
from collections import UserDict
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from varlen.data.loader.transfer import Transfer


def place(batch: Any, transfer: Transfer) -> Any:
    """`batch` with all tensors moved. Metadata belongs to the instances, and is never altered."""
    travelling: list[torch.Tensor] = []

    def travels(tensor: torch.Tensor) -> bool:
        plain = tensor.is_cpu and tensor.layout == torch.strided and not tensor.requires_grad
        return plain and transfer.device.type != "cpu"

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if travels(tensor):
            travelling.append(tensor)
        return tensor

    _map_tensors(note, batch)
    arrived = iter(transfer.send(travelling) if travelling else ())
    return _map_tensors(lambda t: next(arrived) if travels(t) else t.to(transfer.device), batch)


def _map_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Copies only the containers in which something changes."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if not isinstance(value, dict | list | tuple | UserDict):
        return value
    if isinstance(value, PackedSequence):  # its batch_sizes must stay on the CPU
        data, *orders = _map_tensors(change, [value.data, *value[2:]])
        return PackedSequence(data, value.batch_sizes, *orders)
    old = value if isinstance(value, list | tuple) else list(value.values())
    new = [_map_tensors(change, item) for item in old]
    if all(map(operator.is_, old, new)):
        return value
    if isinstance(value, dict | UserDict):
        twin = copy.copy(value)
        twin.update(zip(value, new, strict=True))
        return twin
    return getattr(value, "_make", type(value))(new)
