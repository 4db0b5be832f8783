"""From a config to its stores, its objective and its model, with the quick checks first."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from torch import nn

from varlen.data.prepare.training_format import FORMAT_OPTIONS
from varlen.model.flat_inputs import length_limit
from varlen.train.added_tokens import AddedTokens, tokenizer_with
from varlen.train.architecture import Architecture
from varlen.train.auto_classes import LABELLED_HEADS, LANGUAGE_HEADS
from varlen.train.base_weights import BaseWeights
from varlen.train.checkpoint import Checkpoint
from varlen.train.choosing import ObjectiveRequest
from varlen.train.data import MakeStore, Stores, fit_length, loader_options
from varlen.train.data_checks import check_data, tell_of_unused_columns
from varlen.train.description import Description
from varlen.train.display import Display
from varlen.train.export import SaveRest
from varlen.train.heads import class_names
from varlen.train.model import Blueprint, build_model, plan_model
from varlen.train.objective import Objective
from varlen.train.patchable import refusal_of, takes_token_types, transformer_in
from varlen.train.placed import PlacedModel, dtype_name_of
from varlen.train.registries import models
from varlen.train.rules import Rules
from varlen.train.saved_adapter import absolute
from varlen.train.sections import Config
from varlen.train.start import Start
from varlen.train.tuning import listed
from varlen.train.vocabulary import check_vocabulary, end_token_warning, source_of_weights
from varlen.train.world import World

_BATCHING = ("max_length", "overlong", "mlm_probability", "seed")


@dataclass(frozen=True)
class Assembly:
    config: Config
    stores: Stores
    model: nn.Module  # on the host, with the weights that the run began with
    objective: Objective
    rules: Rules
    save_tokenizer: SaveRest
    tokens: AddedTokens | None

    def brief(self, placed: PlacedModel) -> None:
        """Tells the placed model what its data means."""
        config = getattr(transformer_in(self.model), "config", None)
        if self.objective.auto_class in LABELLED_HEADS:
            placed.scorer.classes = class_names(config, self.stores.first.classes)
        placed.scorer._takes_token_types = self.rules.are_former or takes_token_types(self.model)

    def save_rest(self, folder: Path) -> None:
        """All of `final/` but the model itself."""
        self.save_tokenizer(folder)
        options = loader_options(self.config, self.objective)
        self._description(options).save(folder)
        if (transformer := transformer_in(self.model)) is None:
            return
        config = transformer.config
        if self.objective.auto_class not in LANGUAGE_HEADS:
            _name_padding_token(folder, getattr(config.get_text_config(), "pad_token_id", None))
        longest = options.get("max_length") or length_limit(config)[0]
        self.objective._save(folder, config, longest)

    def _adapted_config(self) -> dict[str, Any]:
        transformer = transformer_in(self.model)
        if transformer is None or not hasattr(self.model, "peft_config"):
            return {}
        settings = json.loads(transformer.config.to_json_string())
        settings.pop("dtype", None)
        return dict(settings, architectures=[type(transformer).__name__])

    def _description(self, options: dict[str, Any]) -> Description:
        config, first = self.config, self.stores.first
        reading = dict(first._manifest["source"].get("reading", {})) if first._manifest else {}
        if not reading and config.data.files:
            given = config.data.options
            reading = {"separator": ""} | {
                key: given[key] for key in FORMAT_OPTIONS if key in given
            }
        batching = {key: options[key] for key in _BATCHING if key in options}
        if options.get("overlong", "error") != "error" and options.get("max_tokens"):
            transformer = transformer_in(self.model)
            fitted = {"max_tokens": options["max_tokens"], "layout": "padded"} | batching
            if transformer is not None:
                fit_length(fitted, transformer.config)
            batching["max_length"] = fitted.get("max_length") or options["max_tokens"]
        start = source_of_weights(config.model, self.model)
        if first.tokenizer_name and not first._turn_end_token_ids:
            reading["eos"] = first._ends_in_eos
        return Description(
            self.objective._name,
            dict(config.objective.options),
            list(first.classes) if first.classes else None,
            self._adapted_config(),
            BaseWeights.of(self.model).record,
            [[at, *each] for at, each in self.tokens.pieces.items()] if self.tokens else [],
            first.kind,
            reading,
            batching,
            start and absolute(start),
            None if config.model.name in models else config.train.seed,
        )


def assemble(
    config: Config,
    checkpoint: Checkpoint | None,
    make_store: MakeStore,
    world: World,
    display: Display,
    rules: Rules,
    values: bool = True,
) -> Assembly:
    """Without `values`, no weights are read, and the model's parameters are on the meta device."""
    section, requested = config.model, _requested_objective(config, checkpoint, rules)
    is_stock = section.name not in models
    dtype = dtype_name_of(config.train, world)
    start = world.on_every_rank(lambda: Start.of(config, dtype, checkpoint))
    adapted = world.on_every_rank(lambda: start.adapter and start.adapter.config())
    architecture = world.on_every_rank(
        lambda: Architecture(section, rules, adapted) if is_stock else None
    )

    def tokenized(options: dict[str, Any]) -> dict[str, Any]:
        tokenizer = options.get("tokenizer")
        if start.adapter and tokenizer == section.name:
            tokenizer = start.adapter.tokenizer
        if tokenizer and (tokens := listed(start.tuning.add_tokens)):
            tokenizer = tokenizer_with(tokenizer, tokens)
        return options if tokenizer is None else options | {"tokenizer": tokenizer}

    stores = Stores.open(config, lambda key, path, given: make_store(key, path, tokenized(given)))
    if architecture is not None:
        planned = world.on_every_rank(
            lambda: plan_model(section, start, architecture, requested, stores, rules)
        )
        world.on_rank_zero(lambda: check_data(config, stores, planned, rules))
    else:
        # A registered model shows only when it is built whether it masks its tokens.
        may_mask = (
            stores.first.mask_token_id is not None or "mlm_probability" in config.data.options
        )
        likely = Blueprint(None, requested.likely(stores.all))
        is_certain = requested.name or not (may_mask and likely.objective._is_token_loss)
        world.on_rank_zero(
            lambda: check_data(config, stores, likely if is_certain else None, rules)
        )
    with display.waiting(f"loading {section.name or 'the model'}"):
        blueprint = planned if architecture else None
        model, built = build_model(
            config, start, blueprint, requested, stores, world, rules, values
        )
    if architecture is not None:
        architecture.tell_of_ignored_values(model)
    else:
        known = Blueprint(None, built.objective) if refusal_of(model) else built
        world.on_rank_zero(lambda: check_data(config, stores, known, rules))
    if built.objective._masks_tokens and getattr(built.config, "is_encoder_decoder", False):
        display.say(
            "warning: this is no sequence-to-sequence training, which varlen lacks. With "
            f"{built.objective._name}, the encoder reads all of a sample, with some tokens masked"
        )
    tell_of_unused_columns(stores.all, built.objective, rules)
    tokenizer = start.adapter.tokenizer if start.adapter else source_of_weights(section, model)
    save_tokenizer = check_vocabulary(tokenizer, stores, model, world, rules)
    if warning := world.on_rank_zero(lambda: end_token_warning(stores.first, model)):
        display.say(warning)
    return Assembly(config, stores, model, built.objective, rules, save_tokenizer, built.tokens)


