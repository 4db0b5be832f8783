"""Reruns, crashes, full disks and company: there is a whole store or none."""

import errno
import gzip
import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.data.prepare.making import (
    files_in,
    json_lines,
    prepare,
    prose,
    texts_of,
    write,
    write_texts,
)
from varlen import Store
from varlen.data.prepare import samples, units

SMALL = {"text": "text", "shard_mb": 0.01}
TEXTS = prose(600)


@pytest.fixture
def rows_made(monkeypatch):
    counts, make = [], samples.SampleMaker.make
    monkeypatch.setattr(
        samples.SampleMaker, "make", lambda self, rows: counts.append(len(rows)) or make(self, rows)
    )
    return counts


def test_a_rerun_does_nothing_even_if_the_file_was_saved_again(tmp_path, out, rows_made, capsys):
    prepare(write_texts(tmp_path / "a.jsonl", TEXTS), out, **SMALL)
    before = {path.name: path.stat().st_mtime_ns for path in out.iterdir()}
    rows_made.clear()
    prepare(write_texts(tmp_path / "a.jsonl", TEXTS), out, **SMALL)
    assert rows_made == []
    assert before == {path.name: path.stat().st_mtime_ns for path in out.iterdir()}
    assert "up to date" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.jsonl", "store"]


@pytest.mark.parametrize("by_stamps", [False, True])
def test_new_contents_of_the_same_size_and_time_are_noticed(tmp_path, out, by_stamps, monkeypatch):
    if by_stamps:
        monkeypatch.setattr(units, "_STAMPS_FROM_BYTES", 0)
        monkeypatch.setattr(units, "_CLOCK_TICK_NS", -(10**9))
    file = write_texts(tmp_path / "a.jsonl", ["old"])
    old, status = prepare(file, out), file.stat()
    time.sleep(0.02)
    os.utime(write_texts(file, ["new"]), ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(ValueError, match=r"other input.*--overwrite"):
        prepare(file, out)
    write(out / "notes.txt", "mine")
    assert texts_of(prepare(file, out, overwrite=True)) == ["new"]
    assert texts_of(old) == ["old"]
    assert sorted(name.split("-")[0] for name in files_in(out)) == [
        "manifest.json",
        "notes.txt",
        "shard",
        "tokenizer",
    ]


def test_other_options_or_other_rows_need_overwrite(out):
    prepare([{"text": "a"}], out)
    assert texts_of(prepare([{"text": "a"}], out)) == ["a"]
    with pytest.raises(ValueError, match="other options"):
        prepare([{"text": "a"}], out, eos=False)
    with pytest.raises(ValueError, match="other input"):
        prepare([{"text": "b"}], out)


@pytest.mark.parametrize("name", ["thesis.txt", "manifest.json"])
def test_a_folder_that_is_no_store_is_left_alone(out, name):
    write(out / name, "{}")
    with pytest.raises(ValueError, match="not a store"):
        prepare([{"text": "a"}], out, overwrite=True)
    assert files_in(out) == {name: b"{}"}


def test_overwrite_repairs_a_damaged_store(tmp_path, out):
    file = write_texts(tmp_path / "a.jsonl", ["abc"])
    prepare(file, out)
    (shard,) = out.glob("shard-*")
    shard.write_bytes(shard.read_bytes().replace(b"b\0", b"x\0"))
    assert texts_of(prepare(file, out, overwrite=True)) == ["abc"]
    shard.unlink()
    with pytest.raises(ValueError, match=rf"{shard.name}.*--overwrite"):
        prepare(file, out)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_an_interrupted_run_goes_on_from_its_finished_shards(
    tmp_path, out, name, rows_made, monkeypatch
):
    data = json_lines({"text": text, "label": text[0]} for text in TEXTS).encode()
    file = write(tmp_path / name, gzip.compress(data) if name.endswith("gz") else data)
    options = SMALL | {"label": "label"}
    prepare(file, tmp_path / "unbroken", **options)
    write_block = units.UnitRunner._write

    def interrupted(self, claim, block, made):
        if (
            made.ids.rows
            and bytes(made.ids.values[:4].tolist()) > b"400 " > b"399 "
            and len(rows_made) > 8
        ):
            raise KeyboardInterrupt
        write_block(self, claim, block, made)

    rows_made.clear()
    with monkeypatch.context() as patch:
        patch.setattr(units.UnitRunner, "_write", interrupted)
        with pytest.raises(KeyboardInterrupt):
            prepare(file, out, **options)
    assert not out.exists()
    rows_made.clear()
    prepare(file, out, **options)
    assert 0 < sum(rows_made) < 350
    assert files_in(out) == files_in(tmp_path / "unbroken")


def test_unfinished_work_on_old_contents_is_not_reused(tmp_path, out):
    file = write(tmp_path / "a.jsonl", json_lines({"text": text} for text in TEXTS) + "{")
    with pytest.raises(ValueError, match=r"a\.jsonl:601"):
        prepare(file, out, **SMALL)
    changed = [text.replace("0", "9") for text in TEXTS]
    assert texts_of(prepare(write_texts(file, changed), out, **SMALL)) == changed


def test_a_file_that_changes_under_the_run_is_refused(tmp_path, out, monkeypatch):
    file, make = write_texts(tmp_path / "a.jsonl", ["a"]), samples.SampleMaker.make
    monkeypatch.setattr(
        samples.SampleMaker, "make", lambda *args: write_texts(file, ["bb"]) and make(*args)
    )
    with pytest.raises(ValueError, match="changed while it was being read"):
        prepare(file, out)


def test_two_runs_into_one_folder_leave_one_whole_store(tmp_path):
    inputs = [TEXTS[:200], TEXTS[200:400]]
    files = [write_texts(tmp_path / f"{at}.jsonl", texts) for at, texts in enumerate(inputs)]
    for overwrite in (False, True):
        out, start = tmp_path / str(overwrite), threading.Barrier(2)

        def run(file, out=out, start=start, overwrite=overwrite):
            start.wait()
            return texts_of(prepare(file, out, overwrite=overwrite, **SMALL))

        with ThreadPoolExecutor(2) as pool:
            runs = [pool.submit(run, file) for file in files]
        errors = [str(run.exception()) for run in runs if run.exception()]
        assert len(errors) == (not overwrite)
        assert all("--overwrite" in error for error in errors)
        assert all(
            run.exception() or run.result() == texts
            for run, texts in zip(runs, inputs, strict=True)
        )
        Store(out).verify()
        assert texts_of(Store(out)) in inputs


# It forks for each line that it reads, so that many runs share one start-up.
SERVER = """
import os, resource, sys
import varlen.data.prepare.job
from varlen.cli import main
for line in sys.stdin:
    limit, *args = line.rstrip("\\n").split("\\t")
    if (child := os.fork()) == 0:
        print(os.getpid(), flush=True)
        if int(limit):
            resource.setrlimit(resource.RLIMIT_FSIZE, (int(limit), int(limit)))
        try:
            main(args)
        except SystemExit as end:
            os._exit(end.code)
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    print("ended", flush=True)
    sys.stdin.readline()
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.fixture(scope="module")
def run_apart():
    """run_apart(file, out) is the command's exit code and errors, in a process of its own."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", SERVER], text=True, bufsize=1, **pipes) as server:
        os.set_blocking(server.stderr.fileno(), False)

        def run(file, out, kill_after=None, file_limit=0):
            options = [
                "--tokenizer",
                "bytes",
                "--text",
                "text",
                "--shard-mb",
                "0.01",
                "--overwrite",
                "--quiet",
            ]
            print(file_limit, "prepare", file, "--out", out, *options, sep="\t", file=server.stdin)
            child = int(server.stdout.readline())
            if kill_after is not None:
                time.sleep(kill_after)
                os.kill(child, signal.SIGKILL)  # It is not reaped yet, so the id is still its own.
            server.stdout.readline()
            print(file=server.stdin)
            return int(server.stdout.readline()), (server.stderr.buffer.read() or b"").decode()

        yield run


def test_sigkill_at_any_moment_leaves_a_whole_store(tmp_path, out, run_apart):
    versions = [TEXTS, [text.upper() for text in TEXTS]]
    files = [write_texts(tmp_path / f"{at}.jsonl", texts) for at, texts in enumerate(versions)]
    start = time.perf_counter()
    assert run_apart(files[0], tmp_path / "timed") == (0, "")
    seconds, rng = time.perf_counter() - start, random.Random(0)
    held, kills = None, 0
    for _ in range(30):
        wanted = 0 if held != 0 else 1
        code, _ = run_apart(files[wanted], out, kill_after=rng.uniform(0, seconds))
        kills += code == -signal.SIGKILL
        assert out.exists() or held is None
        if out.exists():
            Store(out).verify()
            held = versions.index(texts_of(Store(out)))
        assert code != 0 or held == wanted
    assert kills >= 5
    assert run_apart(files[0], out) == (0, "")
    assert files_in(out) == files_in(tmp_path / "timed")
    assert not list(tmp_path.glob(".*"))


def test_a_kill_between_any_two_renames_leaves_a_whole_store(tmp_path, out, monkeypatch):
    old, new = TEXTS[:100], TEXTS[100:200]
    prepare(write_texts(tmp_path / "a.jsonl", old), out, **SMALL)
    seen, replace = [], os.replace

    def watched(source, target):
        replace(source, target)
        if target.parent == out:
            seen.append(texts_of(Store(out)))

    monkeypatch.setattr(os, "replace", watched)
    prepare(write_texts(tmp_path / "a.jsonl", new), out, overwrite=True, **SMALL)
    assert len(seen) >= 3
    assert seen == [old] * (len(seen) - 1) + [new]


@pytest.mark.parametrize("file_limit", [50, 3000, 15_000])
def test_a_failed_write_is_one_message_and_the_old_store_survives(
    tmp_path, out, run_apart, file_limit
):
    prepare([{"text": "old"}], out)
    file = write_texts(tmp_path / "a.jsonl", TEXTS)
    code, errors = run_apart(file, out, file_limit=file_limit)
    assert (code, errors.count("\n")) == (1, 1)
    assert str(tmp_path) in errors
    assert os.strerror(errno.EFBIG) in errors
    assert texts_of(Store(out)) == ["old"]
    assert run_apart(file, out) == (0, "")
    assert texts_of(Store(out)) == TEXTS


@pytest.mark.parametrize("syncs_before", [0, 1, 4, 5, 6])
def test_a_disk_that_is_full_only_at_the_sync_spares_the_old_store(
    tmp_path, out, syncs_before, monkeypatch
):
    prepare([{"text": "old"}], out)
    left = iter(range(syncs_before))

    def fsync(_):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space left"):
        prepare(write_texts(tmp_path / "a.jsonl", TEXTS[:110]), out, overwrite=True, **SMALL)
    assert texts_of(Store(out)) == ["old"]


RANK = """
import os, sys, time, varlen
from pathlib import Path
from varlen.data.prepare.samples import SampleMaker
file, out = sys.argv[1:]
make = SampleMaker.make
def in_company(self, rows):
    Path(f"{file}.{os.environ['RANK']}").touch()
    while len(list(Path(file).parent.glob("*.jsonl.*"))) < 3:
        time.sleep(0.01)
    return make(self, rows)
SampleMaker.make = in_company
store = varlen.prepare(file, out, tokenizer="bytes", text="text", label="label", shard_mb=0.002, on_error="skip")
assert len(store) == 600
"""


def test_ranks_share_the_work_and_write_what_one_process_would(tmp_path, out):
    rows = json_lines({"text": text, "label": f"class {len(text) % 5}"} for text in TEXTS)
    file = write(tmp_path / "a.jsonl", rows + "{\n")
    prepare(file, tmp_path / "alone", text="text", label="label", shard_mb=0.002, on_error="skip")
    # No rank gets past its first block until each has one, so none can do all the work.
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=3",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    done = subprocess.run(
        [*launch, write(tmp_path / "rank.py", RANK), file, out],
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("600 samples") == 1
    assert files_in(out) == files_in(tmp_path / "alone")
    assert not list(tmp_path.glob(".*"))
