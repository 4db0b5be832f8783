"""The `data` section: its stores, prepared where files are given, and their loaders."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from varlen.config.checking import Keys
from varlen.data.loader import Loader
from varlen.data.prepare import prepare
from varlen.data.prepare.spelling import options_as_keys
from varlen.data.store import Store
from varlen.model.families import FAMILIES
from varlen.model.flat_inputs import length_limit
from varlen.train.objective import LANGUAGE_TASKS, is_encoder, refusal_of, transformer_in
from varlen.train.registries import models
from varlen.train.sections import Config, Task
from varlen.train.world import World

LOADER_KEYS = Keys.of(Loader, skip=1).without("rank", "world_size", "device")
PREPARE_KEYS = Keys(Keys.of(prepare, skip=2).hints)

_DEFAULT_MAX_TOKENS = 4096
_DEFAULT_MLM_PROBABILITY = 0.15


@dataclass(frozen=True)
class Stores:
    source: Store | list[tuple[Store, float]]
    held_out: Store | None

    @classmethod
    def open(cls, config: Config) -> "Stores":
        """All ranks call this, and share the work of preparing."""
        data = config.data
        options = _pick(config, PREPARE_KEYS)
        if "label" in options and data.store is None:
            # `final/` will be given what its tokenizer makes of a text, and no token more.
            options.setdefault("eos", False)
        source: Store | list[tuple[Store, float]]
        if isinstance(data.store, list):
            source = [(Store(path), weight) for path, weight in data.store]
        else:
            source = _open(config, data.store, data.files, "train", options)
        held_out, first = None, cls(source, None).first
        if data.eval_store or data.eval_files:
            if first.label_type is not None:  # so that a class has the same number in both
                options["classes"] = first
            held_out = _open(config, data.eval_store, data.eval_files, "eval", options)
        stores = cls(source, held_out)
        for store in stores.all[1:]:
            _require_alike(first, store)
        return stores

    @property
    def all(self) -> list[Store]:
        trained = [self.source] if isinstance(self.source, Store) else [s for s, _ in self.source]
        return trained if self.held_out is None else [*trained, self.held_out]

    @property
    def first(self) -> Store:
        return self.all[0]


def _open(config: Config, path: str | None, files: Any, role: str, given: dict[str, Any]) -> Store:
    if not files:
        return Store(str(path))
    options = dict(given)
    if config.model.name not in models and "tokens" not in options:
        options.setdefault("tokenizer", config.model.name)
    if path is None:  # the run's own copy, which is only ever derived from the files
        path = str(Path(config.train.out, "data", f"{role}.store"))
        options.setdefault("overwrite", True)
    with options_as_keys("data"):
        return prepare(files, path, **options)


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


def make_loaders(
    config: Config, stores: Stores, model: nn.Module, task: Task, world: World, per_step: int
) -> tuple[Loader, Loader | None]:
    """The training loader and the held-out one, with defaults that suit the model and task."""
    options = _pick(config, LOADER_KEYS)
    options["batches_per_step"] = per_step
    options.setdefault("seed", config.train.seed)
    if options.get("batch_size") is None:
        options.setdefault("max_tokens", _DEFAULT_MAX_TOKENS)
    if task == "masked_lm":
        options["mlm_probability"] = options.get("mlm_probability") or _DEFAULT_MLM_PROBABILITY
    elif options.get("mlm_probability"):
        raise ValueError(f"data.mlm_probability: this is for masked_lm, but the task is {task}")
    _fit_to_model(options, model, task)
    options |= {"rank": world.rank, "world_size": world.size, "device": world.device}
    try:
        loader = Loader(stores.source, **options)
        if stores.held_out is None:
            return loader, None
        options.update(shuffle=False, drop_last=False)
        return loader, Loader(stores.held_out, **options)
    except ValueError as error:
        raise ValueError(f"data: {error}") from error


def _fit_to_model(options: dict[str, Any], model: nn.Module, task: Task) -> None:
    transformer = transformer_in(model)
    flat_by_default = transformer is not None and task in LANGUAGE_TASKS
    options.setdefault("layout", "flat" if flat_by_default else "padded")
    if transformer is None:
        return
    _fit_padding(options, transformer.config, task)
    if refusal := refusal_of(model):
        if options["layout"] == "flat":
            raise ValueError(f"{refusal}. With data.layout=padded it trains unpatched")
        return
    limit, cause = length_limit(transformer.config)
    if limit is None:
        return
    if options.get("max_length") is None:
        options["max_length"] = min(limit, options.get("max_tokens") or limit)
    elif options["max_length"] > limit:
        raise ValueError(f"data.max_length: this model takes {limit} at most, since {cause}")


def _fit_padding(options: dict[str, Any], config: Any, task: Task) -> None:
    if task not in LANGUAGE_TASKS:  # a decoder finds a sample's last token by this id
        own = config.pad_token_id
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
