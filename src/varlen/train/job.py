"""Puts a run together from its config: data, model, resuming, the loop, the outputs."""

import contextlib
import copy
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from varlen.data.loader import Loader
from varlen.data.prepare import prepare
from varlen.data.remote import Remote
from varlen.data.store import Store
from varlen.data.store.printing import counted
from varlen.data.store.subset import Subset
from varlen.train.assembly import assemble
from varlen.train.best import Best
from varlen.train.checkpoint import (
    Checkpoint,
    CheckpointFolder,
    CheckpointWriter,
    learner_state,
    restore_weights,
)
from varlen.train.course import start_weights
from varlen.train.data import Stores
from varlen.train.display import Display
from varlen.train.export import SaveRest, export_model, try_export
from varlen.train.learner import Learner
from varlen.train.loop import Loop, Result
from varlen.train.model import hub_bars_hidden
from varlen.train.out_of_memory import out_of_memory_explained
from varlen.train.places import Place, out_of
from varlen.train.plot import plot_loss
from varlen.train.records import EVALUATIONS, Records, read_lines
from varlen.train.reference import LoaderWithReference, digest_of
from varlen.train.remote_run_folder import RemoteRunFolder
from varlen.train.resuming import (
    KeptStores,
    compare_settings,
    config_as_begun,
    resume_learner,
    settings_of,
)
from varlen.train.rules import REVISION, Rules
from varlen.train.run_batches import RunBatches
from varlen.train.run_folder import RunFolder
from varlen.train.samples import Sampler
from varlen.train.sections import Config
from varlen.train.settings import ConfigSource, load_config, read_config
from varlen.train.steps import endless_steps, steps_of
from varlen.train.tracking import Trackers, require_clients
from varlen.train.world import World, join_world

_LOCK_WAIT_SECONDS = 3.0  # a killed run takes a moment to go


def run(config: ConfigSource, overrides: Iterable[str] = (), *, progress: bool = True) -> Result:
    """Trains as `varlen train` does, from a YAML file or a dict. In a job, every rank calls it.

    result = varlen.train.run("config.yaml", ["train.steps=100"])
    model = AutoModelForCausalLM.from_pretrained(result.out / "final")
    """
    document = read_config(config, overrides)
    checked = load_config(document)
    parallel = checked.parallel
    with (
        out_of_memory_explained(checked),
        join_world(checked.train.device, parallel.replicate, parallel.timeout) as world,
        hub_bars_hidden(),
        contextlib.ExitStack() as cleanup,
    ):
        display, out = Display(progress and world.rank == 0), out_of(checked.train)
        world.on_rank_zero(lambda: require_clients(checked.train))
        folder = (
            RemoteRunFolder(out, cleanup, world)
            if isinstance(out, Remote)
            else RunFolder(out, cleanup)
        )
        with folder.undone_if_refused():
            world.on_rank_zero(lambda: folder.claim(_LOCK_WAIT_SECONDS))
            checkpoints = CheckpointFolder(out / "checkpoints", world)
            with display.waiting("checking the newest checkpoint"):
                checkpoint = checkpoints.newest(display.say)
            revision = checkpoint.state.get("rules", 1) if checkpoint else REVISION
            rules = Rules(revision, display.say)
            if checkpoint is not None:
                checked = config_as_begun(document, checked, checkpoint, rules)
                compare_settings(checkpoint, settings_of(checked), rules)
            elif world.on_rank_zero((out / "final").exists):
                raise ValueError(
                    f"train.out: {out} has a finished model but no checkpoint to resume. "
                    "Choose another folder, or remove its final/"
                )
            world.on_rank_zero(folder.fetch_records)
            job = _TrainingJob(checked, world, display, rules, folder, checkpoints, checkpoint)
            trackers = cleanup.enter_context(contextlib.closing(job.trackers()))
            result = job.train(*job.set_up(cleanup, trackers))
            trackers.outcome = "finished" if result.step == result.steps else "stopped"
            return result


