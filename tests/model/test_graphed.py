import copy

import pytest
import torch

import varlen
from tests.model.tiny import flat_batch, gradients, random_samples, relative_error, tiny_model
from varlen.model.fixed_batch import FixedBatch
from varlen.model.loss import SummedLoss

# Batches that grow in tokens, in their longest sample and in samples, and then shrink to little.
BATCHES = [(7, 40, 19), (60, 3, 50), (100, 90, 80, 70), (300, 1), (5,) * 40, (2,), (128,), (64, 9)]


def labelled(lengths, device="cpu"):
    batch = flat_batch(random_samples(lengths, device))
    return batch | {"labels": batch["input_ids"].masked_fill(batch["position_ids"] == 0, -100)}


def test_fillers_cover_the_spare_tokens_and_change_no_sample():
    model = varlen.patch(tiny_model("llama")).base_model
    fixed, made = None, 0
    for batch in map(labelled, BATCHES * 2):
        if fixed and fixed.holds(batch):
            fixed.load(batch)
        else:
            fixed, made = FixedBatch(batch, fixed), made + 1
        bounds = fixed.inputs["cu_seq_lens_q"]
        assert bounds[-1] == fixed.tokens
        assert 0 <= bounds.diff().min() <= bounds.diff().max() <= fixed.longest
        expected = model(**batch)[0]
        torch.testing.assert_close(model(**fixed.inputs)[0][:, : expected.shape[1]], expected)
    assert made == 4


@pytest.mark.cuda
@pytest.mark.parametrize(
    "model_type",
    ["llama", "mistral", "ministral", "qwen2", "qwen3", "gemma", "gemma3_text", "granite"],
)
def test_graphs_give_the_loss_and_gradients_of_eager_launches(model_type):
    eager = varlen.patch(tiny_model(model_type).to("cuda", torch.bfloat16).train())
    graphed = copy.deepcopy(eager)
    eager_loss, graphed_loss = SummedLoss(eager), SummedLoss(graphed, graphed=True)
    for lengths in BATCHES:
        batch = labelled(lengths, "cuda")
        expected, found = eager_loss(batch), graphed_loss(batch)
        torch.testing.assert_close(found, expected, rtol=1e-2, atol=0)
        wanted, got = gradients(eager, expected), gradients(graphed, found)
        assert wanted.keys() == got.keys()
        flat = [torch.cat([grad.flatten() for grad in grads.values()]) for grads in (got, wanted)]
        assert relative_error(*flat) < 3e-2
        with torch.no_grad():  # the graphs must read the weights as they now are
            for parameter in (*eager.parameters(), *graphed.parameters()):
                parameter.mul_(0.9)


@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [
        ("gpt2", {}, "only Llama"),
        ("mixtral", {}, "without experts"),
        ("gemma2", {}, "caps its attention scores"),
        ("llama", {"attention_dropout": 0.1}, "has dropout"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rotary"),
    ],
)
def test_a_model_that_graphs_would_get_wrong_is_refused(model_type, changes, cause):
    with pytest.raises(ValueError, match=cause):
        SummedLoss(varlen.patch(tiny_model(model_type, **changes)), graphed=True)


def test_graphs_need_flash_attention_and_flat_batches(device):
    loss = SummedLoss(varlen.patch(tiny_model("llama").to(device)), graphed=True)
    with pytest.raises(ValueError, match="need FlashAttention"):
        loss(labelled((3, 4), device))
    with pytest.raises(ValueError, match="flat layout"):
        loss({"input_ids": torch.zeros(2, 3, dtype=torch.long, device=device)})
