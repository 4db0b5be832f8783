"""The `model` section: a model on the host, whose weights exist on rank 0 alone."""

import contextlib
import inspect
import json
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn
from transformers import CONFIG_MAPPING, AutoConfig

from varlen.config.checking import Keys, check_keys, suggest
from varlen.data.store import Store
from varlen.train.data import Stores
from varlen.train.objective import LANGUAGE_TASKS, is_encoder, transformer_in
from varlen.train.registries import models
from varlen.train.sections import Config, ModelSection, Task
from varlen.train.sharding import parameters_without_values
from varlen.train.world import World

_AUTO_CLASSES = {
    "causal_lm": "AutoModelForCausalLM",
    "masked_lm": "AutoModelForMaskedLM",
    "classification": "AutoModelForSequenceClassification",
    "regression": "AutoModelForSequenceClassification",
}
# Keywords that a transformers config takes, but lists nowhere.
_UNLISTED_KEYS = (
    *("attn_implementation", "num_labels", "torch_dtype", "head_dim", "use_cache"),
    *("rope_theta", "rope_scaling", "partial_rotary_factor"),
)


def build_model(config: Config, stores: Stores, world: World) -> tuple[nn.Module, Task]:
    """Fresh weights depend on the seed alone, since one process draws them all."""
    section = config.model
    built: list[tuple[nn.Module, Task]] = []

    def build() -> None:
        torch.manual_seed(config.train.seed)
        with contextlib.nullcontext() if world.rank == 0 else parameters_without_values():
            if section.name in models:
                built.append(_registered_model(section, stores))
            else:
                built.append(_stock_model(section, stores, with_weights=world.rank == 0))

    world.on_each(build)
    model, task = built[0]
    if task not in LANGUAGE_TASKS and (transformer := transformer_in(model)) is not None:
        _fit_head(transformer.config, task, stores)
    return model, task


@contextlib.contextmanager
def hub_bars_hidden() -> Iterator[None]:
    """Hides the bars of loading and saving weights. Those of downloads are the hub's, and stay."""
    earlier = transformers.logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(earlier)


def _registered_model(section: ModelSection, stores: Stores) -> tuple[nn.Module, Task]:
    model = models.get(section.name)(**section.options)
    if not isinstance(model, nn.Module):
        raise ValueError(f'model.name: "{section.name}" gave a {type(model).__name__}, no module')
    return model, _task_of(section, stores.first, getattr(transformer_in(model), "config", None))


def _stock_model(section: ModelSection, stores: Stores, with_weights: bool) -> tuple[Any, Task]:
    settings = dict(section.config)
    base = _base_config(section.name, settings.pop("model_type", None))
    known = {*base.to_dict(), *inspect.signature(type(base)).parameters, *base.attribute_map}
    check_keys(
        settings, Keys(dict.fromkeys([*sorted(known), *_UNLISTED_KEYS], Any)), "model.config"
    )
    if section.name is None:
        settings = _vocabulary_settings(stores) | settings
    config = _configure(base, settings, section.name)
    task = _task_of(section, stores.first, config)
    if task not in LANGUAGE_TASKS:
        config = _configure(base, _head_settings(task, stores, settings) | settings, section.name)
    auto = getattr(transformers, _AUTO_CLASSES[task])
    if type(config) not in auto._model_mapping:
        raise ValueError(f"model: transformers has no {task} model of type {config.model_type}")
    if section.name is not None and section.pretrained and with_weights:
        # A head that was made for other labels is replaced.
        relabel = task not in LANGUAGE_TASKS
        # Kernels from the hub would be on this rank alone, and in the place of ours.
        keywords = {
            "dtype": torch.float32,
            "ignore_mismatched_sizes": relabel,
            "use_kernels": False,
        }
        return auto.from_pretrained(section.name, config=config, **keywords), task
    return auto.from_config(config, dtype=torch.float32), task


def _base_config(name: str | None, model_type: Any) -> Any:
    if name is None:
        if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
            advice = suggest(str(model_type).lower(), CONFIG_MAPPING.keys())
            raise ValueError(
                f"model.config.model_type: {model_type!r} is unknown. {advice}".strip()
            )
        return CONFIG_MAPPING[model_type]()
    try:
        base = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        advice = suggest(name, map(str, models)) or str(error).splitlines()[0]
        raise ValueError(
            f'model.name: cannot load "{name}" as a folder, hub model or registered one. {advice}'
        ) from error
    if model_type not in (None, base.model_type):
        raise ValueError(
            f"model.config.model_type: {name} is a {base.model_type}, not {model_type}"
        )
    return base