@dataclass(frozen=True)
class _TrainingJob:
    config: Config
    world: World
    display: Display
    rules: Rules
    folder: RunFolder
    checkpoints: CheckpointFolder
    checkpoint: Checkpoint | None

    @property
    def _out(self) -> Place:
        return out_of(self.config.train)

    @property
    def _done(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    def trackers(self) -> Trackers:
        run_id = self.checkpoint.state.get("tracked_as") if self.checkpoint else None
        train, settings = self.config.train, settings_of(self.config)
        return Trackers(train, run_id, settings, self.display.say, self.folder.local)

    def set_up(self, cleanup: contextlib.ExitStack, trackers: Trackers) -> tuple[Loop, SaveRest]:
        """All before the first step, with the quick checks first."""
        config, world, display, checkpoint = self.config, self.world, self.display, self.checkpoint
        parts = assemble(config, checkpoint, self._make_store, world, display, self.rules)
        model, objective = parts.model, parts.objective
        planned = RunBatches.of(parts, checkpoint, world, world.size, display)
        loader, held_out, steps = planned.loader, planned.held_out, planned.steps
        split_of = _tell_of_split(parts.stores, display)
        best = self._best(parts.stores)
        sampler = None
        if held_out is not None and config.train.samples:
            sampler = Sampler(config.train, model, objective, held_out, display.say)
        start = world.on_rank_zero(lambda: digest_of(model)) if objective.needs_reference else None
        learner = Learner(
            model, objective, config.optimizer, config.train, world, self.rules.are_former
        )
        parts.brief(learner)
        start = start_weights(config, checkpoint, learner, start, display)
        display.say(_describe(learner, steps))
        if checkpoint is None:
            with display.waiting("checking that the model can be saved"):
                try_export(learner, parts.save_rest, self._out / "final")
        batches, held_out_batches = (
            each if each is None else learner.feed(each) for each in (loader, held_out)
        )
        if start is not None:
            batches = self._referenced(learner, loader, start, steps - self._done)
            if held_out is not None:
                held_out_batches = self._referenced(learner, held_out, start, None)
        if checkpoint is not None:
            resume_learner(checkpoint, learner, steps, best, display)
            start = checkpoint.state.get("start") or start

        def make_records() -> Records | None:
            if world.rank != 0:
                return None
            return cleanup.enter_context(contextlib.closing(Records(self.folder.local, trackers)))

        def begin() -> None:
            self.checkpoints.require_no_newer()
            self.folder.commit()
            world.on_rank_zero(self.folder.take_over)
            self.checkpoints.set_damaged_aside()
            world.on_every_rank(lambda: None if records is None else records.open(self._done))

        def save(step: int) -> None:
            tensors, values = learner_state(learner)
            state = {
                "loader": loader.state_dict(),
                "batches_per_step": planned.per_step,
                "steps": steps,
                "learner": values,
                "settings": settings_of(config),
                "rules": self.rules.revision,
                "objective": objective._name,
                "start": start,
                "best": best.state() if best else None,
                "split_of": split_of,
                "tracked_as": trackers.run_id,
            }
            with display.waiting("saving a checkpoint"):
                writer.save(step, tensors, state)

        records = world.on_every_rank(make_records)
        writer = cleanup.enter_context(self._writer(records))
        evaluation = held_out_batches, best, sampler
        loop = Loop(
            config, steps, learner, batches, *evaluation, display, records, writer, save, begin
        )
        return loop, parts.save_rest

    def train(self, loop: Loop, save_rest: SaveRest) -> Result:
        display, out = self.display, self._out
        result = loop.run(self._done)
        if loop.best is not None and result.steps < loop.steps:
            display.say(f"stopped early, after step {result.step} of {loop.steps}: {loop.best}")
        if result.step == result.steps:
            with display.waiting("saving the trained model"):
                self._export(loop.learner, save_rest, out / "final", result.step)
            display.say(f"the trained model is in {out / 'final'}")
        else:
            stopped = f"stopped after step {result.step} of {result.steps}"
            display.say(f"{stopped}; {out} resumes from there")
        self.world.on_rank_zero(lambda: plot_loss(self.folder.local))
        if result.step == result.steps and loop.best is not None and loop.best.step is not None:
            self._export_best(loop.learner, save_rest, loop.best.step)
        return result

    def _writer(self, records: Records | None) -> CheckpointWriter:
        def keep_records() -> None:
            assert records is not None
            records.flush()
            self.folder.upload_records()

        keep, say = self.config.train.keep_checkpoints, self.display.say
        return CheckpointWriter(
            self.checkpoints, self.world, keep, self.folder.require_ours, keep_records, say
        )

    def _export(self, learner: Learner, save_rest: SaveRest, path: Place, step: int) -> None:
        self.world.on_rank_zero(self.folder.require_ours)
        export_model(learner, save_rest, path, self.checkpoints.identity(step))

    def _best(self, stores: Stores) -> Best | None:
        train, checkpoint = self.config.train, self.checkpoint
        if stores.held_out is None or not (train.best_metric or train.patience):
            return None
        best = Best(train, stores.held_out.fingerprint)
        if checkpoint is not None:
            # The next evaluation may be far off, and a refusal there would lose the steps up to it.
            evaluations = self.folder.local / EVALUATIONS
            for line in self.world.on_rank_zero(lambda: read_lines(evaluations)[-1:]):
                best.require_among(line.keys() - {"step"})
            best.resume(checkpoint.state.get("best"), self.display.say)
        return best

    def _export_best(self, learner: Learner, save_rest: SaveRest, step: int) -> None:
        """The learner is left with those weights."""
        path = self._out / "best"
        with self.display.waiting("saving the best model"):
            try:
                checkpoint = self.checkpoints.named(step)
            except ValueError as error:
                raise ValueError(
                    f"final/ is whole, but {path} cannot be written: {error}"
                ) from None
            restore_weights(learner, checkpoint)
            self._export(learner, save_rest, path, step)
        self.display.say(f"the best model, of step {step}, is in {path}")

    def _referenced(self, learner: Learner, loader: Loader, start: str, steps: int | None) -> Any:
        """For the loader's next `steps`, or else its epoch. The weights are still the `start`."""
        began_with = (self.checkpoint and self.checkpoint.state.get("start")) or start
        folder = self._out / "reference"
        referenced = self.world.on_every_rank(
            lambda: LoaderWithReference(loader, folder, (began_with, learner.dtype_name))
        )
        refusal = (
            f"model.name: {folder} lacks samples that this run needs, and the model no longer has "
            "the weights that the run began with, from which they are computed"
        )
        ahead, tokens = copy.copy(loader), loader._mixture.tokens
        if steps is None:
            stream = steps_of(ahead)
        else:
            stream = (batches for _, batches in islice(endless_steps(ahead), steps))
            tokens = min(tokens, tokens * steps // max(loader.steps_per_epoch, 1))
        with self.display.working("the reference's log-probabilities", tokens) as advance:
            referenced.compute(learner, stream, advance, refusal if began_with != start else None)
        return referenced

    def _make_store(self, key: str, path: Path | str, options: dict[str, Any]) -> Store:
        """All ranks call this, and share the work of preparing. A `str` is a URL."""
        world = self.world
        if self.checkpoint is not None:
            keeps = KeptStores(self.checkpoint, self.config, self.rules)
            if world.on_rank_zero(lambda: keeps(key, path, options)):
                return Store(path)
        if isinstance(path, Path):
            world.on_rank_zero(lambda: self.folder.protect(path, options.get("overwrite", False)))
        store = world.on_every_rank(
            lambda: prepare(getattr(self.config.data, key), path, **options)
        )
        if isinstance(path, Path):
            world.on_rank_zero(lambda: self.folder.use(path))
        return store


def _tell_of_split(stores: Stores, display: Display) -> list[str] | None:
    """Returns the fingerprints of the stores that were split."""
    if not isinstance(held_out := stores.held_out, Subset):
        return None
    total = counted(sum(map(len, held_out.wholes)), "sample")
    display.say(f"holding out {len(held_out):,} of {total}")
    return [store.fingerprint for store in held_out.wholes]


def _describe(learner: Learner, steps: int) -> str:
    world = learner.world
    parameters = sum(p.numel() for p in learner.weights.masters.values() if p.requires_grad)
    mesh = f", {world.replicas} replicated × {world.shards} sharded" if world.size > 1 else ""
    return (
        f"{learner.objective._name}: {counted(steps, 'step')} on {parameters:,} parameters, "
        f"in {learner.dtype_name} on {world.device.type}{mesh}"
    )
