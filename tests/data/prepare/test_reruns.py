"""A rerun reuses finished work, and never serves stale tokens."""

import gzip
import os
import time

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