def _configure(base: Any, settings: dict[str, Any], name: str | None) -> Any:
    """A new config, so that values derived from `settings`, such as a head's width, follow them."""
    saved = {} if name is None else type(base).get_config_dict(name)[0]
    if "num_labels" in settings and settings["num_labels"] != base.num_labels:
        saved = {key: value for key, value in saved.items() if key not in ("id2label", "label2id")}
    try:
        return type(base)(**saved | settings)
    except Exception as error:  # transformers' validation errors share no narrower base
        path = "".join(f".{key}" for key in settings if f"field '{key}'" in str(error))
        raise ValueError(f"model.config{path}: {' '.join(str(error).split())}") from error


def _vocabulary_settings(stores: Stores) -> dict[str, Any]:
    sizes = [store.vocab_size for store in stores.all if store.vocab_size]
    settings = {"bos_token_id": None, "eos_token_id": stores.first.eos_token_id}
    return settings | {"vocab_size": max(sizes)} if sizes else settings


def _task_of(section: ModelSection, store: Store, config: Any) -> Task:
    task = section.task
    if task is None and store.label_type is not None:
        return "regression" if store.label_type == "float" else "classification"
    if task is None:
        task = "masked_lm" if is_encoder(config) else "causal_lm"
    fitting = {
        None: LANGUAGE_TASKS,
        "class": ("classification",),
        "integer": ("classification", "regression"),
        "float": ("regression",),
    }[store.label_type]
    if task not in fitting:
        raise ValueError(f"model.task: {store.path} serves {' or '.join(fitting)}, not {task}")
    # BART and its like have a decoder of their own for this task.
    if task == "causal_lm" and is_encoder(config) and not config.is_encoder_decoder:
        raise ValueError(
            f"model.task: {config.model_type} is an encoder, so as a causal_lm it would see the "
            "tokens that it predicts. Use masked_lm, or set model.config.is_decoder=true"
        )
    for key, unmasked in (("is_causal", False), ("use_bidirectional_attention", True)):
        if task == "causal_lm" and getattr(config, key, None) is unmasked:
            raise ValueError(
                f"model.config.{key}: with {str(unmasked).lower()}, a causal_lm would see the "
                "tokens that it predicts"
            )
    return task


def _count_labels(task: Task, stores: Stores) -> int:
    return 1 if task == "regression" else max(2, *(store.num_labels or 0 for store in stores.all))


def _head_settings(task: Task, stores: Stores, given: dict[str, Any]) -> dict[str, Any]:
    kind = "regression" if task == "regression" else "single_label_classification"
    counted = {} if "id2label" in given else {"num_labels": _count_labels(task, stores)}
    return {"problem_type": kind} | counted


def _fit_head(config: Any, task: Task, stores: Stores) -> None:
    store, needed = stores.first, _count_labels(task, stores)
    if config.num_labels < needed or (task == "regression" and config.num_labels != 1):
        raise ValueError(
            f"model: num_labels is {config.num_labels}, but this {task} needs {needed}"
        )
    _require_same_numbers(store, [config.id2label[index] for index in sorted(config.id2label)])
    config.id2label = config.id2label | dict(enumerate(store.classes or ()))
    config.label2id = {name: index for index, name in config.id2label.items()}
    if getattr(config, "pad_token_id", None) is None:
        ids = (store.pad_token_id, store.eos_token_id, 0)
        config.pad_token_id = next(index for index in ids if index is not None)


def _require_same_numbers(store: Store, names: list[str]) -> None:
    """A head that knows a class by name would first have to unlearn its number."""
    classes, known = store.classes or (), set(names)
    for index, name in enumerate(classes):
        if name in known and names[index] != name:
            new = (other for other in classes if other not in known)
            order = [own if own in classes else next(new, own) for own in names]
            raise ValueError(
                f'data: class {index} is "{name}" in {store.path}, but "{names[index]}" to the '
                f"model. Prepare it with classes: {json.dumps(order)}"
            )
