"""From the files, folders and globs that the user gave to the files to read."""

import errno
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any

from varlen.data.prepare.inputs.remote_path import AnyPath, Fetcher, RemotePath
from varlen.data.prepare.options import Format, Reading
from varlen.data.remote import Remote, RemoteError, RemoteNotFoundError, is_url
from varlen.data.spelling import option
from varlen.data.store import manifest
from varlen.data.store.printing import counted

_SUFFIXES: dict[str, Format] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson", ".jsonlines"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather"), "arrow"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "excel"),
    **dict.fromkeys((".txt", ".text"), "lines"),
    **dict.fromkeys((".conll", ".conllx", ".iob", ".iob2", ".bio"), "conll"),
    ".conllu": "conllu",
}
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
# What `datasets` and the hub keep beside the data.
_NOT_DATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}

_MAGIC = re.compile(r"[*?[]")
_in_order = partial(sorted, key=attrgetter("parts"))

Say = Callable[[str], None]


def format_by_name(path: AnyPath | Remote) -> Format | None:
    stem, dot, suffix = _COMPRESSED.sub("", path.name.lower()).rpartition(".")
    return _SUFFIXES.get(dot + suffix) if stem else None


def files_in(
    arguments: Iterable[Any], reading: Reading, say: Say, fetcher: Fetcher
) -> list[AnyPath]:
    """In the order given, and each once."""
    named = [path for given in arguments for path in _expand(given, fetcher)]
    # Over all arguments, since a shell gives a glob's matches one by one.
    common = os.path.commonprefix([path.parts[:-1] for path in named])  # noqa: RUF071 (of parts)
    if splits := _splits_in(named, len(common)):
        say(f"The input names several splits, which are read as one: {splits}")
    inside = (_in_folder(path, reading, say) if path.is_dir() else [path] for path in named)
    real = cache(os.path.realpath)
    first: dict[object, AnyPath] = {}
    again = []
    for path in chain.from_iterable(inside):
        name: object = path
        if isinstance(path, Path):
            # Resolving each of a million files would take longer than reading them.
            name = real(path) if path.is_symlink() else f"{real(path.parent)}/{path.name}"
        if name in first:
            again.append(path)
        first.setdefault(name, path)
    if again:
        say(f"{counted(len(again), 'file')} given again, such as {again[0]}: each is read once")
    return list(first.values())


def _expand(given: Any, fetcher: Fetcher) -> Sequence[AnyPath]:
    """The files and folders that an argument names."""
    if isinstance(given, Remote) or is_url(given):
        return _expand_url(given if isinstance(given, Remote) else Remote(given), fetcher)
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"files mixes paths with {type(given).__name__}")
    name = os.path.expanduser(os.fspath(given))  # noqa: PTH111 (it must not fail for "~word")
    if name and os.path.lexists(name):
        return [Path(name)]
    matches = map(Path, glob.glob(name, recursive=True))  # noqa: PTH207
    if not (paths := _data_among(matches, name)):
        cause = "no file matches this" if re.search(r"[*?]", name) else os.strerror(errno.ENOENT)
        raise FileNotFoundError(errno.ENOENT, cause, name)
    return paths


def _expand_url(given: Remote, fetcher: Fetcher) -> Sequence[AnyPath]:
    magic = None if given.is_http else _MAGIC.search(given.url)
    if (magic is None or magic[0] == "[") and (path := RemotePath(given, fetcher)).exists():
        return [path]
    if given.is_http and "*" in str(given):
        raise RemoteError(f"{given}: a folder cannot be listed over HTTP, so name its files")
    if magic is None:
        raise RemoteNotFoundError(errno.ENOENT, "there is no such file or folder", str(given))
    folder = given.url[: given.url.rindex("/", 0, magic.start()) + 1]
    matches = RemotePath(Remote(folder.removesuffix("/")), fetcher).glob(given.url[len(folder) :])
    if not (paths := _data_among(matches, given.url)):
        raise RemoteNotFoundError(errno.ENOENT, "no file matches this", str(given))
    return paths


