"""The one-copy transfer. On the CPU it runs the same code, less the pinning and the stream."""

import io

import pytest
import torch

import varlen
from tests.data.loader.stores import contents
from varlen import Loader
from varlen.data.loader.transfer import Transfer


def loader_through_transfer(store, device, **options):
    loader = Loader(store, device=device, **options)
    loader._transfer = Transfer(device)
    return loader


@pytest.mark.parametrize(
    "options",
    [{"max_tokens": 256}, {"batch_size": 5, "layout": "padded"}, {"batch_size": 3, "threads": 3}],
    ids=str,
)
def test_kept_batches_equal_the_hosts(small, device, options):
    host, moved = Loader(small, **options), loader_through_transfer(small, device, **options)
    host._with_loss_positions = moved._with_loss_positions = True
    kept = [batch for _ in range(3) for batch in moved]
    for batch, expected in zip(kept, [batch for _ in range(3) for batch in host], strict=True):
        assert contents(batch) == contents(expected)
        assert batch._loss_positions.tolist() == expected._loss_positions.tolist()
        tensors = [v for v in batch.values() if torch.is_tensor(v)] + [batch._loss_positions]
        assert {tensor.device.type for tensor in tensors} == {device.type}
        assert batch.sample_ids.device.type == batch.lengths.device.type == "cpu"
    torch.save(kept[0], io.BytesIO())


def test_writing_to_one_tensor_does_not_spoil_another_for_autograd(small, device):
    batch = next(iter(loader_through_transfer(small, device, max_tokens=64)))
    table = torch.zeros(256, 1, device=device, requires_grad=True)
    looked_up = torch.nn.functional.embedding(batch["input_ids"], table)
    batch["labels"].zero_()
    looked_up.sum().backward()
    assert table.grad.sum() == batch["input_ids"].numel()


def test_a_filler_with_no_float_labels_is_moved(tmp_path, device):
    rows = [{"text": "abc", "y": 0.5}]
    store = varlen.prepare(rows, tmp_path / "store", tokenizer="bytes", text="text", label="y")
    options = {"batch_size": 1, "layout": "padded", "rank": 1, "world_size": 2}
    (filler,) = loader_through_transfer(store, device, **options)
    torch.testing.assert_close(filler["labels"], torch.empty(0, device=device))


def test_send_takes_any_tensors(device):
    tensors = [
        torch.tensor([True, False, True]),
        torch.tensor(3),
        torch.ones(2, 0),
        torch.rand(5, 3).bfloat16().T,
        torch.arange(7).expand(2, 7),
        torch.empty(0, dtype=torch.int64),
    ]
    transfer = Transfer(device)
    for sent, tensor in zip(transfer.send(tensors), tensors, strict=True):
        torch.testing.assert_close(sent, tensor.to(device), rtol=0, atol=0)
    assert transfer.send([]) == []


@pytest.mark.cuda
@pytest.mark.parametrize("own_stream", [False, True])
def test_batches_are_right_while_the_gpu_lags_behind(long_tail, own_stream):
    """The host runs far ahead and drops each batch at once, so any early reuse of memory shows."""
    expected = [int(batch["input_ids"].sum()) for batch in Loader(long_tail, max_tokens=65536)]
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        sums = []
        for batch in Loader(long_tail, max_tokens=65536, device="cuda"):
            torch.cuda._sleep(2_000_000)
            sums.append(batch["input_ids"].sum())
        assert torch.stack(sums).tolist() == expected


@pytest.mark.cuda
def test_a_batch_takes_one_pinned_copy_and_no_sync(long_tail):
    running = iter(Loader(long_tail, max_tokens=4096, device="cuda"))
    for _ in range(20):
        next(running)
    torch.cuda.synchronize()
    with torch.profiler.profile() as profile:
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(10):
                next(running)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    copies = [event.name for event in profile.events() if event.name.startswith("Memcpy")]
    assert copies == ["Memcpy HtoD (Pinned -> Device)"] * 10
