"""From what the user gave to the parts that it consists of."""

import errno
import glob
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa

from varlen.data.prepare.inputs.file_part import FilePart
from varlen.data.prepare.inputs.rows import Part
from varlen.data.prepare.inputs.streams import Stream
from varlen.data.prepare.inputs.tables import ArrowFile, ParquetFile, TableSlice
from varlen.data.prepare.inputs.text_files import CsvFile, JsonFile, LinesFile
from varlen.data.prepare.inputs.text_stream import TextStream
from varlen.data.prepare.inputs.whole_files import WholeFiles
from varlen.data.prepare.options import Format, Reading
from varlen.data.prepare.spelling import option
from varlen.data.store import manifest

_SUFFIXES: dict[str, Format] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson", ".jsonlines"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather"), "arrow"),
    **dict.fromkeys((".txt", ".text"), "lines"),
}
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
# What `datasets` and the hub keep beside the data.
_NOT_DATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
# Each shard is a memory map, of which Linux allows a process some 65,000.
_MOST_UNITS = 4096

_Sized = TypeVar("_Sized", FilePart, Part)


def units_of(
    files: Any, reading: Reading, shard_bytes: int, say: Callable[[str], None], stack: ExitStack
) -> list[list[Part]]:
    """The input's parts in order, grouped into units of about a shard each."""
    if isinstance(files, str | os.PathLike):
        files = [files]
    if parts := _table_parts(files, shard_bytes):
        return [[part] for part in parts]
    if isinstance(files, Mapping) or not isinstance(files, Iterable):
        hint = f"; pick one of {', '.join(map(str, files))}" if isinstance(files, Mapping) else ""
        raise TypeError(
            "files must be paths, a dataset, a table or an iterable of dicts, got "
            f"{type(files).__name__}{hint if type(files).__name__.endswith('DatasetDict') else ''}"
        )
    items = _records(files) if _is(files, "pandas", "DataFrame") else iter(files)
    first = list(islice(items, 1))
    if not any(isinstance(item, str | os.PathLike) for item in first):
        return [[Stream(chain(first, items))]]

    paths = [path for given in chain(first, items) for path in _expand(given, reading, say)]
    found = [_regular(path, stack) for path in paths]
    size = _unit_size(sum(file.size for file in found), shard_bytes)
    if reading.format == "files":
        return [[WholeFiles(group, reading.encoding)] for group in _groups(found, size)]
    return _groups([part for file in found for part in _file_parts(file, reading, size)], size)


