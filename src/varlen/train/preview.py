"""`varlen train --dry-run`: what a run would do, without its weights and its folder."""

import dataclasses
import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from varlen.data.loader import Loader
from varlen.data.prepare import prepare
from varlen.data.remote import Remote
from varlen.data.store import Store, inspection
from varlen.data.store.kinds import NO_LOSS
from varlen.model.additions import addition_of
from varlen.train.assembly import Assembly, assemble
from varlen.train.auto_classes import LANGUAGE_HEADS
from varlen.train.base_weights import BaseWeights
from varlen.train.checkpoint.folder import has_checkpoint
from varlen.train.display import Display
from varlen.train.memory import Memory, RankLoad, estimate_memory
from varlen.train.patchable import refusal_of
from varlen.train.placed import dtype_name_of
from varlen.train.places import out_of
from varlen.train.rules import REVISION, Rules
from varlen.train.run_batches import RunBatches
from varlen.train.sections import Config
from varlen.train.settings import ConfigSource, load_config
from varlen.train.tracking import require_clients
from varlen.train.world import World

_BATCHES_LOOKED_AT = 1000


@dataclass(frozen=True)
class DryRun:
    """What a run would do from its start."""

    objective: str
    kind: str  # of the samples, as `Store.kind`
    sample: dict[str, Any]  # the first, as in `varlen inspect --show 1 --json`
    samples: int  # to train on
    held_out_samples: int
    steps: int
    batches_per_step: int  # over all ranks
    batch_tokens: int  # of the largest batch, with any padding
    parameters: int
    trainable_parameters: int
    device: str
    dtype: str
    ranks: int
    memory: Memory  # of one rank
    checkpoint_bytes: int  # of which each rank of the first replica copies its part to the host


def dry_run(
    config: ConfigSource, overrides: Iterable[str] = (), *, ranks: int | None = None
) -> DryRun:
    """Checks a config and its data as `run` does, but reads no weights and leaves no files.

        plan = varlen.train.dry_run("config.yaml", ["train.device=cuda"], ranks=8)
        print(plan.steps, plan.trainable_parameters, plan.memory.peak / 2**30)

    `ranks` defaults to `WORLD_SIZE`, or 1. Neither they nor a GPU need to be there. Notes go to
    stderr.
    """
    checked = load_config(config, overrides)
    require_clients(checked.train)
    ranks = _ranks_of(ranks, checked.parallel.replicate)
    display, out = Display(True, stderr=True), out_of(checked.train)
    if isinstance(out, Remote):
        out.require_writable()
    elif out.is_file():
        raise ValueError(f"train.out: must be a folder, but {out} is a file")
    if has_checkpoint(out):
        display.say(f"{out} has a checkpoint to resume from; this describes a run from its start")
    device = checked.train.device or ("cuda" if torch.cuda.is_available() else "cpu")
    dtype = dtype_name_of(checked.train, World(torch.device(device)))
    with (
        tempfile.TemporaryDirectory(prefix="varlen-dry-run-") as scratch,
        torch.random.fork_rng(devices=[]),
    ):
        settled: dict[str, Any] = {"out": scratch, "device": device, "dtype": dtype}
        train = dataclasses.replace(checked.train, **settled)
        return _planned(dataclasses.replace(checked, train=train), ranks, display)


def _ranks_of(given: int | None, replicate: int) -> int:
    text = os.environ.get("WORLD_SIZE", "1") if given is None else str(given)
    if not text.isdecimal() or int(text) < 1:
        name = "WORLD_SIZE" if given is None else "ranks"
        raise ValueError(f"{name}: must be an integer of at least 1, got {text!r}")
    if int(text) % replicate:
        raise ValueError(
            f"parallel.replicate: {replicate} does not divide the number of ranks, {text}. "
            "A dry run takes that from --ranks"
        )
    return int(text)


def _planned(config: Config, ranks: int, display: Display) -> DryRun:
    """`train.out` is a temporary folder."""
    world, rules = World(torch.device("cpu")), Rules(REVISION, display.say)

    def make_store(key: str, path: Path | str, options: dict[str, Any]) -> Store:
        # Not into `path`, which may be a `data.store` elsewhere. Messages show this name.
        own = Path(config.train.out, f"data.{key}")
        return prepare(getattr(config.data, key), own, **options)

    parts = assemble(config, None, make_store, world, display, rules, values=False)
    model, stores = parts.model, parts.stores
    planned = RunBatches.of(parts, None, world, ranks, display)
    load = _load_of(planned.loader, parts, -(-planned.per_step // ranks))
    memory = estimate_memory(model, config, ranks, load, display.say)
    left_out = set(BaseWeights.of(model).names)
    saved = sum(p.numel() for name, p in model.named_parameters() if name not in left_out)
    shards = ranks // config.parallel.replicate
    return DryRun(
        objective=parts.objective._name,
        kind=stores.trained[0].kind,
        sample=inspection.sample_of(stores.trained[0], 0),
        samples=sum(map(len, stores.trained)),
        held_out_samples=len(stores.held_out or ()),
        steps=planned.steps,
        batches_per_step=planned.per_step,
        batch_tokens=load.tokens,
        parameters=sum(p.numel() for p in model.parameters()),
        trainable_parameters=sum(p.numel() for p in model.parameters() if p.requires_grad),
        device=str(config.train.device),
        dtype=str(config.train.dtype),
        ranks=ranks,
        memory=memory,
        checkpoint_bytes=saved * torch.float32.itemsize + memory.optimizer * shards,
    )


def _load_of(loader: Loader, parts: Assembly, batches: int) -> RankLoad:
    is_language = parts.objective.auto_class in LANGUAGE_HEADS
    tokens = targets = 0
    for batch in islice(loader, _BATCHES_LOOKED_AT):
        tokens = max(tokens, batch["input_ids"].numel())
        targets = max(targets, int((batch["labels"] != NO_LOSS).sum()) if is_language else 0)
    return RankLoad(
        batches, tokens, targets, bool(refusal_of(parts.model) or addition_of(parts.model))
    )
