"""Muon and the warm-up, stable, decay schedule, and what happens to a user's own of those names."""

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from tests.train import jobs
from tests.train.cases import BERT, GPT2, LLAMA, column, config_for, fresh, mean_loss
from tests.train.cases import samples_of_steps as steps_in
from varlen.train import dry_run, optimizers, run, schedules
from varlen.train.loop import lr_factor
from varlen.train.optimizer import hidden_matrices, make_optimizer
from varlen.train.settings import load_config

STEPS = 6
MUON = {"name": "muon", "lr": 1e-2, "weight_decay": 0.1}


def config_with(store, out, model=LLAMA, **sections):
    steady = {"optimizer": MUON, "schedule": {"name": "constant", "warmup_steps": 0}}
    return config_for(store.path, out, model, steps=STEPS) | steady | sections


def checked(**sections):
    return load_config({"model": {"config": LLAMA}, "data": {"store": "unread"}} | sections)


def torchs_own(hidden, others, **keys):
    rest = [
        {"params": [p for p in others if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in others if p.ndim == 1], "weight_decay": 0.0},
    ]
    adam = {key: keys.pop(key) for key in ("betas", "eps") if key in keys}
    muon = torch.optim.Muon(hidden, 1e-2, 0.1, adjust_lr_fn="match_rms_adamw", **keys)
    return muon, torch.optim.AdamW(rest, 1e-2, fused=True, **adam)


def plain_losses(model, store, noise=0.0):
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    hidden = [trained.pop(name) for name in list(trained) if "_proj" in name]
    both, losses = torchs_own(hidden, list(trained.values())), []
    draws = torch.Generator().manual_seed(0)
    for _, samples in zip(range(STEPS), steps_in(store), strict=False):
        loss = mean_loss(model, samples)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for p in hidden:
            p.grad *= 1 + noise * torch.randn(p.shape, generator=draws)
        for optimizer in both:
            optimizer.step()
        model.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


def oracle(make_model, store):
    """A plain loop's losses, and its own error. Muon rounds each gradient to bf16, so another order
    of sums may move any entry by that rounding's 2^-9, and the loop is run with that done too."""
    losses = plain_losses(make_model(), store)
    return losses, (plain_losses(make_model(), store, 2**-9) - losses).abs().max().item()


def assert_near(out, losses, error):
    assert losses[0] - losses[-1] > 20 * error  # or the bound would say nothing
    torch.testing.assert_close(torch.tensor(column(out)), losses, rtol=0, atol=error)


@pytest.fixture(scope="module")
def plain(store):
    return oracle(lambda: fresh(LLAMA), store)


def test_muon_equals_a_plain_loop_and_resumes_exactly(store, plain, tmp_path):
    whole = run(config_with(store, tmp_path / "whole"), progress=False).out
    assert_near(whole, *plain)
    run(config_with(store, tmp_path / "broken"), ["train.stop_after=3"], progress=False)
    broken = run(config_with(store, tmp_path / "broken"), progress=False).out
    assert column(broken) == column(whole)
    first, second = ((out / "final" / "model.safetensors").read_bytes() for out in (whole, broken))
    assert first == second


def test_muon_on_two_ranks_and_with_lora(store, plain, tmp_path):
    fresh(LLAMA).save_pretrained(tmp_path / "base")
    model = {"name": str(tmp_path / "base"), "lora": {"rank": 3}}

    def with_adapter():
        base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        torch.manual_seed(0)
        lora = peft.LoraConfig(r=3, lora_alpha=32, target_modules="all-linear")
        return peft.get_peft_model(base, lora)

    def stopped(config):
        return config | {"train": config["train"] | {"stop_after": 3}}

    whole, broken, moved = (config_with(store, tmp_path / n) for n in ("whole", "broken", "moved"))
    lone, sharded = (config_with(store, tmp_path / n) | {"model": model} for n in ("1", "2"))
    configs = [whole, stopped(broken), broken, stopped(moved), sharded]
    jobs.finish(2, tmp_path, jobs.train_each, configs)
    assert_near(tmp_path / "whole", *plain)
    assert column(tmp_path / "broken") == column(tmp_path / "whole")
    assert_near(run(moved, progress=False).out, *plain)
    adapted = oracle(with_adapter, store)
    assert_near(run(lone, progress=False).out, *adapted)
    assert_near(tmp_path / "2", *adapted)


