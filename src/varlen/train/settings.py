"""Reads a config and checks every key, before anything slow has started."""

import contextlib
import dataclasses
import functools
import operator
import os
import typing
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from varlen.config import get_dtype, instantiate_dataclass, params
from varlen.config.checking import Keys, check_keys, check_value
from varlen.config.document import parse_document, read_document, with_overrides
from varlen.config.scalars import Unquoted, resolved
from varlen.data.remote import Remote, is_url
from varlen.data.spelling import unescape
from varlen.train import registries
from varlen.train.data import LOADER_KEYS, PREPARE_KEYS
from varlen.train.registries import look_up
from varlen.train.sections import Config, DataSection, OpenSection, TrainSection
from varlen.train.tuning import Tuning, model_keys

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

_SECTIONS = {
    name: cls
    for name, cls in typing.get_type_hints(Config).items()
    if dataclasses.is_dataclass(cls)
}
# With how many arguments the trainer passes before the section's keys.
_REGISTERS = {
    "objective": (registries.objectives, 0),
    "optimizer": (registries.optimizers, 1),
    "schedule": (registries.schedules, 2),
}
_FREE_TEXT_KEYS = ("separator", "delimiter", "prompt_template")
_NAME_KEYS = {key for key, hint in PREPARE_KEYS.hints.items() if hint == str | int | None}


