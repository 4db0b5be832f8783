import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.data.loader.stores import scrambled, token_store
from varlen import Loader, Store

pytest.importorskip("lightning")
pytest.importorskip("accelerate")

from tests.examples import trainer_runs

pytestmark = [
    pytest.mark.parametrize("trainer", ["hf", "lightning"]),
    pytest.mark.filterwarnings("ignore:::lightning"),
]
on_the_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="compares CPU runs in fp32")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from transformers import LlamaConfig, LlamaForCausalLM

    folder = tmp_path_factory.mktemp("trainers")
    store = token_store(folder / "store", scrambled(52, 4, 20))
    # Six steps an epoch, the last with a filler.
    assert len(Loader(store, max_tokens=64)) == 11
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=1, **sizes))
    model.save_pretrained(folder / "model")
    return folder


@pytest.fixture(scope="module")
def alone(folder):
    return {
        name: trainer_runs.whole_and_broken(name, folder, "one") for name in ("hf", "lightning")
    }


@pytest.fixture(scope="module")
def first_legs(folder):
    return {name: trainer_runs.run(name, folder, "moved", 2)[0] for name in ("hf", "lightning")}


@pytest.fixture(scope="module")
def ranks(folder, first_legs):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    command += ["--local-addr=127.0.0.1", "-m", "tests.examples.trainer_runs", folder]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]


def two_epochs(folder):
    return sorted([sample["input_ids"].tolist() for sample in Store(folder / "store")] * 2)


@on_the_cpu
def test_one_process_resumes_exactly(trainer, folder, alone):
    (samples, weights), (resumed_samples, resumed_weights) = alone[trainer]
    assert sorted(samples[:104]) == two_epochs(folder)
    assert resumed_samples == samples
    assert torch.equal(resumed_weights, weights)


@on_the_cpu
def test_a_second_crash_before_the_next_checkpoint_loses_nothing(trainer, folder, alone):
    for crash_after in (3, 3, None):
        _, weights = trainer_runs.run(trainer, folder, "twice", crash_after, save_every=2)
    assert torch.equal(weights, alone[trainer][0][1])


@on_the_cpu
def test_a_resume_at_an_epochs_end_runs_all_of_a_longer_next_one(trainer, folder, tmp_path):
    loader = Loader(
        token_store(tmp_path / "store", scrambled(24, 10, 40)), max_tokens=64, batches_per_step=2
    )
    assert [len(list(loader)) for _ in range(2)] == [9, 10]
    (tmp_path / "model").symlink_to(folder / "model")
    legs = [trainer_runs.run(trainer, tmp_path, "longer", after)[0] for after in (5, 7, None)]
    assert sorted([sample for leg in legs for sample in leg][:48]) == two_epochs(tmp_path)


@on_the_cpu
def test_two_processes_share_the_samples_and_resume_exactly(trainer, folder, ranks):
    for (samples, weights), (resumed_samples, resumed_weights), _ in (r[trainer] for r in ranks):
        assert resumed_samples == samples
        assert torch.equal(resumed_weights, weights)
    assert sorted(ranks[0][trainer][0][0] + ranks[1][trainer][0][0]) == two_epochs(folder)


@on_the_cpu
def test_two_processes_take_over_from_one(trainer, folder, first_legs, ranks):
    moved = [rank[trainer][2] for rank in ranks]
    assert sorted(first_legs[trainer] + moved[0][0] + moved[1][0]) == two_epochs(folder)
    torch.testing.assert_close(moved[0][1], ranks[0][trainer][0][1], rtol=0, atol=1e-6)


@pytest.mark.cuda
def test_one_gpu_resumes_with_the_right_samples(trainer, folder):
    if torch.cuda.device_count() > 1:
        pytest.skip("needs CUDA_VISIBLE_DEVICES to name one GPU")
    before, _ = trainer_runs.run(trainer, folder, "gpu", crash_after=3)
    after, weights = trainer_runs.run(trainer, folder, "gpu")
    assert sorted((before + after)[:104]) == two_epochs(folder)
    assert weights.isfinite().all()
