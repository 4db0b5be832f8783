"""Runs that change course, follow a schedule of weights, or start from another's checkpoint."""

import itertools
import math

import pytest
from safetensors.torch import load_file

import varlen
from tests.train.cases import LLAMA, column, config_for, fresh, lines, plain_loop, samples_of_steps
from varlen.train import run
from varlen.train.run_export import export


def step_tokens(loader, steps):
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    return list(itertools.islice((b.step_tokens for b in batches if b.ends_step), steps))


@pytest.fixture(scope="module")
def other(make_store):
    return make_store(40, seed=1)


@pytest.mark.parametrize("epochs", [2, 1.5])
def test_a_run_by_epochs_changes_its_batches_when_asked_to(store, tmp_path, epochs):
    config = config_for(store.path, tmp_path, steps=None, epochs=epochs)
    run(config, ["train.stop_after=2"], progress=False)
    config["data"] |= {"max_tokens": 128, "batches_per_step": 2}
    with pytest.raises(ValueError, match=r"max_tokens was 96.* set train.change_course=true"):
        run(config, progress=False)
    changed = run(config, ["train.change_course=true", "train.stop_after=4"], progress=False)
    result = run(config, progress=False)
    assert result.step == result.steps == changed.steps
    tokens = [[line["tokens"] for line in lines(tmp_path) if line["epoch"] == k] for k in (0, 1)]
    assert sum(tokens[0]) == store.num_tokens
    second = varlen.Loader(store, max_tokens=128, batches_per_step=2)
    second.set_epoch(1)
    assert len(tokens[1]) == math.ceil(second.steps_per_epoch * (epochs - 1))
    assert tokens[1] == step_tokens(second, len(tokens[1]))


def test_a_run_follows_its_schedule_and_then_drops_a_store(store, other, tmp_path):
    schedule = [(2, [1, 1]), (4, [1, 3])]
    config = config_for(store.path, tmp_path, steps=9)
    config["data"] |= {"store": [[str(store.path), 1], [str(other.path), 0]]}
    config["data"]["weight_schedule"] = schedule
    for stop in (3, 6):
        run(config, [f"train.stop_after={stop}"], progress=False)
    export(tmp_path, tmp_path / "exported")
    assert (tmp_path / "exported/model.safetensors").exists()
    config["data"] |= {"store": str(other.path), "weight_schedule": None}
    run(config, ["train.change_course=true"], progress=False)

    options = {"max_tokens": 96, "batches_per_step": 4}
    first = varlen.Loader([(store, 1), (other, 0)], weight_schedule=schedule, **options)
    expected = step_tokens(first, 6)
    second = varlen.Loader(other, change_course=True, **options)
    second.load_state_dict(first.state_dict())
    assert column(tmp_path, "tokens") == expected + step_tokens(second, 3)


def test_a_new_run_starts_from_the_weights_of_a_checkpoint(store, other, tmp_path):
    run(config_for(store.path, tmp_path / "first", steps=4), progress=False)
    config = config_for(
        other.path, tmp_path / "second", steps=6, start_from=str(tmp_path / "first")
    )
    run(config, ["train.stop_after=2"], progress=False)
    model = fresh(LLAMA)
    model.load_state_dict(load_file(tmp_path / "first/final/model.safetensors"), strict=False)
    (tmp_path / "first").rename(tmp_path / "moved")  # A resume does not need it.
    run(config, progress=False)
    expected = plain_loop(model, samples_of_steps(other), steps=6)
    assert column(tmp_path / "second") == pytest.approx(expected["loss"], rel=1e-5)

    config["train"] |= {"out": str(tmp_path / "third")}
    with pytest.raises(ValueError, match=r"train.start_from: .*first is neither a checkpoint"):
        run(config, progress=False)
    config["train"]["start_from"] = str(tmp_path / "moved")
    config["model"] = {"config": LLAMA | {"intermediate_size": 8}}
    with pytest.raises(ValueError, match=r"train.start_from: .* is of another model: .* here$"):
        run(config, progress=False)


def test_the_reference_of_a_new_run_has_the_weights_that_it_starts_from(
    store, make_store, tmp_path
):
    run(config_for(store.path, tmp_path / "first", steps=4), progress=False)
    pairs = make_store(30, prompt="prompt", chosen="text", rejected="kind")
    config = config_for(pairs.path, tmp_path / "dpo", steps=1, start_from=str(tmp_path / "first"))
    run(config, progress=False)
    assert column(tmp_path / "dpo") == [pytest.approx(math.log(2), abs=1e-5)]
    assert run(config, ["train.steps=3"], progress=False).step == 3


def test_a_reference_is_computed_when_a_change_leaves_its_epoch_no_step(make_store, tmp_path):
    pairs = make_store(12, prompt="prompt", chosen="text", rejected="kind")
    config = config_for(pairs.path, tmp_path, steps=5)
    config["data"] |= {"max_tokens": None, "batches_per_step": 1, "drop_last": True}
    run(config, ["data.batch_size=3", "train.stop_after=3"], progress=False)
    run(config, ["data.batch_size=6", "train.change_course=true"], progress=False)
    assert column(tmp_path, "epoch") == [0, 0, 0, 1, 1]


def test_what_a_change_cannot_do_is_refused(store, other, tmp_path):
    config = config_for(store.path, tmp_path, steps=None)
    with pytest.raises(ValueError, match=r"data.weight_schedule: needs a mixture"):
        run(config, ["data.weight_schedule=[[2, [1]]]"], progress=False)
    config["data"] |= {"store": [[str(store.path), 1], [str(other.path), 1]], "eval_fraction": 0.1}
    with pytest.raises(ValueError, match=r"data.weight_schedule: .* needs train.steps"):
        run(config, ["data.weight_schedule=[[2, [1, 2]]]"], progress=False)
    run(config, ["train.stop_after=1"], progress=False)
    config["data"]["store"][1][1] = 2
    run(config, ["train.stop_after=2", "train.change_course=true"], progress=False)
    del config["data"]["store"][1]
    with pytest.raises(ValueError, match=r"data.eval_fraction: .* only with the same ones"):
        run(config, ["train.change_course=true"], progress=False)
