"""From what the user gave to the parts that it consists of."""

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

from varlen.data.prepare.inputs.conll_file import ConllFile
from varlen.data.prepare.inputs.csv_file import CsvFile
from varlen.data.prepare.inputs.file_part import FilePart, for_each
from varlen.data.prepare.inputs.paths import files_in, format_by_name
from varlen.data.prepare.inputs.remote_path import AnyPath, Fetcher, RemotePath
from varlen.data.prepare.inputs.rows import InputPart
from varlen.data.prepare.inputs.streams import IterablePart
from varlen.data.prepare.inputs.tables import ArrowFile, ParquetFile, TableSlice
from varlen.data.prepare.inputs.text_files import JsonFile, LinesFile
from varlen.data.prepare.inputs.text_stream import TextStream
from varlen.data.prepare.inputs.whole_files import WholeFiles
from varlen.data.prepare.inputs.workbook import Sheet
from varlen.data.prepare.options import Format, Reading
from varlen.data.remote import Remote, RemoteError
from varlen.data.spelling import option

# Each shard is a memory map, of which Linux allows a process some 65,000.
_MOST_UNITS = 4096
_MOST_NOTES = 10

_Sized = TypeVar("_Sized", FilePart, InputPart)


def units_of(
    files: Any, reading: Reading, shard_bytes: int, say: Callable[[str], None], stack: ExitStack
) -> list[list[InputPart]]:
    """The input's parts in order, grouped into units of about a shard each."""
    units = _units_of(files, reading, shard_bytes, say, stack)
    parts = list(chain.from_iterable(units))
    if reading.no_header and not any(isinstance(part, CsvFile) for part in parts):
        raise ValueError(f"{option('no_header')} is for CSV files and workbooks, and none is read")
    if reading.sheet is not None and not any(isinstance(part, Sheet) for part in parts):
        raise ValueError(f"{option('sheet')} is for workbooks, and none is read")
    return units


def _units_of(
    files: Any, reading: Reading, shard_bytes: int, say: Callable[[str], None], stack: ExitStack
) -> list[list[InputPart]]:
    if isinstance(files, str | os.PathLike | Remote):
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
    if not any(isinstance(item, str | os.PathLike | Remote) for item in first):
        return [[IterablePart(chain(first, items))]]

    paths = files_in(chain(first, items), reading, say, stack.enter_context(Fetcher()))
    found = [_regular(path, stack) for path in paths]
    size = _unit_size(sum(file.size for file in found), shard_bytes)
    if reading.format == "files":
        return [[WholeFiles(group, reading.encoding)] for group in _groups(found, size)]
    say = _at_most(_MOST_NOTES, say)
    by_file = for_each(lambda file: _file_parts(file, reading, size, say, stack), found)
    return _groups(list(chain.from_iterable(by_file)), size)


def _at_most(count: int, say: Callable[[str], None]) -> Callable[[str], None]:
    said: set[str] = set()

    def note(line: str) -> None:
        if line not in said and len(said) <= count:
            say(line if len(said) < count else "More files have notes like these")
            said.add(line)

    return note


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


def _table_parts(table: Any, shard_bytes: int) -> list[InputPart]:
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


def _regular(path: AnyPath, stack: ExitStack) -> FilePart:
    """What cannot be read in parts, as a pipe or from some servers, goes to a temporary file."""
    found = path.found if isinstance(path, RemotePath) else None
    if not (path.is_fifo() if isinstance(path, Path) else found and found.stamp is None):
        return FilePart(path)
    copy = stack.enter_context(tempfile.NamedTemporaryFile(suffix="".join(path.suffixes)))  # noqa: SIM115
    if isinstance(path, RemotePath):
        path.remote.download(Path(copy.name))
    else:
        with path.open("rb") as pipe:
            shutil.copyfileobj(pipe, copy)
        copy.flush()
    file = FilePart(Path(copy.name), str(path))
    if found and found.size not in (None, file.size):
        raise RemoteError(f"{path}: {file.size:,} bytes came in place of {found.size:,}")
    return file


def _format_by_contents(file: FilePart, reading: Reading) -> Format:
    with TextStream(file.path, reading.encoding) as stream:
        head = stream.read(4096)
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return "arrow"
    if re.match(rb'\s*(\[\s*)?\{\s*"|\s*\Z', head):
        return "json"
    path = file.path
    if path.suffix in (".bin", ".idx") and path.with_name(f"{path.stem}.idx").exists():
        raise ValueError(f"{file.name} is part of a Megatron pair, which opens as a store as it is")
    if head.startswith(b"PK\x03\x04"):
        if re.search(rb"Content_Types|xl/|docProps/|_rels/|opendocument\.spreadsheet", head):
            return "excel"
        raise ValueError(f"{file.name} is a zip archive: unpack it")
    raise ValueError(
        f"{file.name}: its name does not tell its format. Pass {option('format', 'json')}, csv, "
        "conll, lines (each line is a sample) or files (the whole file is one)"
    )


def _file_parts(
    file: FilePart, reading: Reading, size: int, say: Callable[[str], None], stack: ExitStack
) -> Sequence[InputPart]:
    kind = reading.format or format_by_name(file.path) or _format_by_contents(file, reading)
    if kind == "arrow":
        return [ArrowFile(file.path, file.name)]
    if kind == "excel":
        return [Sheet(file, reading, say, stack)]
    if kind in ("conll", "conllu"):
        return [ConllFile(file.path, reading, file.name, kind == "conllu")]
    if kind == "csv":
        return [CsvFile(file.path, reading, file.name, say)]
    part = (
        ParquetFile(file.path, file.name)
        if kind == "parquet"
        else (JsonFile if kind == "json" else LinesFile)(file.path, reading, file.name)
    )
    return part.split(size) if part.size > size * 3 // 2 else [part]
