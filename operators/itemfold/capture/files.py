"""Reading files of messages, one a line, as records."""

import re
import sys
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

import msgspec

from itemfold.errors import ItemfoldError
from itemfold.wire.records import MAX_RECORD_BYTES, Defect, Line, Record

STDIN = Path("-")
LINE_HEADROOM = 16 * 1024
"""Room above the largest message, for the session and headers around it."""

Opener = Callable[[Path], AbstractContextManager[BinaryIO]]

_decode_line = msgspec.json.Decoder(Line).decode
_LEADING_SESSION = re.compile(rb'\{\s*"session"\s*:\s*("(?:[^"\\]|\\.){1,2048}")')


def open_binary(path: Path) -> AbstractContextManager[BinaryIO]:
    return nullcontext(sys.stdin.buffer) if path == STDIN else path.open("rb")


def expand(paths: Iterable[Path]) -> list[Path]:
    """The files to read, in order. A folder stands for its rollouts or, if it has none, for its .jsonl files."""
    return [file for path in paths for file in (_folder_files(path) if path != STDIN and path.is_dir() else [path])]


def _folder_files(folder: Path) -> list[Path]:
    # A Codex home also holds history.jsonl and other files that are not conversations.
    files = sorted(folder.rglob("rollout-*.jsonl"), key=lambda file: file.name) or sorted(folder.glob("*.jsonl"))
    if not files:
        raise ItemfoldError(f"{_as_text(str(folder))} holds no rollouts and no .jsonl files")
    return files


def read_records(
    paths: Iterable[Path],
    session: str | None = None,
    max_record_bytes: int = MAX_RECORD_BYTES,
    opener: Opener = open_binary,
) -> Iterator[Record]:
    """Stream the files' records. Bare lines belong to `session`, or else to their file's name."""
    offset = 0
    for path in paths:
        with opener(path) as file:
            for record in _file_records(file, path, session, max_record_bytes):
                # Public ids depend on the offset, so it counts records: blank lines must not move it.
                record.offset = offset
                offset += 1
                yield record


def _file_records(file: BinaryIO, path: Path, session: str | None, max_record_bytes: int) -> Iterator[Record]:
    source = "stdin" if path == STDIN else _as_text(str(path))
    session = session or Path(source).stem
    for number, line, defect in read_lines(file, max_record_bytes + LINE_HEADROOM):
        record = Record(session, line, source=source, line=number, defect=defect)
        if defect:
            _salvage_session(record, line)
        elif b'"message"' in line:
            _unwrap(record, line)
        yield record


def read_lines(file: BinaryIO, limit: int) -> Iterator[tuple[int, bytes, Defect | None]]:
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
    else:
        if line.message:
            record.session = line.session or record.session
            record.value = bytes(line.message)
            record.direction, record.connection, record.sequence = line.direction, line.connection, line.sequence


def _salvage_session(record: Record, text: bytes) -> None:
    """A broken line often still says whose it is, and that session has to learn of the loss."""
    if found := _LEADING_SESSION.match(text):
        with suppress(ValueError):
            record.session = msgspec.json.decode(found[1], type=str)


def _as_text(name: str) -> str:
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
