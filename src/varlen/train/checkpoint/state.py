"""A learner as named tensors and plain values, whatever its placement, and back."""

import json
from typing import Any

import torch
from torch import Tensor

from varlen.train.checkpoint.folder import Checkpoint
from varlen.train.learner import Learner
from varlen.train.placed import PlacedModel
from varlen.train.sharding import local


def learner_state(learner: Learner) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Tensors named `model/NAME` and `optimizer/NAME/KEY`, and the values that are no tensors."""
    tensors = {f"model/{name}": tensor for name, tensor in _model_tensors(learner).items()}
    scalars = {}
    for name, parameter in learner.weights.masters.items():
        for key, value in learner.optimizer.state.get(parameter, {}).items():
            if isinstance(value, Tensor):
                tensors[f"optimizer/{name}/{key}"] = value
            else:
                scalars[f"optimizer/{name}/{key}"] = _plain(key, value)
    # Settings come from the config on each start. What an optimizer has changed is state.
    groups = [
        {
            key: _plain(key, value)
            for key, value in group.items()
            if key not in ("params", "lr") and value is not first.get(key)
        }
        for group, first in zip(learner.optimizer.param_groups, learner.first_groups, strict=True)
    ]
    values = {"scalars": scalars, "groups": groups, "loss_scale": learner.loss_scale}
    return tensors, values | {"base": learner.base.record}


@torch.no_grad()
def restore_weights(placed: PlacedModel, checkpoint: Checkpoint, advice: str = "") -> None:
    """`advice` ends the error for a checkpoint of another model."""
    targets = {f"model/{name}": tensor for name, tensor in _model_tensors(placed).items()}
    _check_shapes(targets, checkpoint, advice)
    for name, target in targets.items():
        local(target).copy_(checkpoint.reader.part_for(name, target))
    placed.weights.refresh()


@torch.no_grad()
def restore_learner(learner: Learner, checkpoint: Checkpoint, values: dict[str, Any]) -> None:
    reader, masters, optimizer = checkpoint.reader, learner.weights.masters, learner.optimizer
    restore_weights(learner, checkpoint, ". Give this run a train.out of its own")
    trained = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    places = {parameter: place for place, parameter in enumerate(trained)}
    state: dict[int, dict[str, Any]] = {}
    for path in [*reader.tensors, *values["scalars"]]:
        if not path.startswith("optimizer/"):
            continue
        name, key = path.removeprefix("optimizer/").split("/", 1)
        if (parameter := masters[name]) in places:
            is_tensor = path in reader.tensors
            value = reader.placed_like(path, parameter) if is_tensor else values["scalars"][path]
            state.setdefault(places[parameter], {})[key] = value
    groups = optimizer.state_dict()["param_groups"]
    for group, changed in zip(groups, values["groups"], strict=False):
        group.update(changed)
    optimizer.load_state_dict({"state": state, "param_groups": groups})
    # load_state_dict copies the groups, and the copies' settings must not count as changed.
    learner.first_groups = [
        {key: value for key, value in group.items() if key not in changed}
        for group, changed in zip(optimizer.param_groups, values["groups"], strict=False)
    ]
    if learner.dtype_name == "fp16" and values["loss_scale"] != 1:
        learner.loss_scale = values["loss_scale"]


def _model_tensors(placed: PlacedModel) -> dict[str, Tensor]:
    return placed.weights.masters | placed.weights.buffers()


def _plain(key: str, value: Any) -> Any:
    try:
        return json.loads(json.dumps(value))
    except TypeError:
        raise ValueError(
            f'optimizer: cannot save its state "{key}", a {type(value).__name__}. A checkpoint '
            "takes tensors in a parameter's state, and JSON values"
        ) from None


def _check_shapes(targets: dict[str, Tensor], checkpoint: Checkpoint, advice: str) -> None:
    saved = [name for name in checkpoint.reader.tensors if name.startswith("model/")]
    for name in dict.fromkeys([*targets, *saved]):
        there = list(checkpoint.reader.shape(name)) if name in saved else "absent"
        here = list(targets[name].shape) if name in targets else "absent"
        if there != here:
            raise ValueError(
                f"{checkpoint.path} is of another model: {name.removeprefix('model/')} is {there} "
                f"there and {here} here{advice}"
            )
