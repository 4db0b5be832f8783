"""The `data` section: its stores, prepared where files are given, and their loaders."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from varlen.config.checking import Keys
from varlen.data.loader import Loader
from varlen.data.loader.mixture import require_mixable
from varlen.data.prepare import prepare
from varlen.data.remote import Remote, is_url
from varlen.data.spelling import options_as_keys
from varlen.data.store import Store
from varlen.data.store.subset import split
from varlen.model.families import ALWAYS_LIMITED, FAMILIES
from varlen.model.flat_inputs import length_limit
from varlen.model.loading import is_encoder
from varlen.train.auto_classes import LANGUAGE_HEADS, POOLING_HEADS
from varlen.train.objective import Objective
from varlen.train.patchable import refusal_of, transformer_in, why_called_whole
from varlen.train.registries import models
from varlen.train.sections import Config
from varlen.train.sharing import shares_prefixes
from varlen.train.world import World

LOADER_KEYS = Keys.of(Loader, skip=1).without("rank", "world_size", "device", "change_course")
PREPARE_KEYS = Keys(Keys.of(prepare, skip=2).hints)

_DEFAULT_MAX_TOKENS = 4096
DEFAULT_MLM_PROBABILITY = 0.15
_ONLY_PADDED = {"bucket": True, "padding_side": "left", "fixed_shapes": True}


# Called as `make(key, path, options)`, it returns the store at `path` of the files in `data.key`.
# A `path` that is a string is a URL.
MakeStore = Callable[[str, Path | str, dict[str, Any]], Store]


@dataclass(frozen=True)
class Stores:
    source: Store | list[tuple[Store, float]]
    held_out: Store | None
    scheduled: frozenset[int] = frozenset()  # those of a mixture that get a weight at some step

    @classmethod
    def open(cls, config: Config, make: MakeStore) -> "Stores":
        data = config.data
        options = _pick(config, PREPARE_KEYS)
        if data.store is None:
            # `final/` will be given what its tokenizer makes of a text, and no token more.
            options.setdefault("eos", None)
        if config.model.name not in models and "tokens" not in options:
            options.setdefault("tokenizer", config.model.name)

        def store_of(key: str, path: str | None, role: str) -> Store:
            if not getattr(data, key):
                return Store(str(path))
            # The run's own copy is only ever derived from the files.
            given = options if path else {"overwrite": True} | options
            with options_as_keys("data"):
                return make(key, _place_of_store(path, config.train.out, role), given)

        source: Store | list[tuple[Store, float]]
        if isinstance(data.store, list):
            source = [(Store(path), weight) for path, weight in data.store]
        else:
            source = store_of("files", data.store, "train")
        held_out, first = None, cls(source, None).first
        if data.eval_store or data.eval_files:
            if first.label_type or first.num_labels:  # so that a class has the same number in both
                options["classes"] = first
            if first.label_type and first._ends_in_eos and options.get("eos", True) is None:
                options["eos"] = True  # A run that began under the former rules may have one.
            held_out = store_of("eval_files", data.eval_store, "eval")
        later = (weights for _, weights in data.options.get("weight_schedule") or ())
        scheduled = frozenset(k for weights in later for k, weight in enumerate(weights) if weight)
        stores = cls(source, held_out, scheduled)
        for store in stores.all[1:]:
            _require_alike(first, store)
        return stores if data.eval_fraction is None else stores._split(config, data.eval_fraction)

    def _split(self, config: Config, fraction: float) -> "Stores":
        """A store without weight stays whole, and gives nothing to the held-out data."""
        options = loader_options(config, None)
        with errors_under("data"):
            require_mixable(self.sources)
            for store in self.trained if options.get("verify", True) else ():
                store._checks.require_all()
        with errors_under("data.eval_fraction"):
            left, held_out = split(self.trained, fraction, options["seed"])
        if isinstance(self.source, Store):
            return Stores(left[0], held_out)
        source = [
            (left.pop(0) if weight or k in self.scheduled else store, weight)
            for k, (store, weight) in enumerate(self.source)
        ]
        return Stores(source, held_out, self.scheduled)

    @property
    def sources(self) -> list[Store]:
        return [self.source] if isinstance(self.source, Store) else [s for s, _ in self.source]

    @property
    def all(self) -> list[Store]:
        return self.sources if self.held_out is None else [*self.sources, self.held_out]

    @property
    def trained(self) -> list[Store]:
        if isinstance(self.source, Store):
            return [self.source]
        return [store for k, (store, w) in enumerate(self.source) if w or k in self.scheduled]

    @property
    def first(self) -> Store:
        return self.all[0]


@contextlib.contextmanager
def errors_under(key: str) -> Iterator[None]:
    """The loader's errors begin with `key`, and name its options as the config does."""
    try:
        with options_as_keys("data"):
            yield
    except ValueError as error:
        is_named = str(error).startswith(f"{key}.")
        raise ValueError(str(error) if is_named else f"{key}: {error}") from error


def _place_of_store(given: str | None, out: str, role: str) -> Path | str:
    if not given and is_url(out):
        return (Remote(out) / "data" / f"{role}.store").url
    if is_url(given):
        return given
    return Path(os.path.expanduser(given or Path(out, "data", f"{role}.store")))  # noqa: PTH111


def _pick(config: Config, keys: Keys) -> dict[str, Any]:
    return {key: value for key, value in config.data.options.items() if key in keys.hints}


