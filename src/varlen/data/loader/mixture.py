"""The stores behind a loader, and how much of each an epoch takes."""

import math
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from varlen import _core
from varlen.data.loader.options import Options, integer
from varlen.data.spelling import argument
from varlen.data.store import Store
from varlen.data.store.rows import is_dataset

StoreLike = Store | str | os.PathLike[str] | Sequence[Mapping[str, Any]]
Source = StoreLike | Sequence[tuple[StoreLike, float]]
Weighted = list[tuple[Store, Fraction]]


@dataclass
class Part:
    """One store, after the overlong policy."""

    store: Store
    share: Fraction
    tokens: int
    pieces: int
    overlong: int
    draws: int = 0  # Samples an epoch.


class Mixture:
    def __init__(
        self, weighted: Weighted, options: Options, verify: bool = False, known: Sequence[Part] = ()
    ) -> None:
        """`known` has these stores' parts at other weights, which saves measuring them again."""
        measured = {k: part for k, part in enumerate(known) if part.share}
        for k, (store, weight) in enumerate(weighted):
            if verify and weight and k not in measured:
                store._checks.require_all()
        total = sum(weight for _, weight in weighted)
        self.parts = [
            replace(measured[k], share=weight / total)
            if weight and k in measured
            else _measure(store, weight / total, options)
            for k, (store, weight) in enumerate(weighted)
        ]
        self.stores = [part.store for part in self.parts]
        require_mixable(self.stores)

        self._repeats = options.exhausted == "repeat"
        for part, draws in zip(self.parts, self.draws_for(map(len, self.stores)), strict=True):
            part.draws = draws
        self.draws = sum(part.draws for part in self.parts)
        if self.draws > 2**60:
            repeating = argument("exhausted", "repeat")
            raise ValueError(f"the weights are too uneven for {repeating}: no epoch could end")
        passes = [
            (Fraction(part.draws, len(part.store)), part) for part in self.parts if part.share
        ]
        # Exact for one store, and expected values for a mixture.
        self.tokens = math.ceil(sum(times * part.tokens for times, part in passes))
        self.pieces = math.ceil(sum(times * part.pieces for times, part in passes))
        self.longest = max(store.longest for store in self.stores)

    def draws_for(self, owed: Iterable[int]) -> list[int]:
        """Each store's draws until all have given the samples that they owe, or the first has."""
        tokens = (max if self._repeats else min)(
            Fraction(samples * part.tokens, len(part.store)) / part.share
            for part, samples in zip(self.parts, owed, strict=True)
            if part.share
        )
        return [
            math.ceil(len(part.store) * tokens * part.share / part.tokens) if part.share else 0
            for part in self.parts
        ]

    def common_prefix(self) -> int:
        """How many tokens all sequences that are drawn begin with."""
        prefixes = [part.store._common_prefix for part in self.parts if part.share]
        shortest = min(map(len, prefixes))
        differs = np.any([each[:shortest] != prefixes[0][:shortest] for each in prefixes], axis=0)
        return int(np.append(differs, True).argmax())

    def first_known(self, attribute: str) -> int | None:
        known = (getattr(store, attribute) for store in self.stores)
        return next((value for value in known if value is not None), None)


def phases_of(source: Source, schedule: Any, options: Options, verify: bool) -> dict[int, Mixture]:
    """The mixtures, by the number of steps after which each takes over, from 0 up."""
    last = Mixture(_weighted_stores(source), options, verify)
    phases = {0: last}
    if not isinstance(schedule, list | tuple | None):
        raise TypeError(f"weight_schedule must be a list of (step, weights), got {schedule!r}")
    for index, entry in enumerate(schedule or ()):
        name = f"weight_schedule[{index}]"
        is_pair = isinstance(entry, list | tuple) and len(entry) == 2
        if not is_pair or not isinstance(entry[1], list | tuple):
            raise TypeError(f"{name} must be (step, weights), got {entry!r}")
        step = integer(f"the step of {name}", entry[0], next(reversed(phases)) + 1, 2**62)
        if len(entry[1]) != len(last.stores):
            raise ValueError(
                f"{name} needs a weight for each store, {len(last.stores)} in all, got {entry[1]!r}"
            )
        weights = [_weight(f"a weight of {name}", weight) for weight in entry[1]]
        if not any(weights):
            raise ValueError(f"{name} needs a weight above 0")
        weighted = list(zip(last.stores, weights, strict=True))
        last = phases[step] = Mixture(weighted, options, verify, last.parts)
    return phases


def _weighted_stores(source: Any) -> Weighted:
    if isinstance(source, Store | str | os.PathLike) or _are_rows(source):
        return [(_open(source), Fraction(1))]
    if not isinstance(source, list | tuple):
        raise TypeError(
            "source must be a Store, its path, a list or Dataset of rows with input_ids, or a list "
            f"of (store, weight); got {type(source).__name__}. varlen.prepare makes a store of "
            "files and tables"
        )
    weighted = []
    for index, entry in enumerate(source):
        if not isinstance(entry, list | tuple) or len(entry) != 2:
            raise TypeError(f"source[{index}] must be (store, weight), got {entry!r}")
        weight = _weight(f"the weight of source[{index}]", entry[1])
        weighted.append((_open(entry[0]), weight))
    if not any(weight for _, weight in weighted):
        raise ValueError("a mixture needs a store with a weight above 0")
    return weighted


