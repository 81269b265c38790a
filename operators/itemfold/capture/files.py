"""Reading files of messages, one a line, as records."""

import fnmatch
import os
import re
import sys
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO, cast

import msgspec

from itemfold.capture.homes import home_around
from itemfold.capture.layouts import LINES_TO_JUDGE_BY, is_object, other_layout
from itemfold.capture.markers import methods_named_in
from itemfold.capture.owners import Owner, OwnerError
from itemfold.capture.rollouts.entries import (
    Header,
    NumberedLine,
    Rollout,
    read_bare_header,
    read_header,
    stand_in_header,
)
from itemfold.capture.rollouts.families import Report, read_rollouts
from itemfold.capture.rollouts.owners import OwnerOptions
from itemfold.errors import ItemfoldError
from itemfold.wire.codex import methods
from itemfold.wire.labels import checked_labels
from itemfold.wire.records import MAX_RECORD_BYTES, Defect, Line, Record

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

STDIN = Path("-")
READ_BUFFER_BYTES = 256 * 1024
LINE_HEADROOM = 16 * 1024
"""Room above the largest message, for the session and headers around it."""

Opener = Callable[[Path], AbstractContextManager[BinaryIO]]

_LABELS = methods.LABELS.encode()
_decode_line = msgspec.json.Decoder(Line).decode
_TEXT = rb'"(?:[^"\\]|\\.){0,2048}+"'
_LEADING_SESSION = re.compile(rb'\{\s*"session"\s*:\s*(%b)(?:,"labels":(\{(?:%b:%b,?)*+\}))?' % (_TEXT, _TEXT, _TEXT))
_AS_A_TAP_WRITES = re.compile(
    _LEADING_SESSION.pattern + rb',.{1,8192}?,"previous":(?:null|"[^"]*"),"message":(?P<message>.*)\}'
)


def open_binary(path: Path) -> AbstractContextManager[BinaryIO]:
    return nullcontext(sys.stdin.buffer) if path == STDIN else path.open("rb", READ_BUFFER_BYTES)


def expand(paths: Iterable[Path]) -> list[Path]:
    """The files to read, in order. A folder stands for its rollouts or, if it has none, for its .jsonl files."""
    return [file for path in paths for file in (_folder_files(path) if path != STDIN and path.is_dir() else [path])]


def files_below(folder: Path, pattern: str) -> list[Path]:
    """Sorted. On Python 3.11, `rglob` fails if a folder is removed meanwhile."""
    walk = os.walk(folder, onerror=_raise_unless_out_of_sight)
    return sorted(Path(parent, name) for parent, _, names in walk for name in fnmatch.filter(names, pattern))


def _raise_unless_out_of_sight(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError):
        raise error


def _folder_files(folder: Path) -> list[Path]:
    # A Codex home also holds history.jsonl and other files that are not conversations.
    # Codex appends only to the plain copy of a rollout, so that one goes last.
    rollouts = files_below(folder, "rollout-*.jsonl.zst") + files_below(folder, "rollout-*.jsonl")
    if not (files := rollouts or sorted(folder.glob("*.jsonl"))):
        raise ItemfoldError(f"{_source(folder)} holds no rollouts and no .jsonl files")
    return files


def read_records(
    paths: Iterable[Path],
    session: str | None = None,
    max_record_bytes: int = MAX_RECORD_BYTES,
    opener: Opener = open_binary,
    *,
    sessions: Mapping[str, str] | None = None,
    labels: Mapping[str, str] | None = None,
    beside_spool: Path | None = None,
    report: Report | None = None,
) -> Iterator[Record]:
    """Stream the files' records: the rollouts' first, and then the others' in the order given.

    Bare lines belong to `session`, or else to their file's name. `sessions` has those of rollouts, by thread.
    Every record gets the `labels`. A rollout's owner may be remembered in its home, or `beside_spool`.
    With a `report`, a file that cannot be read is noted there, and does not raise.
    """
    lines = partial(file_lines, limit=max_record_bytes + LINE_HEADROOM)
    options = OwnerOptions(session, sessions or {}, labels or {}, beside_spool)
    read = partial(read_rollouts, options=options, report=report, limit=max_record_bytes)
    rollouts, others = [], []
    for path in paths:
        if header := _header_of(path, lines):
            rollouts.append(Rollout(header, _source(path), partial(lines, path, opener), home=_home_of(path)))
        else:
            records = _other_records(lines(path, opener), path, session, read)
            others.append(_reported(_with_labels(records, labels, report) if labels else records, report))
    yield from _numbered(chain(read(rollouts), *others))


def _numbered(records: Iterable[Record]) -> Iterator[Record]:
    """Set each record's offset, on which public ids depend. It counts its own session's records, other than labels."""
    counts = Counter[object]()
    for record in records:
        owner = (record.session, *sorted(record.labels.items())) if record.labels else record.session
        record.offset, value = counts[owner], record.value or b""
        if value.find(_LABELS) < 0 or methods_named_in(value) != [methods.LABELS]:
            counts[owner] += 1
        yield record


def _with_labels(records: Iterable[Record], labels: Mapping[str, str], report: Report | None) -> Iterator[Record]:
    """Add the labels to each record's own. The records of an owner that they contradict are left out."""
    refused = set[Owner]()
    for record in records:
        owner = Owner.of_record(record)
        try:
            record.labels = owner.confirmed(None, labels).labels
        except OwnerError as error:
            if report is None:
                raise
            if owner not in refused:
                report.bad_files.append(f"{record.source}:{record.line}: left out this owner's lines: {error}")
            refused.add(owner)
        else:
            yield record