def _unit_size(total: int, shard_bytes: int) -> int:
    # By doubling, so that a little more input leaves the units before it as they were.
    return shard_bytes << (total // (shard_bytes * _MOST_UNITS)).bit_length()


def _groups(parts: Sequence[_Sized], size: int) -> list[list[_Sized]]:
    groups: list[list[_Sized]] = []
    filled = size
    for part in parts:
        if filled + part.size // 2 >= size:
            groups.append([])
            filled = 0
        groups[-1].append(part)
        filled += part.size
    return groups


def _is(value: Any, package: str, name: str) -> bool:
    return package in sys.modules and isinstance(value, getattr(sys.modules[package], name))


def _records(frame: Any) -> Iterator[dict[Any, Any]]:
    for start in range(0, len(frame), 1024):
        rows = frame.iloc[start : start + 1024].astype(object)
        yield from rows.where(rows.notna(), None).to_dict("records")


def _table_parts(table: Any, shard_bytes: int) -> list[Part]:
    if _is(table, "pandas", "DataFrame"):
        try:
            table = pa.Table.from_pandas(table, preserve_index=False)
        except (pa.ArrowException, ValueError, OverflowError):
            return []  # A column of mixed types, so it is read row by row.
    elif _is(table, "polars", "DataFrame"):
        table = table.to_arrow()
    elif isinstance(table, pa.RecordBatch):
        table = pa.Table.from_batches([table])
    if isinstance(table, pa.Table):
        size = table.nbytes
    elif _is(table, "datasets", "Dataset") and table.format["type"] != "custom":
        size = table.data.nbytes * len(table) // max(1, table.data.num_rows)
        table = table.with_format("arrow")
    else:
        return []
    count = len(table)
    step = max(1, count * _unit_size(size, shard_bytes) // max(1, size))
    ends = [(first, min(first + step, count)) for first in range(0, max(1, count), step)]
    return [TableSlice(table, a, b, size * (b - a) // max(1, count)) for a, b in ends]


def _expand(given: Any, reading: Reading, say: Callable[[str], None]) -> Iterator[Path]:
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"files mixes paths with {type(given).__name__}")
    name = os.path.expanduser(os.fspath(given))  # noqa: PTH111 (it must not fail for "~word")
    if name and os.path.lexists(name):
        paths = [Path(name)]
    elif not (paths := sorted(map(Path, glob.glob(name, recursive=True)))):  # noqa: PTH207
        cause = "no file matches this" if re.search(r"[*?]", name) else os.strerror(errno.ENOENT)
        raise FileNotFoundError(errno.ENOENT, cause, name)
    elif "**" in name:
        paths = [path for path in paths if not path.is_dir()]  # It has listed their files too.
    for path in paths:
        if not path.is_dir():
            yield path
            continue
        inside = sorted(_walk(path))
        chosen = [file for file in inside if _is_data(file, reading)]
        if reading.format != "files":
            _require_one_split(inside)
        if not chosen:
            raise ValueError(
                f"{path} holds no data files ({' '.join(_SUFFIXES)}); "
                f"{option('format', 'files')} reads any file as one sample"
            )
        if left := sorted(set(inside) - set(chosen)):
            say(
                f"{path}: reading {len(chosen):,} files, and leaving out {len(left):,}, "
                f"such as {left[0].name}"
            )
        yield from chosen


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """All files but hidden ones and those of stores."""
    entries = [path for path in folder.iterdir() if not path.name.startswith(".")]
    if folder.resolve() in above or any(manifest.OWN_FILE.fullmatch(path.name) for path in entries):
        return
    for path in entries:
        yield from _walk(path, above | {folder.resolve()}) if path.is_dir() else [path]


def _require_one_split(files: Sequence[Path]) -> None:
    """A saved DatasetDict, read as a whole, would put its test rows among the training rows."""
    for folder in (file.parent for file in files if file.name == "dataset_dict.json"):
        splits = sorted(str(state.parent) for state in folder.glob("*/state.json"))
        if len(splits) > 1:
            raise ValueError(f"{folder} holds several splits; pick from {', '.join(splits)}")


def _format_by_name(path: Path) -> Format | None:
    return _SUFFIXES.get(Path(_COMPRESSED.sub("", path.name.lower())).suffix)


def _is_data(path: Path, reading: Reading) -> bool:
    if reading.format == "files":
        return True
    named = _format_by_name(path)
    is_note = path.name in _NOT_DATA or path.stem.upper() in ("README", "LICENSE", "LICENCE")
    # `map` and `shuffle` on a saved dataset leave their results in its folder.
    is_cache = path.match("cache-*.arrow") and path.with_name("dataset_info.json").exists()
    return not (is_note or is_cache) and named is not None and reading.format in (None, named)


def _regular(path: Path, stack: ExitStack) -> FilePart:
    """A pipe can be read only once, so it is first copied to a temporary file."""
    if not path.is_fifo():
        return FilePart(path)
    copy = stack.enter_context(tempfile.NamedTemporaryFile(suffix="".join(path.suffixes)))  # noqa: SIM115
    with path.open("rb") as pipe:
        shutil.copyfileobj(pipe, copy)
    copy.flush()
    return FilePart(Path(copy.name), str(path))


def _format_by_contents(file: FilePart, reading: Reading) -> Format:
    with TextStream(file.path, reading.encoding) as stream:
        head = stream.read(4096)
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return "arrow"
    if re.match(rb'\s*(\[\s*)?\{\s*"|\s*\Z', head):
        return "json"
    if file.path.suffix in (".bin", ".idx") and file.path.with_suffix(".idx").exists():
        raise ValueError(f"{file.name} is part of a Megatron pair, which opens as a store as it is")
    if head.startswith(b"PK\x03\x04"):
        raise ValueError(
            f"{file.name} is a zip archive or a workbook: unpack it, or save it as CSV"
        )
    raise ValueError(
        f"{file.name}: its name does not tell its format. Pass {option('format', 'json')}, csv, "
        "lines (each line is a sample) or files (the whole file is one)"
    )


def _file_parts(file: FilePart, reading: Reading, size: int) -> Sequence[Part]:
    kind = reading.format or _format_by_name(file.path) or _format_by_contents(file, reading)
    if kind == "arrow":
        return [ArrowFile(file.path, file.name)]
    texts: dict[str, Any] = {"json": JsonFile, "csv": CsvFile, "lines": LinesFile}
    part: Any = (
        ParquetFile(file.path, file.name)
        if kind == "parquet"
        else texts[kind](file.path, reading, file.name)
    )
    return part.split(size) if part.size > size * 3 // 2 else [part]  # type: ignore[no-any-return]
