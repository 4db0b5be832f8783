"""The training loop: steps, with records, evaluations and checkpoints between them."""

import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch

from varlen.train.best import Best
from varlen.train.checkpoint import CheckpointWriter, learner_state
from varlen.train.display import Display
from varlen.train.gradient_check import GradientCheck
from varlen.train.learner import Learner
from varlen.train.places import out_of, reported
from varlen.train.records import Records
from varlen.train.registries import schedules
from varlen.train.samples import Sampler
from varlen.train.sections import Config, ScheduleSection
from varlen.train.signals import StopRequest
from varlen.train.steps import endless_steps


@dataclass(frozen=True)
class Result:
    """How a run ended. Its figures are in `out / "metrics.jsonl"`."""

    out: Path | str  # a str is a URL
    step: int  # the last one that is done
    # Those of the whole schedule, or up to where `train.patience` ran out. `final/` is written once
    # `step` has reached it.
    steps: int
    signal: signal.Signals | None  # what stopped the run early, if a signal did


def lr_factor(schedule: ScheduleSection, step: int, steps: int) -> float:
    """The factor on the learning rate in `step`, counted from 1."""
    warmup = steps // 20 if schedule.warmup_steps is None else schedule.warmup_steps
    if step <= warmup:
        return step / warmup
    return float(
        schedules.get(schedule.name)(step - warmup - 1, steps - warmup, **schedule.options)
    )


@dataclass(frozen=True)
class Loop:
    config: Config
    steps: int
    learner: Learner
    loader: Any
    eval_loader: Any | None
    best: Best | None
    sampler: Sampler | None
    display: Display
    records: Records | None  # on rank 0
    checkpoints: CheckpointWriter
    save: Callable[[int], None]  # hands the checkpoint of a step to `checkpoints`
    begin: Callable[[], None]  # called once, when nothing can refuse the run any more

    def run(self, done: int) -> Result:
        """Goes on after step `done`. However it stops without an error, it has a checkpoint."""
        train = self.config.train
        last = min(self.steps, train.stop_after or self.steps)
        stream = endless_steps(self.loader)
        check = GradientCheck(self.learner, self.display.say)
        first, stopped_by = done + 1, None
        with StopRequest() as request, self.display.training(done, self.steps):
            if done == 0:
                self._evaluate(0)
            while done < last and stopped_by is None and not self._is_out_of_patience:
                done += 1
                with (
                    self.display.waiting(f"running step {done}") if done == first else nullcontext()
                ):
                    stopping = self._step(done, stream, request, check)
                if done == first:
                    learner_state(self.learner)  # fails if no checkpoint could hold the optimizer
                    self.begin()
                if stopping:
                    self._wait_for_checkpoint()  # raises if that was the cause
                    stopped_by = request.received or signal.SIGTERM
                # The checkpoint comes second, so that a resumed run has every evaluation.
                if done == self.steps or _falls_on(done, train.eval_every):
                    self._evaluate(done)
                ends = done == last or stopped_by or self._is_out_of_patience
                is_best = self.best is not None and self.best.step == done
                if ends or is_best or _falls_on(done, train.checkpoint_every):
                    self._checkpoint(done)
            self._wait_for_checkpoint()
        self.checkpoints.free_copy()
        if done < first:
            self.begin()
        steps = done if self._is_out_of_patience else self.steps
        return Result(reported(out_of(train)), done, steps, stopped_by if done < steps else None)

    @property
    def _is_out_of_patience(self) -> bool:
        return self.best is not None and self.best.is_out_of_patience

    def _step(
        self,
        step: int,
        stream: Iterator[tuple[int, list[Any]]],
        request: StopRequest,
        check: GradientCheck,
    ) -> bool:
        """Whether any rank was asked to stop, or has failed to write a checkpoint."""
        started = time.perf_counter()
        epoch, batches = next(stream)
        factor = lr_factor(self.config.schedule, step, self.steps)
        with check.watching(step):
            totals = self.learner.step(
                step, batches, factor, lambda: request.made() or self.checkpoints.has_failed
            )
        loss, grad_norm, stopping, *logged = totals.tolist()
        seconds = time.perf_counter() - started
        if not (math.isfinite(loss) and math.isfinite(grad_norm)):
            self._diverged(step, f"the loss is {loss:g} and the gradient's norm {grad_norm:g}")
        lr = self.config.optimizer.lr * factor
        check.judge(step, loss, lr)
        line = {
            "step": step,
            "loss": loss,
            "grad_norm": grad_norm,
            "lr": lr,
            "tokens": batches[0].step_tokens,
            "tokens_per_second": round(batches[0].step_tokens / seconds, 1),
            "loss_tokens": batches[0].step_loss_tokens,
            "epoch": epoch,
        }
        line |= {
            k: v
            for k, v in zip(self.learner.objective.logged, logged, strict=True)
            if k not in line
        }
        if self.learner.world.device.type == "cuda":
            line["peak_memory"] = torch.cuda.max_memory_allocated()
        if self.records is not None:
            self.records.add_step(line)
        self.display.show_step(line)
        return bool(stopping)

    def _evaluate(self, step: int) -> None:
        if self.eval_loader is None:
            return
        with self.display.working("evaluating", self.eval_loader._mixture.tokens) as advance:
            scores = self.learner.evaluate(self.eval_loader, advance)
        if not math.isfinite(scores.get("loss", 0)):
            self._diverged(step, f"the held-out loss is {scores['loss']:g}")
        if self.best is not None:
            self.best.note(step, scores)
        if self.records is not None:
            self.records.add_evaluation({"step": step} | scores)
        self.display.show_evaluation({"step": step} | scores)
        if self.sampler is None:
            return
        with self.display.waiting("generating samples"):
            samples = self.sampler.generate(self.learner)
        if self.records is not None:
            self.records.add_samples(step, samples)
        for sample in samples:
            self.display.show_sample(sample["prompt"], sample["generated"])

    def _checkpoint(self, step: int) -> None:
        if not self.learner.weights_are_finite():
            self._diverged(step, "the update left weights that are not finite")
        self.save(step)

    def _wait_for_checkpoint(self) -> None:
        with self.display.waiting("waiting for the checkpoint to be written"):
            self.checkpoints.wait()

    def _diverged(self, step: int, cause: str) -> NoReturn:
        self._wait_for_checkpoint()
        raise ValueError(
            f"step {step}: {cause}. A run stops when a value is not finite, and its checkpoints "
            "stay as they were. A lower optimizer.lr or a longer schedule.warmup_steps may help"
        )


def _falls_on(step: int, every: int | None) -> bool:
    return bool(every and step % every == 0)