KEYS = {"momentum": 0.8, "nesterov": False, "ns_steps": 3, "betas": (0.7, 0.9), "eps": 1e-3}
# Rows that two and four ranks do not divide, and fewer rows than ranks.
SHAPES = {"a": (7, 5), "b": (1, 9), "c": (8, 8), "d": (3, 12), "e": (6, 2), "table": (9, 4)}
SHAPES |= {"norm": (5,)}


def assert_updates_are_torchs(place=lambda x: x, whole=lambda x: x):
    """Given the same gradients, Muon's to the bit. In the second step one matrix has none."""
    draws = torch.Generator().manual_seed(0)
    expected = {n: nn.Parameter(torch.randn(shape, generator=draws)) for n, shape in SHAPES.items()}
    found = {n: nn.Parameter(place(p.detach().clone())) for n, p in expected.items()}
    ours = make_optimizer(found, set("abcde"), checked(optimizer=MUON | KEYS).optimizer)
    both = torchs_own([expected[n] for n in "abcde"], [expected["table"], expected["norm"]], **KEYS)
    for step in range(3):
        for name, p in expected.items():
            p.grad = None if (step, name) == (1, "c") else torch.randn(p.shape, generator=draws)
            found[name].grad = None if p.grad is None else place(p.grad.clone())
        for optimizer in (ours, *both):
            optimizer.step()
    for name in "abcde":
        assert whole(found[name]).equal(expected[name]), name
    for name in ("table", "norm"):
        torch.testing.assert_close(whole(found[name]), expected[name])


def updates_on_meshes():
    dist.init_process_group("gloo")
    for shape, placements in [((4,), [Shard(0)]), ((2, 2), [Replicate(), Shard(0)])]:
        mesh = init_device_mesh("cpu", shape)
        assert_updates_are_torchs(
            lambda x, m=mesh, p=placements: distribute_tensor(x, m, p), lambda x: x.full_tensor()
        )
    dist.destroy_process_group()


def test_each_key_reaches_torchs_optimizers_on_any_mesh(tmp_path):
    assert_updates_are_torchs()
    jobs.finish(4, tmp_path, updates_on_meshes)


def test_embeddings_heads_and_all_that_is_no_matrix_are_left_to_adamw():
    def last_names(model):
        return {name.split(".0.")[1].removesuffix(".weight") for name in hidden_matrices(model)}

    gpt2 = {"attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"}
    assert last_names(fresh(GPT2, tie_word_embeddings=False)) == gpt2
    bert = {f"attention.self.{name}" for name in ("query", "key", "value")}
    bert |= {"attention.output.dense", "intermediate.dense", "output.dense"}
    assert last_names(fresh(BERT, "AutoModelForSequenceClassification")) == bert
    mixture = LLAMA | {"model_type": "gpt_oss", "num_hidden_layers": 1, "num_local_experts": 4}
    assert last_names(fresh(mixture)) == {"mlp.router", *(f"self_attn.{x}_proj" for x in "qkvo")}


@pytest.mark.parametrize(
    ("hidden", "keys", "message"),
    [
        ("", {}, "optimizer: muon is for the matrices .* Set optimizer.name=adamw"),
        ("w", {"momentum": 1}, "optimizer: momentum must be below 1, got 1"),
        ("w", {"ns_steps": 100}, "optimizer: ns_steps must be below 100"),
        ("w", {"ns_step": 3}, r"Did you mean optimizer.ns_steps\?"),
        ("w", {"name": "moun"}, r"Did you mean muon\?"),
    ],
)
def test_muon_refuses(hidden, keys, message):
    trained = {"w": nn.Parameter(torch.ones(2, 2))}
    with pytest.raises(ValueError, match=message):
        make_optimizer(trained, set(hidden), checked(optimizer=MUON | keys).optimizer)


