"""Reading the lines of a file, which may be compressed, still growing, or piped."""

import sys
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from itemfold.errors import ItemfoldError
from itemfold.wire.codex.rollouts import UNREADABLE
from itemfold.wire.records import Defect

STDIN = Path("-")
LINE_HEADROOM = 16 * 1024
"""Room above the largest message, for the session and headers around it."""
_BUFFER_BYTES = 256 * 1024

NumberedLine = tuple[int, bytes, Defect | None]
Opener = Callable[[Path], AbstractContextManager[BinaryIO]]


class FileRewritten(ItemfoldError):
    """A file no longer has what was read from it: it was cut back or replaced."""


def zstd() -> Any:
    """Load the module for compressed files, which most taps never meet."""
    return import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")


def open_binary(path: Path) -> AbstractContextManager[BinaryIO]:
    return nullcontext(sys.stdin.buffer) if path == STDIN else path.open("rb", _BUFFER_BYTES)


def display_name(path: Path) -> str:
    return "stdin" if path == STDIN else str(path).encode(errors="surrogateescape").decode(errors="backslashreplace")


def is_object(line: bytes) -> bool:
    try:
        msgspec.json.decode(line, type=dict[str, msgspec.Raw])
    except UNREADABLE:
        return False
    return True


class LineReader:
    """Numbers the lines that are not blank. Of a line past the limit, only the start is ever in memory."""

    def __init__(self, max_record_bytes: int) -> None:
        self._limit = max_record_bytes + LINE_HEADROOM
        self._offset = self._newlines = 0
        self._last = b""

    def read_path(
        self, path: Path, opener: Opener = open_binary, *, is_growing: bool = False
    ) -> Iterator[NumberedLine]:
        """Yield the lines after those already read. Raises FileRewritten if the last of those has changed."""
        with opener(path) as raw:
            file, damage = (zstd().ZstdFile(raw), (zstd().ZstdError, EOFError)) if path.suffix == ".zst" else (raw, ())
            try:
                if self._offset:
                    file.seek(self._offset - len(self._last))
                    if file.read(len(self._last)) != self._last:
                        raise FileRewritten(f"{display_name(path)} was rewritten while it was being read")
                yield from self.read(file, is_growing=is_growing)
            except damage:
                yield self._newlines + 1, b"", Defect("invalid_json", "the compressed file is damaged from here on")

    def read(self, file: BinaryIO, *, is_growing: bool = False) -> Iterator[NumberedLine]:
        """Yield the file's lines from where it stands. If it `is_growing`, a half-written line is left for later."""
        while start := file.readline(self._limit):
            end, size = start, len(start)
            while size >= self._limit and not end.endswith(b"\n") and (more := file.readline(self._limit)):
                end, size = more, size + len(more)
            is_ended, line = end.endswith(b"\n"), start.removeprefix(BOM_UTF8).strip()
            if is_growing and not is_ended and not is_object(line):
                return
            number = self._newlines + 1
            self._offset, self._newlines = self._offset + size, self._newlines + is_ended
            self._last = end if line else self._last[-self._limit :] + end
            if size > len(start):
                size -= len(end) - len(end.rstrip(b"\r\n"))
                yield number, start, Defect("too_large", f"the line has {size} bytes, past --max-record-bytes", size)
            elif line:
                yield number, line, None


def read_lines(file: BinaryIO, limit: int) -> Iterator[NumberedLine]:
    return LineReader(limit).read(file)