def _weight(name: str, weight: object) -> Fraction:
    if isinstance(weight, bool) or not isinstance(weight, numbers.Real):
        raise TypeError(f"{name} must be a number, got {weight!r}")
    if not 0 <= float(weight) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {weight}")
    # By its decimal, so that 0.7 and 0.3 are the same mixture as 7 and 3.
    return Fraction(repr(float(weight)))


def _are_rows(source: object) -> bool:
    is_list = isinstance(source, list | tuple) and any(isinstance(r, Mapping) for r in source[:1])
    return is_list or is_dataset(source)


def _open(samples: Any) -> Store:
    if isinstance(samples, Store):
        return samples
    return Store.from_rows(samples) if _are_rows(samples) else Store(samples)


def overlong_advice(*policies: str) -> str:
    limits = f"{argument('max_length')} and {argument('max_tokens')}"
    return f"Raise {limits}, or choose {argument('overlong', *policies)}"


def _measure(store: Store, share: Fraction, options: Options) -> Part:
    limit = options.length_limit
    part = Part(store, share, store.num_tokens, len(store), overlong=0)
    if store._is_grouped and share:
        _measure_groups(part, options)
    elif store.longest > limit and share:
        lengths, counts = store.length_counts()
        lengths, counts = lengths[lengths > limit], counts[lengths > limit]
        part.overlong = int(counts.sum())
        if options.overlong == "error":
            raise ValueError(
                f"{part.overlong:,} of the {len(store):,} samples in {store.path} "
                f"{'is' if part.overlong == 1 else 'are'} longer than {limit:,} tokens (the "
                f"longest has {store.longest:,}). {overlong_advice('truncate', 'split', 'drop')}"
            )
        if options.overlong == "split":
            part.pieces += int((lengths - 1) // limit @ counts)
        elif options.overlong == "truncate":
            part.tokens -= int((lengths - limit) @ counts)
        else:
            part.tokens -= int(lengths @ counts)
            part.pieces -= part.overlong
    if share and not part.tokens:
        why = f": all its samples are longer than {limit:,} tokens" if part.overlong else ""
        raise ValueError(f"{store.path} has nothing to load{why}")
    return part


def _measure_groups(part: Part, options: Options) -> None:
    store, limit = part.store, options.length_limit
    if options.overlong == "split" or options.fixed_shapes:
        given = ("fixed_shapes", True) if options.fixed_shapes else ("overlong", "split")
        raise ValueError(
            f"{argument(*given)} needs samples of one sequence, and {store.path} has several"
        )
    totals = _core.total_groups(store._native, options.limits, limit)
    part.overlong = totals.overlong
    if part.overlong and options.overlong == "error":
        together = f", or they are together over max_tokens={options.max_tokens or 0:,}"
        raise ValueError(
            f"{part.overlong:,} of the {len(store):,} samples in {store.path} "
            f"{'is' if part.overlong == 1 else 'are'} too long: a sequence is over {limit:,} "
            f"tokens{together * bool(options.max_tokens)}. {overlong_advice('truncate', 'drop')}"
        )
    if totals.unfit and options.overlong == "truncate":
        raise ValueError(
            f"{totals.unfit:,} of the {len(store):,} samples in {store.path} have too many "
            f"sequences for max_tokens={options.max_tokens}, however short they are cut"
        )
    part.tokens -= totals.overlong_tokens
    if options.overlong == "truncate":
        part.tokens += totals.kept_tokens
    else:
        part.pieces -= part.overlong


def require_mixable(stores: list[Store]) -> None:
    known = [store for store in stores if store.tokenizer_fingerprint]
    for store in known:
        if store.tokenizer_fingerprint != known[0].tokenizer_fingerprint:
            raise ValueError(
                f"cannot mix stores of different tokenizers: {known[0].path} was made with "
                f"{known[0].tokenizer_name}, and {store.path} with {store.tokenizer_name}"
            )
    for store in stores:
        for what, describe in (("labels", _labels), ("columns", _columns)):
            if describe(store) != describe(stores[0]):
                raise ValueError(
                    f"cannot mix stores with different {what}: {stores[0].path} has "
                    f"{describe(stores[0])}, and {store.path} has {describe(store)}"
                )


def _labels(store: Store) -> str:
    kinds = {"tags": "tags", "multi_label": "lists of classes", "matches": "no labels"}
    if store.kind in kinds:
        return kinds[store.kind] + (f" among {list(store.classes)}" if store.classes else "")
    if store.classes:
        return f"the classes {list(store.classes)}"
    return f"one {store.label_type} a sample" if store.label_type else "a label for each token"


def _columns(store: Store) -> str:
    objects = sorted(f'"{name}"' for name in store._objects)
    return ", ".join([*map(str, store._columns), *objects]) or "none"