def _requested_objective(
    config: Config, checkpoint: Checkpoint | None, rules: Rules
) -> ObjectiveRequest:
    name = config.objective.name or config.model.task
    key = "model.task" if config.model.task and not config.objective.name else "objective.name"
    began_with = checkpoint.state.get("objective") if checkpoint else None
    if checkpoint and name and began_with not in (None, name):
        raise ValueError(
            f"{key}: this is {name}, but {checkpoint.path} was trained with {began_with}. "
            "Give this run a train.out of its own"
        )
    # Under the former rules, a head of one output was replaced.
    unusual = ("binary",) if rules.are_former else ()
    return ObjectiveRequest(name or began_with, config.objective.options, key, unusual)


def _name_padding_token(folder: Path, pad_token_id: int | None) -> None:
    """Other libraries pad their batches, and many decoders' tokenizers have nothing to pad with."""
    path, tokens = folder / "tokenizer_config.json", folder / "tokenizer.json"
    if not (path.exists() and tokens.exists()):
        return
    settings = json.loads(path.read_bytes())
    if settings.get("pad_token") is None:
        own = pad_token_id is not None and Tokenizer.from_file(str(tokens)).id_to_token(
            pad_token_id
        )
        settings["pad_token"] = own or settings.get("eos_token")
        path.write_text(json.dumps(settings, indent=2) + "\n")
