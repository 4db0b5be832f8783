"""What all parts of files share: knowing whether their bytes have changed."""

import hashlib
from pathlib import Path


class FilePart:
    def __init__(self, path: Path, name: str | None = None) -> None:
        self.path = path
        self.name = name or str(path)
        self.size = path.stat().st_size

    def stamp(self) -> list[int] | None:
        # No program can set the change time back, as `cp -p` and `touch` do the other.
        status = self.path.stat()
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]

    def digest(self) -> str | None:
        return digest_of(self.path, 0, self.size)


def digest_of(path: Path, start: int, stop: int) -> str:
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        while start < stop and (piece := file.read(min(stop - start, 2**19))):
            digest.update(piece)
            start += len(piece)
    return digest.hexdigest()