def read_config(source: ConfigSource, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """The sections of a YAML file or a dict, with the overrides on top, and not yet checked."""
    given: Mapping[str, Any]
    if is_url(source):
        given = parse_document(Remote(source).read(), Remote(source))
    else:
        given = source if isinstance(source, Mapping) else read_document(source)
    return {
        name: part.value if isinstance(part, Unquoted) and name in _SECTIONS else part
        for name, part in with_overrides(given, overrides).items()
        if resolved(part) is not None
    }


def load_config(
    source: ConfigSource, overrides: Iterable[str] = (), kept: Mapping[str, Any] | None = None
) -> Config:
    """The checked config of a YAML file or a dict. Imports the modules that it names.

    `kept` has values by their paths, which replace the source's and are taken literally.
    """
    own = {name: _fields_of(cls) for name, cls in _SECTIONS.items()}
    paths = [f"data.{key}" for key in (LOADER_KEYS | PREPARE_KEYS).hints]
    paths += [f"model.{key}" for key in model_keys(None).hints]
    paths += [f"{name}.{key}" for name, keys in own.items() for key in keys.hints]

    top, given = _fields_of(Config), read_config(source, overrides)
    outline = dataclasses.replace(top, hints=top.hints | dict.fromkeys(own, dict))
    document = check_keys(given, outline, "", elsewhere=paths)
    modules = document.get("imports", [])
    for module in [modules] if isinstance(modules, str) else modules:
        registries.import_user_module(module)
    for name in own.keys() & document.keys():
        section = _data_as_meant(given[name]) if name == "data" else dict(given[name])
        for path, value in (kept or {}).items():
            if path.startswith(f"{name}."):
                section[path.removeprefix(f"{name}.")] = value
        keys = own[name] | _further_keys(name, section, own[name])
        section = _without_unset(name, section, keys)
        document[name] = check_keys(section, keys, name, elsewhere=paths)
    out = document.get("train", {}).get("out")
    if out and not is_url(out) and not Path(out, "checkpoints").exists():
        document["train"]["out"] = os.path.expanduser(out)  # noqa: PTH111 (safe for "~word")
    with _extras_unannounced():
        config: Config = instantiate_dataclass(Config, document)
    _check_together(config)
    return config


def flatten(config: Config) -> dict[str, Any]:
    """Every setting by its path, with the defaults filled in."""
    flat: dict[str, Any] = {}
    for name in _SECTIONS:
        section = getattr(config, name)
        options = section.options if isinstance(section, OpenSection) else {}
        flat |= {f"{name}.{k}": v for k, v in (dataclasses.asdict(section) | options).items()}
    return flat


def _data_as_meant(section: Mapping[str, Any]) -> dict[str, Any]:
    """Free text, and names of columns and sheets, as the flags of `varlen prepare` read them."""
    names = {
        key: value.text  # the sheet 01 is not the second one
        for key, value in section.items()
        if key in _NAME_KEYS and isinstance(value, Unquoted) and type(value.value) in (int, float)
    }
    texts = {
        key: unescape(check_value(section[key], str, f"data.{key}"))
        for key in _FREE_TEXT_KEYS
        if section.get(key) is not None
    }
    return {**section, **names, **texts}


def _fields_of(cls: Any) -> Keys:
    hints = typing.get_type_hints(cls, include_extras=True)
    return Keys({f.name: hints[f.name] for f in dataclasses.fields(cls)}, Keys.of(cls).required)


def _without_unset(name: str, section: dict[str, Any], keys: Keys) -> dict[str, Any]:
    """Less the null keys that stand for no value at all. Elsewhere, null must suit the type."""
    nulls = {key for key, value in section.items() if resolved(value) is None}
    unset: set[str] = set()
    if name == "data":  # An option of the loader or of `prepare` gets the trainer's default.
        unset = nulls & (LOADER_KEYS | PREPARE_KEYS).hints.keys()
    elif name in _REGISTERS and not keys.takes_any and (unknown := nulls - keys.hints.keys()):
        unset = unknown & _keys_of_any(name).hints.keys()  # An override names another function.
    return {key: value for key, value in section.items() if key not in unset}


def _further_keys(name: str, section: Mapping[str, Any], own: Keys) -> Keys:
    """The keys of the function that a section names, or stands for."""
    if name == "data":
        return LOADER_KEYS | PREPARE_KEYS
    if "name" not in own.hints:
        return Keys({})
    default = getattr(_SECTIONS[name], "name", None)
    chosen = check_value(section.get("name", default), own.hints["name"], f"{name}.name")
    if name == "model":
        return model_keys(chosen)
    if chosen is None:  # Which objective it is will follow from the data.
        return _keys_of_any(name)
    register, passed = _REGISTERS[name]
    return Keys.of(look_up(register, chosen, f"{name}.name"), skip=passed)


def _keys_of_any(name: str) -> Keys:
    """Those of all the functions that a section can name."""
    register, passed = _REGISTERS[name]
    each = (Keys.of(register.get(one), skip=passed) for one in register._known())
    return dataclasses.replace(functools.reduce(operator.or_, each), required=frozenset())


@contextlib.contextmanager
def _extras_unannounced() -> Iterator[None]:
    """They have been checked against the function that takes them."""
    disabled, params.logger.disabled = params.logger.disabled, True
    try:
        yield
    finally:
        params.logger.disabled = disabled


def _check_together(config: Config) -> None:
    model, data, train = config.model, config.data, config.train
    if model.name is None and "model_type" not in model.config:
        raise ValueError(
            "model: give a name (of a hub model or folder), or a config with a model_type"
        )
    if is_url(model.name):
        raise ValueError(
            f"model.name: must be a hub name or a local folder, got {Remote(model.name)}. "
            "Fetch it with `varlen export URL --out DIR`, or name a run as train.start_from"
        )
    if model.name in registries.models and (model.config or not model.pretrained):
        raise ValueError(
            f'model: config and pretrained are for a hub name or a folder, but "{model.name}" is '
            "registered, and takes its own keys"
        )
    Tuning.of(model).check(model)
    if model.task is not None:
        look_up(registries.objectives, model.task, "model.task")
        if config.objective.name not in (None, model.task):
            raise ValueError(
                f"model.task: this is {model.task}, but objective.name is {config.objective.name}. "
                "They mean the same, so give one"
            )
    if not data.store and not data.files:
        raise ValueError("data: give store, or files to prepare")
    if data.files and isinstance(data.store, list):
        raise ValueError("data.files: they make one store, so data.store cannot be a mixture")
    if not data.files and not data.eval_files:
        for key in data.options.keys() - LOADER_KEYS.hints.keys():
            raise ValueError(f"data.{key}: this is an option for data.files, which is not given")
    _check_evaluation(data, train)
    if train.steps is not None and train.epochs is not None:
        raise ValueError(
            "train: give steps or epochs, not both. To override the one in a file with the other, "
            "add train.epochs=null or train.steps=null"
        )
    if data.options.get("weight_schedule") and not isinstance(data.store, list):
        raise ValueError("data.weight_schedule: needs a mixture in data.store")
    if train.dtype is not None:
        try:
            dtype = get_dtype(train.dtype)
        except ValueError as error:
            raise ValueError(f"train.dtype: {error}") from None
        if not dtype.is_floating_point or dtype.itemsize > 4:
            raise ValueError(
                f"train.dtype: a model trains in fp32, bf16 or fp16, not {train.dtype}"
            )


def _check_evaluation(data: DataSection, train: TrainSection) -> None:
    given = "eval_files" if data.eval_files else "eval_store" if data.eval_store else None
    if data.eval_fraction is not None:
        if not 0 < data.eval_fraction < 1:
            raise ValueError(
                f"data.eval_fraction: must be above 0 and below 1, got {data.eval_fraction:g}"
            )
        if given:
            raise ValueError(
                f"data.eval_fraction: data.{given} is the held-out data already, so give one"
            )
    for key in ("eval_every", "best_metric", "patience", "samples"):
        if getattr(train, key) and not (given or data.eval_fraction):
            raise ValueError(
                f"train.{key}: needs data.eval_store or data.eval_files, or data.eval_fraction"
            )
    if train.patience and not train.eval_every:
        raise ValueError("train.patience: it counts evaluations, so it needs train.eval_every")
    if train.best_direction and not train.best_metric:
        raise ValueError("train.best_direction: needs train.best_metric")
