"""Files and folders that appear whole or not at all, also after a power cut."""

import contextlib
import os
import shutil
from pathlib import Path


def draft_of(path: Path) -> Path:
    """Where `path` is written before `publish`. Whatever is found there is left from a crash."""
    return path.with_name(f".{path.name}.partial")


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(path: Path) -> None:
    """Moves the draft of `path` into place."""
    draft = draft_of(path)
    for written in draft.rglob("*"):
        if written.is_file():  # safetensors ignores the umask, and shuts out all other users
            with contextlib.suppress(OSError):  # some network disks have no modes
                written.chmod(draft.stat().st_mode & 0o666)
        flush(written)
    flush(draft)
    if draft.is_dir():
        remove_folder(path)
    draft.replace(path)
    flush(path.parent)


def write_whole(path: Path, content: bytes) -> None:
    draft_of(path).write_bytes(content)
    publish(path)


def start_folder(path: Path) -> Path:
    """An empty draft of the folder `path`."""
    draft = draft_of(path)
    remove_folder(draft)
    draft.mkdir(parents=True)
    return draft


def remove_folder(path: Path) -> None:
    """Renames first, so that a half-removed folder never has its old name."""
    doomed = draft_of(path.with_name("removed"))
    if doomed.exists():
        shutil.rmtree(doomed)
    if path.exists():
        shutil.rmtree(path.rename(doomed))
