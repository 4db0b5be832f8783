"""How instances cross between processes: many at once, their bulk in flat arrays.

A chunk is a pickle of the instances' structure, in which tensors, arrays and lists of ids are
places in one buffer, and tokens are runs of one `TokenBlock`. The receiver's tensors are views of
the bytes that it read, so nothing needs shared memory or a file descriptor of its own.
"""

import io
import pickle
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from varlen.instances.fields.text import TextField
from varlen.instances.instance import Instance
from varlen.instances.tokens import PackedIds, PackedTokens, Token, TokenBlock

_HEADER = struct.Struct("QQ")  # the sizes of the buffer and of the block's pickle
_ALIGNMENT = 16

Buffer = Any  # a writable array of bytes


def pack(instances: list[Instance]) -> list[Any]:
    """The chunk, as pieces to be written one after the other."""
    structure = io.BytesIO()
    packer = _Packer(structure)
    packer.dump(instances)
    block = pickle.dumps(TokenBlock(packer.tokens), pickle.HIGHEST_PROTOCOL)
    return [_HEADER.pack(len(packer.flat), len(block)), packer.flat, block, structure.getbuffer()]


def unpack(chunk: Buffer) -> list[Instance]:
    flat_size, block_size = _HEADER.unpack_from(chunk)
    flat, block, structure = np.split(chunk[_HEADER.size :], [flat_size, flat_size + block_size])
    # A copy, or any tensor that the user keeps would keep the two pickles too.
    unpacker = _Unpacker(io.BytesIO(structure.data), _Places(flat.copy(), pickle.loads(block.data)))
    instances: list[Instance] = unpacker.load()
    return instances


class _Places:
    """Makes objects from their places. The pickle calls these methods without a `self`."""

    def __init__(self, flat: Buffer, block: TokenBlock) -> None:
        self._flat, self._block = flat, block

    def tokens(self, start: int, stop: int) -> PackedTokens:
        return PackedTokens(self._block, start, stop)

    def array(self, kind: Any, shape: tuple[int, ...], dtype: str, start: int) -> Any:
        return kind(shape, dtype, self._flat, start)

    def tensor(self, shape: tuple[int, ...], dtype: torch.dtype, start: int, count: int) -> Any:
        return torch.frombuffer(self._flat, dtype=dtype, count=count, offset=start).view(shape)


class _Call:
    """Unpickles as the result of a call."""

    __slots__ = ("_reduced",)

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.flat = bytearray()
        self.tokens: list[Token] = []

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is torch.Tensor and _is_plain(value):
            data = value.contiguous().as_strided([value.numel()], [1]).view(torch.uint8).numpy()
            return _Places.tensor, (tuple(value.shape), value.dtype, self._put(data), value.numel())
        if kind in (np.ndarray, PackedIds) and value.dtype.kind in "biufc" and value.size:
            return _Places.array, (kind, value.shape, value.dtype.str, self._put(value))
        if isinstance(value, TextField) and _pickles_by_default(kind):
            return self._reduce_text(value)
        return NotImplemented

    def _put(self, array: Any) -> int:
        self.flat += bytes(-len(self.flat) % _ALIGNMENT)
        start = len(self.flat)
        self.flat += np.ascontiguousarray(array).data.cast("B")
        return start

    def _reduce_text(self, field: TextField) -> Any:
        slots = object.__getstate__(field)
        attributes, slots = slots if isinstance(slots, tuple) else (slots, {})
        tokens = slots.get("_tokens")
        if type(tokens) is list and set(map(type, tokens)) == {Token}:
            start = len(self.tokens)
            self.tokens += tokens
            slots["_tokens"] = _Call(_Places.tokens, start, len(self.tokens))
        if slots.get("_ids"):
            slots["_ids"] = {
                name: {key: _packed_ids(values) for key, values in lists.items()}
                for name, lists in slots["_ids"].items()
            }
        return _blank, (type(field),), (attributes, slots)


class _Unpacker(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, places: _Places) -> None:
        super().__init__(file)
        self._places = places

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name.startswith("_Places."):
            return getattr(self._places, name.removeprefix("_Places."))
        return super().find_class(module, name)


def _blank(kind: type) -> Any:
    return object.__new__(kind)


def _pickles_by_default(kind: type) -> bool:
    hooks = "__getstate__", "__reduce__", "__reduce_ex__"
    return all(getattr(kind, hook) is getattr(object, hook) for hook in hooks)


def _is_plain(tensor: torch.Tensor) -> bool:
    special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested
    lazy = tensor.is_conj() or tensor.is_neg()
    dense = tensor.is_cpu and tensor.layout == torch.strided
    return dense and not special and not lazy and tensor.numel() > 0


def _packed_ids(values: Any) -> Any:
    if type(values) is list and values and type(values[0]) in (int, bool):
        array = np.array(values)
        if array.dtype in (np.int64, np.bool_):
            return array.view(PackedIds)
    return values