def _home_of(path: Path) -> Path | None:
    return home_around(path.resolve()) or home_around(path)


def _header_of(path: Path, lines: Callable[[Path, Opener], Iterator[NumberedLine]]) -> Header | None:
    with suppress(OSError):  # It comes again when the file is read.
        first = next(lines(path, open_binary), None) if path != STDIN and path.is_file() else None
        return read_header(first[1]) if first else None
    return None


def _reported(records: Iterator[Record], report: Report | None) -> Iterator[Record]:
    try:
        yield from records
    except (OSError, ItemfoldError) as error:
        if report is None:
            raise
        report.bad_files.append(str(error))


def _other_records(
    rest: Iterator[NumberedLine], path: Path, session: str | None, read: Callable[[list[Rollout]], Iterator[Record]]
) -> Iterator[Record]:
    start, source = list(islice(rest, 1)), _source(path)
    if not start:
        return
    first = start[0][1]
    if header := read_header(first):  # From a pipe, which could not be looked at beforehand.
        yield from read([Rollout(header, source, lambda: chain(start, rest))])
        return
    if not is_object(first):
        start += islice(rest, LINES_TO_JUDGE_BY)
        if layout := other_layout(start):
            raise ItemfoldError(f"{source} is not JSON Lines: {layout}")
    lines = chain(start, rest)
    if header := read_bare_header(first):
        yield from read([Rollout(header, source, lambda: lines, is_bare=True, home=_home_of(path))])
    elif found := stand_in_header(Path(source).name, (line for _, line, _ in start)):
        gone = [(1, b"", None)] if is_object(first) else []
        yield from read([Rollout(found[0], source, lambda: chain(gone, lines), found[1], _home_of(path))])
    else:
        yield from _stream_records(lines, source, session)


def _stream_records(lines: Iterator[NumberedLine], source: str, session: str | None) -> Iterator[Record]:
    session = session or Path(source.removesuffix(".zst")).stem
    for number, line, defect in lines:
        record = Record(session, line, 0, None, source, None, number)
        if defect:
            record.defect = defect
            _salvage_session(record, line)
        elif line.find(b'"message"') >= 0:
            _unwrap(record, line)
        yield record


def file_lines(path: Path, opener: Opener, limit: int) -> Iterator[NumberedLine]:
    with opener(path) as file:
        yield from (_compressed_lines if path.suffix == ".zst" else read_lines)(file, limit)


def plain_size(compressed: Path) -> int | None:
    with suppress(zstd.ZstdError, EOFError), zstd.ZstdFile(compressed) as file:
        return file.seek(0, os.SEEK_END)
    return None


def _compressed_lines(file: BinaryIO, limit: int) -> Iterator[NumberedLine]:
    number = 0
    try:
        for number, line, defect in read_lines(cast(BinaryIO, zstd.ZstdFile(file)), limit):
            yield number, line, defect
    except (zstd.ZstdError, EOFError):
        yield number + 1, b"", Defect("invalid_json", "the compressed file is damaged from here on")


def read_lines(file: BinaryIO, limit: int) -> Iterator[NumberedLine]:
    """Number the lines that are not blank. Of one past the limit, only the start is ever in memory."""
    number = 0
    while line := file.readline(limit):
        number += 1
        if len(line) == limit and not line.endswith(b"\n"):
            size = limit + _skip_line(file)
            yield number, line, Defect("too_large", f"the line has {size} bytes, past --max-record-bytes", size)
        elif line := line.removeprefix(BOM_UTF8).strip():
            yield number, line, None


def _skip_line(file: BinaryIO) -> int:
    skipped = 0
    while chunk := file.readline(1024 * 1024):
        skipped += len(chunk.rstrip(b"\r\n"))
        if chunk.endswith(b"\n"):
            break
    return skipped


def _unwrap(record: Record, text: bytes) -> None:
    try:
        line = _decode_line(text)
    except msgspec.ValidationError as error:
        record.defect = Defect("wrong_shape", str(error))
        _salvage_session(record, text)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
        _salvage_session(record, text)  # The core meets the same fault, and names it.
        if found := _AS_A_TAP_WRITES.fullmatch(
            text
        ):  # A marker of a loss is cut short, and has its place in the chain.
            with suppress(ValueError):
                _take_headers(record, _decode_line(text[: found.start("message")] + b"null}"), found["message"])
    else:
        if line.message:
            _take_headers(record, line, bytes(line.message))


def _take_headers(record: Record, line: Line, value: bytes) -> None:
    record.session, record.value, record.previous = line.session or record.session, value, line.previous
    record.direction, record.connection, record.sequence = line.direction, line.connection, line.sequence
    try:
        record.labels = checked_labels(line.labels) if line.labels else None
    except ValueError as error:
        record.defect = Defect("wrong_shape", str(error))


def _salvage_session(record: Record, text: bytes) -> None:
    """A broken line often still says whose it is, and that session has to learn of the loss."""
    if found := _LEADING_SESSION.match(text):
        with suppress(ValueError):
            record.session = msgspec.json.decode(found[1], type=str)
            record.labels = checked_labels(msgspec.json.decode(found[2])) if found[2] else None


def _source(path: Path) -> str:
    return "stdin" if path == STDIN else str(path).encode(errors="surrogateescape").decode(errors="backslashreplace")
