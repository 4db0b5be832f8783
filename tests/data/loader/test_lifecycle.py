"""Threads, memory, forks and signals."""

import gc
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from tests.data.loader.stores import contents, sample_ids, scrambled, token_store
from varlen import Loader


def loader_threads():
    names = []
    for task in Path("/proc/self/task").iterdir():
        try:
            names.append((task / "comm").read_text())
        except OSError:
            continue
    return names.count("varlen-loader\n")


def soon(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)
    return condition()


def test_kept_batches_and_kept_slices_stay_intact(small):
    loader = Loader(small, max_tokens=64, threads=2, prefetch=2)
    kept, slices = [], []
    for _ in range(3):
        for k, batch in enumerate(loader):
            if k % 3 == 0:
                kept.append((batch, contents(batch)))
            elif k % 3 == 1:
                slices.append(
                    (batch["input_ids"][0, 1:].numpy(), batch["input_ids"][0, 1:].tolist())
                )
    del loader
    gc.collect()
    assert all(contents(batch) == before for batch, before in kept)
    assert all(view.tolist() == before for view, before in slices)


def test_threads_live_only_during_a_pass(small):
    gc.collect()
    before = loader_threads()
    loader = Loader(small, batch_size=1, threads=3)
    assert loader_threads() == before
    for _ in loader:
        assert soon(lambda: loader_threads() == before + 3)
        break
    assert soon(lambda: loader_threads() == before)


def exit_code_of_child(body):
    """0 if `body` returns True in a forked child."""
    child = os.fork()
    if child == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os._exit(0 if body() else 1)
        finally:
            os._exit(2)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_finishes_the_pass_and_starts_another(small):
    reference = Loader(small, batch_size=2)
    first, second = sample_ids(reference), sample_ids(reference)
    loader = Loader(small, batch_size=2, threads=2)
    running = iter(loader)
    next(running)

    def goes_on():
        return sample_ids(running) == first[2:] and sample_ids(loader) == second

    assert exit_code_of_child(goes_on) == 0
    assert exit_code_of_child(lambda: running.close() is None) == 0
    assert goes_on()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_ctrl_c_stops_a_pass_and_its_threads(long_tail):
    def is_interrupted():
        loader = Loader(long_tail, max_tokens=2**20, threads=2)
        signal.signal(signal.SIGPROF, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_PROF, 0.05)
        try:
            while True:
                for _ in loader:
                    pass
        except KeyboardInterrupt:
            pass
        return soon(lambda: loader_threads() == 0) and len(sample_ids(loader)) == len(long_tail)

    assert exit_code_of_child(is_interrupted) == 0


@pytest.mark.parametrize("threads", [0, 2])
def test_a_shard_cut_short_during_a_pass_is_named(tmp_path, threads):
    store = token_store(tmp_path / "store", scrambled(5000, 10, 100))
    running = iter(Loader(store, max_tokens=256, threads=threads))
    next(running)
    (shard,) = store.path.glob("shard*")
    os.truncate(shard, 100)
    with pytest.raises(ValueError, match=shard.name):
        list(running)


def test_empty_samples_of_a_megatron_pair_come_too(tmp_path):
    lengths = np.array([0, 3, 0, 0, 2], np.int32)
    np.arange(5, dtype=np.uint16).tofile(tmp_path / "pair.bin")
    header = b"MMIDIDX\0\0" + (1).to_bytes(8, "little") + b"\x08" + np.array([5, 6]).tobytes()
    starts = 2 * (lengths.cumsum(dtype=np.int64) - lengths)
    index = lengths.tobytes() + starts.tobytes() + np.arange(6).tobytes()
    (tmp_path / "pair.idx").write_bytes(header + index)
    for options in ({"max_tokens": 3}, {"batch_size": 1}, {"batch_size": 2, "layout": "padded"}):
        batches = list(Loader(tmp_path / "pair", **options))
        assert sorted(sample_ids(batches)) == [0, 1, 2, 3, 4]
        assert sum(batch.step_loss_tokens for batch in batches) == 3
        assert all(batch["input_ids"].numel() for batch in batches)
