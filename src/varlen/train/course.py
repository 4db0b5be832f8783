"""Where a run begins: its place in the data, on the same course or a new one, and its weights."""

import copy

from varlen.data.loader import Loader
from varlen.data.loader.state import OtherCourseError
from varlen.data.store.manifest import hash_of
from varlen.train.checkpoint import Checkpoint, open_checkpoint, restore_weights
from varlen.train.display import Display
from varlen.train.learner import Learner
from varlen.train.sections import Config, TrainSection
from varlen.train.steps import count_steps, count_steps_left

_AFRESH = "To start afresh, give this run a train.out of its own"


def place_loader(
    config: Config, checkpoint: Checkpoint | None, loader: Loader, display: Display
) -> int:
    """Moves the loader to the checkpoint's position. Returns the steps of the whole run."""
    train, unused = config.train, copy.copy(loader)
    if config.data.options.get("weight_schedule") and train.steps is None:
        raise ValueError("data.weight_schedule: it goes by steps, so it needs train.steps")
    if checkpoint is None:
        return count_steps(train, unused)
    has_changed = _resume(config, checkpoint, loader)
    if has_changed:
        display.say(
            f"changing course after step {checkpoint.step}: each store goes on where it was"
        )
    if train.steps is not None or loader._planner.course is None:
        steps = count_steps(train, unused)
    elif not has_changed and _is_as_long(train, checkpoint):
        steps = checkpoint.state["steps"]
    else:
        steps = checkpoint.step + count_steps_left(train, copy.copy(loader), unused)
    if checkpoint.step > steps:
        raise ValueError(f"train: the run has {steps} steps, but {checkpoint.path} is past them")
    return steps


def start_weights(
    config: Config,
    checkpoint: Checkpoint | None,
    learner: Learner,
    start: str | None,
    display: Display,
) -> str | None:
    """Gives the learner the weights of `train.start_from`.

    `start` stands for its weights, if the objective compares with them. Returns what does now.
    """
    name = config.train.start_from
    if name is None or (checkpoint is not None and start is None):
        return start
    try:
        with display.waiting("reading the checkpoint to start from"):
            other = open_checkpoint(name, learner.world)
            _require_same_base(other, learner)
            restore_weights(learner, other)
    except (ValueError, OSError) as error:
        if checkpoint is not None:
            return start  # The run is refused later, if the reference lacks any samples.
        raise ValueError(f"train.start_from: {error}") from error
    if checkpoint is None:
        display.say(f"starting from the weights of {other.path}")
    return start and hash_of(start, other.step, other.state)[:16]


def _resume(config: Config, checkpoint: Checkpoint, loader: Loader) -> bool:
    state = checkpoint.state["loader"]
    before = {store["fingerprint"] for store in state["stores"]}
    now = {store.fingerprint for store in loader._mixture.stores}
    if config.train.change_course and config.data.eval_fraction and before != now:
        raise ValueError(
            "data.eval_fraction: the held-out samples are chosen among all stores that have a "
            f"weight, so {checkpoint.path} can go on only with the same ones. {_AFRESH}, "
            "and train.start_from for these weights"
        )
    try:
        # Before version 3, a loader did not count its steps.
        return loader._resume({"steps": checkpoint.step} | state)
    except OtherCourseError as error:
        raise ValueError(
            f"data: {checkpoint.path}: {error.refusal}. To go on all the same, set "
            f"train.change_course=true. {_AFRESH}"
        ) from error
    except ValueError as error:
        raise ValueError(f"data: {checkpoint.path}: {error}. {_AFRESH}") from error


def _is_as_long(train: TrainSection, checkpoint: Checkpoint) -> bool:
    saved = checkpoint.state["settings"]
    return (saved["train.steps"], saved["train.epochs"]) == (train.steps, train.epochs)


def _require_same_base(other: Checkpoint, learner: Learner) -> None:
    theirs = other.state["learner"].get("base", {}).get("digest")
    if theirs != learner.base.record.get("digest"):
        raise ValueError(
            f"{other.path} and this run do not keep the same weights frozen. Give both the same "
            "model section, or write that model out with `varlen export` and name it as model.name"
        )