def _data_among(matches: Iterable[AnyPath], pattern: str) -> list[AnyPath]:
    paths = _in_order(matches)
    if "**" in pattern:
        paths = [path for path in paths if not path.is_dir()]  # It has listed their files too.
    # A store that lies among its input is no part of it.
    folders = {path if path.is_dir() else path.parent for path in paths}
    stores = set(filter(_is_store, folders))
    return [path for path in paths if stores.isdisjoint((path, path.parent))]


def _in_folder(folder: AnyPath, reading: Reading, say: Say) -> list[AnyPath]:
    inside = _in_order(_walk(folder))
    chosen = [file for file in inside if _is_data(file, reading)]
    # Beside other data, these are seldom more of the same.
    for rare in (("conll", "conllu"), ("excel",)) if reading.format is None else ():
        chosen = [file for file in chosen if format_by_name(file) not in rare] or chosen
    if reading.format != "files":
        _require_one_saved_split(inside)
    if not chosen:
        raise ValueError(
            f"{folder} holds no data files ({' '.join(_SUFFIXES)}); "
            f"{option('format', 'files')} reads any file as one sample"
        )
    if splits := _splits_in(chosen, len(folder.parts)):
        if reading.format != "files":  # There, a "test" folder may well be source code.
            raise ValueError(
                f"{folder} holds several splits ({splits}); pick one split's files, by name or "
                "with a glob"
            )
        say(f"{folder} may hold several splits, which are read as one: {splits}")
    if left := _in_order(set(inside) - set(chosen)):
        say(
            f"{folder}: reading {counted(len(chosen), 'file')}, and leaving out {len(left):,}, "
            f"such as {left[0].name}"
        )
    return chosen


def _is_store(folder: AnyPath) -> bool:
    if not (path := folder / manifest.NAME).is_file():
        return False
    with path.open("rb") as file:
        return manifest.FORMAT.encode() in file.read(4096)


def _walk(folder: AnyPath, above: frozenset[AnyPath] = frozenset()) -> Iterator[AnyPath]:
    """All files but hidden ones, Excel's lock files and those of stores."""
    if folder.resolve() in above or _is_store(folder):
        return
    for path in folder.iterdir():
        if not path.name.startswith((".", "~$")):
            yield from _walk(path, above | {folder.resolve()}) if path.is_dir() else [path]


def _require_one_saved_split(files: Sequence[AnyPath]) -> None:
    """A saved DatasetDict, read as a whole, would put its test rows among the training rows."""
    for folder in (file.parent for file in files if file.name == "dataset_dict.json"):
        splits = sorted(str(state.parent) for state in folder.glob("*/state.json"))
        if len(splits) > 1:
            raise ValueError(f"{folder} holds several splits; pick from {', '.join(splits)}")


def _splits_in(files: Sequence[AnyPath], depth: int) -> str | None:
    """An example of each split, if the names below `depth` tell of more than one."""
    examples: dict[str | None, AnyPath] = {}
    is_plainly_held_out = False
    for file in files:
        split = None
        for part in file.parts[depth:]:  # The innermost name decides.
            words = re.findall(r"[^\W\d_]+", part.lower())
            if named := [_SPLITS[word] for word in words if word in _SPLITS]:
                split = named[0]
                # "test-3.jsonl" beside "data.jsonl" is held out; "blood-test.txt" need not be.
                is_plainly_held_out |= split != "train" and bool(
                    re.match(r"[a-z]+([\d_-]*(\.|$)|-\d+-of-)", part.lower())
                )
        examples.setdefault(split, file)
    if not is_plainly_held_out:
        examples.pop(None, None)
    return ", ".join(map(str, examples.values())) if len(examples) > 1 else None


def _is_data(path: AnyPath, reading: Reading) -> bool:
    if manifest.OWN_FILE.fullmatch(path.name):
        return False
    if reading.format == "files":
        return True
    named = format_by_name(path)
    is_note = path.name in _NOT_DATA or path.stem.upper() in ("README", "LICENSE", "LICENCE")
    # `map` and `shuffle` on a saved dataset leave their results in its folder.
    is_cache = (
        re.fullmatch(r"cache-.*\.arrow", path.name) and path.with_name("dataset_info.json").exists()
    )
    return not (is_note or is_cache) and named is not None and reading.format in (None, named)
