"""The bytes of tensors at the height of a real step, as torch's allocator counts them."""

import itertools

import torch
from torch.profiler import ProfilerActivity, profile

from varlen.train.assembly import assemble
from varlen.train.data import make_loaders
from varlen.train.display import Display
from varlen.train.learner import Learner
from varlen.train.rules import REVISION, Rules
from varlen.train.settings import load_config
from varlen.train.sharding import local
from varlen.train.steps import endless_steps
from varlen.train.world import join_world


def measured(source):
    """The parts of a `Memory` that can be told apart, for a config with a `data.store`."""
    config = load_config(source)
    with join_world("cpu", config.parallel.replicate, 60) as world:
        parts = assemble(config, None, None, world, Display(False), Rules(REVISION, print))
        model, objective = parts.model, parts.objective
        per_step = config.data.options["batches_per_step"]
        loader, _ = make_loaders(config, parts.stores, model, objective, world, per_step, None)
        learner = Learner(model, objective, config.optimizer, config.train, world)
        (_, first), (_, second) = itertools.islice(endless_steps(learner.feed(loader)), 2)
        learner.step(1, first)  # makes the optimizer's state
        weights = _bytes([*model.parameters(), *learner.weights.masters.values()])
        state = _bytes(t for each in learner.optimizer.state.values() for t in each.values())
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            learner.step(2, second)
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda e: e.start_ns())
    most = max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))
    return {"weights": weights, "optimizer": state, "peak": weights + state + most}


def _bytes(tensors):
    storages = (local(t).untyped_storage() for t in tensors if torch.is_tensor(t) and t.ndim)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