def _require_alike(first: Store, other: Store) -> None:
    fingerprints = {first.tokenizer_fingerprint, other.tokenizer_fingerprint} - {None}
    if len(fingerprints) > 1:
        cause = f"tokenizers ({first.tokenizer_name} and {other.tokenizer_name})"
    elif first.label_type != other.label_type:
        cause = f"labels ({first.label_type or 'tokens'} and {other.label_type or 'tokens'})"
    elif first.classes != other.classes:
        cause = f"classes ({first.classes} and {other.classes})"
    else:
        return
    raise ValueError(f"data: {first.path} and {other.path} have different {cause}")


def loader_options(config: Config, objective: Objective | None) -> dict[str, Any]:
    """Those given, with the defaults that need no weights."""
    options = _pick(config, LOADER_KEYS)
    options.setdefault("seed", config.train.seed)
    if options.get("batch_size") is None:
        options.setdefault("max_tokens", _DEFAULT_MAX_TOKENS)
    if objective is None:
        return options
    if objective._masks_tokens:
        options["mlm_probability"] = options.get("mlm_probability") or DEFAULT_MLM_PROBABILITY
    elif options.get("mlm_probability"):
        raise ValueError(
            f"data.mlm_probability: this is for masked_lm, but the objective is {objective._name}"
        )
    if options.get("overlong") == "split" and objective.needs_reference:
        raise ValueError(f"data.overlong: {objective._name} compares whole sequences, not pieces")
    if own := objective._length_options():
        own["max_length"] = min(own["max_length"], options.get("max_tokens") or own["max_length"])
    return own | options


def make_loaders(
    config: Config,
    stores: Stores,
    model: nn.Module,
    objective: Objective,
    world: World,
    per_step: int,
    began_with: Mapping[str, Any] | None,
) -> tuple[Loader, Loader | None]:
    """The training loader and the held-out one, with defaults that suit the model and objective.

    `began_with` has the loader's options in a run that is under way.
    """
    options = loader_options(config, objective)
    options["batches_per_step"] = per_step
    if began_with is not None:
        options.setdefault("layout", began_with["layout"])
        options.setdefault("share_prefixes", began_with.get("share_prefixes", False))
    if objective.auto_class not in LANGUAGE_HEADS and _only_padding_fits(options, model, stores):
        options.setdefault("layout", "padded")
    fit_to_model(options, model, objective)
    options |= {"rank": world.rank, "world_size": world.size, "device": world.device}
    with errors_under("data"):
        options["share_prefixes"] = shares_prefixes(
            stores.source, model, objective, options, config.train.cuda_graphs
        )
        loader = Loader(stores.source, **options, change_course=config.train.change_course)
        if options.get("drop_last") and not loader.steps_per_epoch:
            raise ValueError("with drop_last, an epoch has no steps")
        if stores.held_out is None:
            return loader, None
        options.update(shuffle=False, drop_last=False, weight_schedule=None)
        return loader, Loader(stores.held_out, **options)


def fit_to_model(options: dict[str, Any], model: nn.Module, objective: Objective) -> None:
    transformer, head = transformer_in(model), objective.auto_class
    if head in LANGUAGE_HEADS:
        is_flat = transformer is not None
    else:
        cause = why_called_whole(model)
        is_flat = not cause and all(options.get(key) != one for key, one in _ONLY_PADDED.items())
        if cause and transformer and head in POOLING_HEADS and options.get("layout") == "flat":
            raise ValueError(f"data.layout: this classifier needs padded batches, since {cause}")
    options.setdefault("layout", "flat" if is_flat else "padded")
    if transformer is None:
        return
    _fit_padding(options, transformer.config, head)
    if refusal := refusal_of(model):
        if options["layout"] == "flat":
            raise ValueError(f"{refusal}. With data.layout=padded it trains unpatched")
        return
    fit_length(options, transformer.config)


def _only_padding_fits(options: dict[str, Any], model: nn.Module, stores: Stores) -> bool:
    """Some models take longer samples in a padded batch than in a flat one."""
    config = getattr(transformer_in(model), "config", None)
    if config is None or config.model_type in ALWAYS_LIMITED or refusal_of(model):
        return False
    longest = options.get("max_length") or max(store.longest for store in stores.all)
    return longest > (length_limit(config)[0] or longest)


def fit_length(options: dict[str, Any], config: Any) -> None:
    """Keeps `max_length` within what a model with this transformers config takes."""
    limited = ALWAYS_LIMITED if options.get("layout") == "padded" else FAMILIES
    limit, cause = length_limit(config) if config.model_type in limited else (None, "")
    if limit is None:
        return
    if options.get("max_length") is None:
        options["max_length"] = min(limit, options.get("max_tokens") or limit)
    elif options["max_length"] > limit:
        raise ValueError(f"data.max_length: this model takes {limit} at most, since {cause}")


def _fit_padding(options: dict[str, Any], config: Any, head: str) -> None:
    if head in POOLING_HEADS:  # a decoder finds a sample's last token by this id
        own = config.get_text_config().pad_token_id
        if options.setdefault("pad_token_id", own) != own:
            raise ValueError(
                f"data.pad_token_id: the model takes {own} for padding. "
                "Set model.config.pad_token_id, which the loader follows"
            )
    family = FAMILIES.get(config.model_type)
    counts_from_left = is_encoder(config) or (family is not None and family.learned_positions)
    if counts_from_left and options["layout"] == "padded" and options.get("padding_side") == "left":
        raise ValueError(
            f"data.padding_side: {config.model_type} needs each sample at the start of its row, "
            "so it trains with padding on the right"
        )
