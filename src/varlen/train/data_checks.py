"""What in the data would spoil a run later, found before the model's weights are loaded."""

import warnings
from collections.abc import Sequence
from typing import Any

from torch import nn

from varlen.data.loader import Loader
from varlen.data.loader.lookahead import require_room
from varlen.data.loader.options import Options
from varlen.data.store import Store
from varlen.data.store.kinds import NO_LOSS
from varlen.data.store.printing import columns_of
from varlen.model.families import ALWAYS_LIMITED
from varlen.model.loading import is_encoder
from varlen.model.parts import text_modules
from varlen.train.auto_classes import CAUSAL_HEAD, LANGUAGE_HEADS, TOKEN_HEAD
from varlen.train.data import Stores, errors_under, fit_length, loader_options
from varlen.train.model import Blueprint
from varlen.train.objective import Objective
from varlen.train.objective.labels import Classification
from varlen.train.patchable import refusal_of, transformer_in
from varlen.train.rules import Rules
from varlen.train.samples import require_generation
from varlen.train.sections import Config

# Those that decide whether a sample fits, and which of its tokens are targets.
_SAMPLE_OPTIONS = ("max_tokens", "batch_size", "max_length", "overlong", "mlm_probability", "seed")
_WITH_TOKEN_TARGETS = (*LANGUAGE_HEADS, TOKEN_HEAD)
_POSITION_TABLES = ("wpe", "position_embeddings", "embed_positions")


def tell_of_unused_columns(stores: Sequence[Store], objective: Objective, rules: Rules) -> None:
    for path, store in {store.path: store for store in stores}.items():  # a split has one twice
        if names := [one.name for one in columns_of(store) if one.name not in objective.columns]:
            rules.say(f"training does not use these columns of {path}: {', '.join(names)}")


def check_data(config: Config, stores: Stores, blueprint: Blueprint | None, rules: Rules) -> None:
    """Without a `blueprint`, as for a registered model, it checks what holds for any model."""
    objective = blueprint.objective if blueprint else None
    masks = objective is not None and objective._masks_tokens
    given = loader_options(config, objective)
    options = {key: given[key] for key in (*_SAMPLE_OPTIONS, "verify") if key in given}
    may_share = not masks and not (blueprint and is_encoder(blueprint.config))
    if may_share and "mlm_probability" not in options and any(s._is_grouped for s in stores.all):
        options["share_prefixes"] = given.get("share_prefixes", True)  # They may fit only so.
    if blueprint is not None and blueprint.config is not None:
        is_language = blueprint.objective.auto_class in LANGUAGE_HEADS
        fitted = {"layout": given.get("layout", "flat" if is_language else "padded")} | options
        fit_length(fitted, blueprint.config)
        options["max_length"] = fitted.get("max_length")
    _check_room(stores, given)
    # In a mixture, a store of ids alone is masked with the token of another.
    lender = [(store, 0.0) for store in stores.sources if store.mask_token_id is not None][:1]
    for store in stores.trained:
        borrows = masks and store.mask_token_id is None
        _check_store(store, "data", options, objective, rules, lender if borrows else ())
    if stores.held_out is not None:
        keys = ("eval_fraction", "eval_files", "eval_store")
        key = next(f"data.{key}" for key in keys if getattr(config.data, key))
        _check_store(stores.held_out, key, options, objective, rules)
    if config.train.samples and blueprint is not None and blueprint.config is not None:
        require_generation(blueprint.objective, stores.all[-1])


def check_positions(model: nn.Module, loaders: list[Loader | None], rules: Rules) -> None:
    """For a model whose table of positions alone shows its limit."""
    transformer = transformer_in(model)
    if transformer is None or (
        transformer.config.model_type in ALWAYS_LIMITED and not refusal_of(model)
    ):
        return
    longest = max(loader._planner.longest for loader in loaders if loader is not None)
    for name, module in text_modules(model):
        is_named_so = name.rpartition(".")[2] in _POSITION_TABLES
        if is_named_so and isinstance(module, nn.Embedding) and len(module.weight) < longest:
            rules.refuse(
                f"data: a sample has {longest:,} tokens, and the model's {name} has only "
                f"{len(module.weight):,} positions. Set data.max_length and data.overlong"
            )


def _check_room(stores: Stores, given: dict[str, Any]) -> None:
    source = [(stores.source, 1.0)] if isinstance(stores.source, Store) else stores.source
    order = {key: given[key] for key in ("shuffle", "shuffle_shards") if key in given}
    with errors_under("data"):
        require_room([store for store, weight in source if weight], Options(batch_size=1, **order))


def _check_store(
    store: Store,
    key: str,
    options: dict[str, Any],
    objective: Objective | None,
    rules: Rules,
    beside: Sequence[tuple[Store, float]] = (),
) -> None:
    source = [(store, 1.0), *beside]
    # The run's own loaders give the warnings.
    with errors_under(key), warnings.catch_warnings(action="ignore"):
        loader = Loader(source, **options, shuffle=False, rank=0, world_size=1, threads=0)
    if isinstance(objective, Classification):
        check_classes(store, key, rules)
    if objective is None or not (store.label_type or objective.auto_class in _WITH_TOKEN_TARGETS):
        return
    if store.label_type and store._label_range[0] > store._label_range[1]:
        cause = f"all its labels are {NO_LOSS}"
    elif store.label_type:
        return
    elif objective.auto_class == CAUSAL_HEAD and not store.num_loss_tokens:
        cause = "none of its tokens carries a loss"
    # As a rule, the first batch has one. A remote store would fetch a shard out of its turn.
    elif store._cache is not None or any(batch.step_loss_tokens for batch in loader):
        return
    elif objective._masks_tokens:
        cause = "none of its tokens gets masked"
    elif loader.overlong_samples:
        cause = f"no token that carries a loss is left after data.overlong={options['overlong']}"
    else:
        cause = "only first tokens carry a loss, and nothing predicts those"
    rules.refuse(f"{key}: {store.path} has no targets: {cause}")


def check_classes(store: Store, key: str, rules: Rules) -> None:
    if (lowest := store._label_range[0]) < 0:
        rules.refuse(
            f"{key}: {store.path} has the label {lowest:g}, and classes are numbered from 0. Leave "
            "such rows out, or prepare them with --label-type class (data.label_type=class)"
        )
