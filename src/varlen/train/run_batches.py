"""A run's loaders, at the place where it begins, and what its user should know of them."""

import inspect
import math
from dataclasses import dataclass

from varlen.data.loader import Loader
from varlen.data.loader.planner import shared_share
from varlen.data.store.printing import counted
from varlen.train import registries
from varlen.train.assembly import Assembly
from varlen.train.checkpoint import Checkpoint
from varlen.train.course import place_loader
from varlen.train.data import make_loaders
from varlen.train.data_checks import check_positions
from varlen.train.display import Display
from varlen.train.sections import Config, ScheduleSection
from varlen.train.world import World


@dataclass(frozen=True)
class RunBatches:
    loader: Loader
    held_out: Loader | None
    per_step: int  # over all ranks
    steps: int  # of the whole run

    @classmethod
    def of(
        cls,
        parts: Assembly,
        checkpoint: Checkpoint | None,
        world: World,
        ranks: int,
        display: Display,
    ) -> "RunBatches":
        """`ranks` is the size of the `world`, but in a dry run, which plans for others."""
        config, model = parts.config, parts.model
        # The step must hold the same samples as before, also on another number of ranks.
        per_step = config.data.options.get("batches_per_step") or (
            checkpoint.state["batches_per_step"] if checkpoint else ranks
        )
        began = checkpoint.state["loader"]["options"] if checkpoint else None
        loader, held_out = make_loaders(
            config, parts.stores, model, parts.objective, world, per_step, began
        )
        _tell_of_batches(loader, config, display)
        check_positions(model, [loader, held_out], parts.rules)
        steps = place_loader(config, checkpoint, loader, display)
        _tell_of_schedule(config.schedule, steps, display)
        _tell_of_idle_ranks(per_step, ranks, display)
        return cls(loader, held_out, per_step, steps)


def _tell_of_batches(loader: Loader, config: Config, display: Display) -> None:
    if loader._options.share_prefixes:
        percent = math.floor(100 * shared_share(loader._planner))
        display.say(f"sharing prefixes saves at least {percent}% of the tokens")
    if loader.overlong_samples and "overlong" not in config.data.options:
        display.say(
            f"{counted(loader.overlong_samples, 'sample')} will be cut to "
            f"{loader._options.length_limit:,} tokens, as sentence-transformers cuts them"
        )


def _tell_of_schedule(schedule: ScheduleSection, steps: int, display: Display) -> None:
    if (warmup := schedule.warmup_steps or 0) > steps:
        display.say(
            f"schedule.warmup_steps is {warmup:,}, but the run has {counted(steps, 'step')}: the "
            f"learning rate rises to only {100 * steps / warmup:.3g}% of optimizer.lr"
        )
    function = registries.schedules.get(schedule.name)
    is_ours = inspect.getmodule(function) is registries
    if is_ours and (ratio := schedule.options.get("final_ratio", 0)) > 1:
        display.say(
            f"schedule.final_ratio is {ratio:g}: the learning rate does not decay, but rises "
            f"toward {ratio:g} times optimizer.lr"
        )


def _tell_of_idle_ranks(per_step: int, ranks: int, display: Display) -> None:
    if idle := -per_step % ranks:
        display.say(
            f"data.batches_per_step is {per_step:,}, which is no multiple of the {ranks:,} "
            f"ranks: in every step, {idle:,} of them will idle for one batch"
        )
