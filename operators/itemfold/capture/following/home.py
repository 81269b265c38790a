"""Finding and reading the rollouts in a Codex home."""

import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from functools import partial
from pathlib import Path

from itemfold.capture.homes import FOLDERS, thread_named_by
from itemfold.capture.lines import LINE_HEADROOM, LineReader
from itemfold.capture.rollouts.entries import Header, NumberedLine, Rollout, read_header
from itemfold.capture.rollouts.files import files_below
from itemfold.wire.records import Defect


class Tail:
    """The lines that a file has gained. One that has no end yet is left for next time."""

    def __init__(self, path: Path, max_record_bytes: int) -> None:
        self.path = path
        self._limit = max_record_bytes + LINE_HEADROOM
        self._offset = self._number = 0

    def lines(self) -> Iterator[NumberedLine]:
        with suppress(FileNotFoundError):  # Codex makes it only when it has something to write.
            if self.path.stat().st_size > self._offset:
                yield from self._read()

    def _read(self) -> Iterator[NumberedLine]:
        with self.path.open("rb") as file:
            file.seek(self._offset)
            while start := file.readline(self._limit):
                end, size = start, len(start)
                while not end.endswith(b"\n"):
                    if size < self._limit or not (end := file.readline(self._limit)):
                        return
                    size += len(end)
                self._offset += size
                self._number += 1
                if size > len(start):
                    yield self._number, start, Defect("too_large", f"the line has {size} bytes", size)
                elif line := start.strip():
                    yield self._number, line, None


class Home:
    def __init__(self, folder: Path, max_record_bytes: int) -> None:
        self.folder = folder
        self._max_record_bytes = max_record_bytes
        self._days: set[date] = set()

    def is_visible(self) -> bool:
        """It is not if the server runs in another container, or as another user."""
        return os.access(self.folder, os.R_OK | os.X_OK)

    def recent_files(self) -> list[Path]:
        """Those of the days on which this has been asked. Codex files a rollout under the day that it began."""
        self._days.add(date.today())
        days = (self.folder / "sessions" / f"{day:%Y/%m/%d}" for day in sorted(self._days))
        return [file for day in days for file in files_below(day, "rollout-*.jsonl")]

    def files_by_thread(self) -> dict[str | None, list[Path]]:
        """Oldest first, and a plain copy after a compressed one."""
        files: dict[str | None, list[Path]] = {}
        found = (file for folder in FOLDERS for file in files_below(self.folder / folder, "rollout-*.jsonl*"))
        for file in sorted(found, key=lambda file: (file.name.removesuffix(".zst"), file.suffix == ".jsonl")):
            if file.suffix in (".jsonl", ".zst"):
                files.setdefault(thread_named_by(file.name), []).append(file)
        return files

    def lineage(self, thread: str, *, recent: bool = False) -> list[str]:
        """The thread and its ancestors, as far as their headers say. Empty if it has no rollout."""
        files = {thread_named_by(f.name): [f] for f in self.recent_files()} if recent else self.files_by_thread()
        lineage = [thread] if thread in files else []
        for member in lineage:
            header = next(filter(None, map(self.header, files.get(member, ()))), None)
            if header and header.parent and header.parent not in lineage:
                lineage.append(header.parent)
        return lineage

    def header(self, path: Path) -> Header | None:
        first = next(self._lines(path), None)
        return read_header(first[1]) if first else None

    def rollout(self, path: Path) -> Rollout | None:
        header = self.header(path)
        return Rollout(header, path.name, partial(self._lines, path), home=self.folder) if header else None

    def _lines(self, path: Path) -> Iterator[NumberedLine]:
        return LineReader(self._max_record_bytes).read_path(path)
