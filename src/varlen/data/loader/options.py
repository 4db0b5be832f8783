"""The loader's options that decide what the batches hold, checked once."""

import dataclasses
import numbers
from typing import Literal, get_args

from varlen import _core
from varlen.data.spelling import argument

Layout = Literal["flat", "padded"]
Overlong = Literal["error", "truncate", "split", "drop"]
Side = Literal["right", "left"]
Exhausted = Literal["repeat", "stop"]

LARGEST = 2**31 - 1


def integer(name: str, value: object, least: float = 1, most: float = LARGEST) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} must be from {least:,} to {most:,}, got {int(value):,}")
    return int(value)


@dataclasses.dataclass(kw_only=True)
class Options:
    max_tokens: int | None = None
    batch_size: int | None = None
    layout: Layout = "flat"
    shuffle: bool = True
    seed: int = 0
    max_length: int | None = None
    overlong: Overlong = "error"
    drop_last: bool = False
    pad_to_multiple_of: int = 8
    padding_side: Side = "right"
    pad_token_id: int | None = None
    bucket: bool | None = None
    balance: bool | None = None
    fixed_shapes: bool = False
    mlm_probability: float | None = None
    exhausted: Exhausted = "repeat"
    share_prefixes: bool = False
    shuffle_shards: int | None = None

    def __post_init__(self) -> None:
        self._check_each()
        if self.max_tokens is None and self.batch_size is None:
            raise ValueError("give max_tokens, batch_size or both")
        if self.max_tokens and self.max_length and self.max_length > self.max_tokens:
            raise ValueError(
                f"{argument('max_length')} is {self.max_length:,}, but a batch holds only "
                f"{argument('max_tokens')}={self.max_tokens:,}"
            )
        if self.padded:
            self._check_padded()
        else:
            self._check_flat()
        if self.share_prefixes and (cause := self._why_not_shared()):
            raise ValueError(f"{argument('share_prefixes', True)} {cause}")
        if self.bucket is None:
            self.bucket = self.padded and self.shuffle and not self.fixed_shapes

    def _check_each(self) -> None:
        for name in ("max_tokens", "batch_size", "max_length", "shuffle_shards"):
            if getattr(self, name) is not None:
                setattr(self, name, integer(name, getattr(self, name)))
        self.pad_to_multiple_of = integer("pad_to_multiple_of", self.pad_to_multiple_of)
        self.seed = integer("seed", self.seed, -(2**63), 2**64 - 1)
        if self.pad_token_id is not None:
            self.pad_token_id = integer("pad_token_id", self.pad_token_id, -LARGEST)
        for name in ("shuffle", "drop_last", "bucket", "balance", "fixed_shapes", "share_prefixes"):
            if (value := getattr(self, name)) not in (True, False, None):
                raise TypeError(f"{name} must be True or False, got {value!r}")
            if value is not None or name not in ("bucket", "balance"):
                setattr(self, name, bool(value))
        kinds = {
            "layout": Layout,
            "overlong": Overlong,
            "padding_side": Side,
            "exhausted": Exhausted,
        }
        for name, kind in kinds.items():
            if (value := getattr(self, name)) not in get_args(kind):
                choices = ", ".join(f'"{choice}"' for choice in get_args(kind))
                raise ValueError(f"{name} must be one of {choices}; got {value!r}")
        if (share := self.mlm_probability) is not None:
            if isinstance(share, bool) or not isinstance(share, numbers.Real):
                raise TypeError(f"mlm_probability must be a number, got {share!r}")
            if not 0 < share <= 1:
                raise ValueError(f"mlm_probability must be above 0 and at most 1, got {share}")
            self.mlm_probability = float(share)

    def _check_padded(self) -> None:
        if self.max_tokens and self.max_tokens < self.pad_to_multiple_of:
            raise ValueError(
                f"max_tokens is {self.max_tokens}, less than one padded row of "
                f"pad_to_multiple_of={self.pad_to_multiple_of}"
            )

    def _check_flat(self) -> None:
        needs = f"needs {argument('layout', 'padded')}"
        if self.bucket:
            raise ValueError(
                f"{argument('bucket', True)} {needs}: a flat batch has no padding to save"
            )
        if self.padding_side == "left":
            raise ValueError(f"{argument('padding_side', 'left')} {needs}")
        if self.fixed_shapes and not self.max_tokens:
            fixed = argument("fixed_shapes", True)
            raise ValueError(f"{fixed} with the flat layout needs {argument('max_tokens')}")

    def _why_not_shared(self) -> str | None:
        if self.padded:
            return f"needs {argument('layout', 'flat')}"
        if self.fixed_shapes:
            fixed = argument("fixed_shapes", True)
            return f"does not go with {fixed}: a batch's tokens would have no bound"
        if self.mlm_probability is not None:
            return "needs a causal model, and mlm_probability is for one that sees both ways"
        return None

    @property
    def limits(self) -> _core.Batching:
        """What decides whether a sample fits a batch."""
        in_order = _core.Packing.in_order
        return _core.Batching(
            self.max_tokens, None, self.padded, self.multiple, in_order, 0, self.share_prefixes
        )

    @property
    def padded(self) -> bool:
        return self.layout == "padded"

    @property
    def keeps_order(self) -> bool:
        """Whether each store is read from its first sample to its last."""
        return not (self.shuffle or self.bucket)

    @property
    def multiple(self) -> int:
        return self.pad_to_multiple_of if self.padded else 1

    @property
    def length_limit(self) -> int:
        """The longest piece: it must fit max_tokens after padding."""
        fits = (self.max_tokens or LARGEST) // self.multiple * self.multiple
        return min(self.max_length or LARGEST, fits)
