"""Where unfinished work lies, and how processes share it.

Processes coordinate through file locks alone. Whoever holds a unit's lock works on it; a process
that dies gives its locks up, and another goes on. So ranks need no connection, none waits for a
dead one, and it does not matter whether one rank calls `prepare` or all do.
"""

import errno
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

INSIDE_NAME = ".varlen-work"


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        os.close(descriptor)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """A failed write, unlike a failed open, does not say which file it was."""
    try:
        yield
    except OSError as error:
        if error.filename is None and error.errno is not None:
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from None
        raise


def _flock(file: IO[bytes], operation: int) -> bool:
    """False if another process holds the lock and `operation` does not wait."""
    try:
        fcntl.flock(file, operation)
    except BlockingIOError:
        return False
    except OSError as error:
        # Without locks, processes repeat each other's work, under names of their own.
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
            raise
    return True


def _is_at(file: IO[bytes], path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


class WorkFolder:
    """A hidden folder beside the store, on the same file system. The last to leave removes it."""

    def __init__(self, out: Path) -> None:
        is_fixed = out.is_dir() and (os.path.ismount(out) or not os.access(out.parent, os.W_OK))
        self.path = (
            out / INSIDE_NAME if is_fixed else out.with_name(f".{out.name[:200]}{INSIDE_NAME}")
        )
        self._presence = self.path / "users.lock"

    @contextmanager
    def entered(self) -> Iterator[None]:
        presence = self._join()
        succeeded = False
        try:
            yield
            succeeded = True
        finally:
            presence.close()
            self.remove_if_unused(keep_finished=not succeeded)

    def _join(self) -> IO[bytes]:
        while True:
            self.path.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                presence = self._presence.open("a+b")
                _flock(presence, fcntl.LOCK_SH)
                if _is_at(presence, self._presence):
                    return presence
                presence.close()  # The last user removed the folder while we waited.

    def remove_if_unused(self, keep_finished: bool = False) -> None:
        with suppress(OSError), self._presence.open("a+b") as presence:
            if not _flock(presence, fcntl.LOCK_EX | fcntl.LOCK_NB) or not _is_at(
                presence, self._presence
            ):
                return
            if keep_finished and any(self.path.glob("*.unit")):
                return
            for path in self.path.iterdir():
                if path != self._presence:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
            self._presence.unlink()
        with suppress(OSError):
            self.path.rmdir()  # Only now, as NFS keeps a name for a deleted file while it is open.

    def lock(self, name: str, wait: bool) -> IO[bytes] | None:
        """The lock lasts until the file that this returns is closed."""
        file = (self.path / f"{name}.lock").open("a+b")
        if _flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB)):
            return file
        file.close()
        return None

    def new_name(self) -> Path:
        return self.path / secrets.token_hex(12)

    def replace(self, target: Path, contents: bytes) -> None:
        """After a crash or a power cut, `target` is the old file or the new one."""
        temporary = self.new_name()
        with naming(target):
            temporary.write_bytes(contents)
        sync(temporary)
        temporary.replace(target)