def factors(steps, **keys):
    schedule = checked(schedule={"name": "wsd"} | keys).schedule
    return [lr_factor(schedule, step, steps) for step in range(1, steps + 1)]


@pytest.mark.parametrize("decay", ["cosine", "linear", "1-sqrt"])
@pytest.mark.parametrize(("warmup", "length", "floor"), [(4, 9, 0), (0, 1, 0), (5, 25, 0.2)])
def test_wsd_is_that_of_transformers(decay, warmup, length, floor):
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    theirs = transformers.get_wsd_schedule(
        optimizer, warmup, length, 30, decay_type=decay, min_lr_ratio=floor
    ).lr_lambdas[0]
    ours = factors(30, warmup_steps=warmup, decay_steps=length, decay=decay, final_ratio=floor)
    assert ours[warmup:] == pytest.approx([theirs(step) for step in range(warmup, 30)])
    assert ours[:warmup] == [step / warmup for step in range(1, warmup + 1)]


def test_wsd_decays_over_the_last_fifth_and_never_over_more_than_the_run():
    assert factors(20, warmup_steps=0, decay="linear") == [1] * 17 + [0.75, 0.5, 0.25]
    assert factors(5, warmup_steps=1, decay="linear", decay_steps=99) == [1, 1, 0.75, 0.5, 0.25]
    with pytest.raises(ValueError, match=r"schedule\.decay_steps: must be an integer of at least"):
        factors(5, decay_steps=0)


def test_a_warmup_longer_than_the_run_gets_a_notice(store, tmp_path, capsys):
    config = config_for(store.path, tmp_path, steps=2)
    dry_run(config, ["schedule.warmup_steps=2"])
    assert "warmup_steps" not in capsys.readouterr().err
    notice = "warmup_steps is 8, but the run has 2 steps: the learning rate rises to only 25% of"
    dry_run(config, ["schedule.warmup_steps=8"])
    assert notice in capsys.readouterr().err
    out = run(config, ["schedule.warmup_steps=8"]).out
    assert notice in capsys.readouterr().out
    assert max(column(out, "lr")) == 0.25 * config["optimizer"]["lr"]


def test_a_decay_that_rises_gets_a_notice(store, tmp_path, capsys):
    config = config_for(store.path, tmp_path)
    dry_run(config, ["schedule.final_ratio=1"])
    assert "final_ratio" not in capsys.readouterr().err
    dry_run(config, ["schedule.final_ratio=10"])
    assert "does not decay, but rises toward 10 times optimizer.lr" in capsys.readouterr().err

    @schedules.register("down_by")
    def down_by(step, steps, final_ratio: float):
        return final_ratio ** (-step / steps)

    dry_run(config, ["schedule.name=down_by", "schedule.final_ratio=10"])
    assert "final_ratio" not in capsys.readouterr().err


def test_a_users_own_muon_and_wsd_win_and_get_the_usual_groups(store, tmp_path):
    seen = []

    def own(groups, lr, own_key: int):
        seen.extend((sorted(group), {p.ndim for p in group["params"]}) for group in groups)
        return torch.optim.SGD(groups, lr)

    if "muon" not in optimizers:  # as in a notebook's cell that may run twice
        optimizers.register("muon")(own)
    schedules.register("wsd")(lambda step, steps: 0.25)
    sections = {"optimizer": MUON | {"own_key": 1}, "schedule": {"name": "wsd"}}
    out = run(config_with(store, tmp_path, **sections), ["train.steps=2"], progress=False).out
    assert seen == [(["params", "weight_decay"], {2}), (["params", "weight_decay"], {1})]
    assert column(out, "lr") == [0.25e-2] * 2
    with pytest.raises(KeyError, match="'muon' is already registered to own"):
        optimizers.register("muon")(own)
