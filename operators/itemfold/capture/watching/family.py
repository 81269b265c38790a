"""A family of threads whose files are still growing. It gives the records that a backfill would, a few at a time."""

from collections import deque
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from itemfold.capture.files import LINE_HEADROOM, file_lines, open_binary
from itemfold.capture.following.home import Tail
from itemfold.capture.homes import home_around
from itemfold.capture.owners import Owner
from itemfold.capture.rollouts.entries import Header, NumberedLine, Rollout
from itemfold.capture.rollouts.lines import Line, Lines
from itemfold.capture.rollouts.translation import Translation
from itemfold.capture.watching.ledger import name_of
from itemfold.wire.records import Record


class _File:
    def __init__(self, path: Path, header: Header, limit: int) -> None:
        self.tail, self.lines, self.ahead = Tail(path, limit), Lines(header), deque[Line]()
        self._compressed = file_lines(path, open_binary, limit + LINE_HEADROOM) if path.suffix == ".zst" else None

    def up_to(self, moment: datetime | None) -> Iterator[Line]:
        numbered: Iterator[NumberedLine] = self._compressed or self.tail.lines()
        while self.ahead or (following := next(numbered, None)):
            if not self.ahead and following:
                self.ahead += self.lines.take(following)
            elif moment and (entry := self.ahead[0].entry) and entry.timestamp > moment:
                return
            else:
                yield self.ahead.popleft()


class GrowingFamily:
    def __init__(self, owner: Owner, limit: int) -> None:
        self.owner, self._limit = owner, limit
        self._threads: dict[str, tuple[Translation, _File]] = {}
        self._item_ids: set[str] = set()
        self._files: dict[bytes, _File] = {}

    def has(self, path: Path) -> bool:
        return name_of(path) in self._files

    def can_follow(self, path: Path) -> bool:
        """Take note of where a file is now. False if it has been compressed, or the reverse."""
        file = self._files.get(name_of(path))
        if file and file.tail.path.suffix == path.suffix:
            file.tail.path = path
        return file is None or file.tail.path == path

    @property
    def is_between_turns(self) -> bool:
        return not any(thread.is_in_turn or file.lines.is_holding for thread, file in self._threads.values())

    def read(self, new_files: list[tuple[Header, Path]]) -> Iterator[Record]:
        """Each thread begins at the moment that its parent forked or spawned it."""
        for header, path in sorted(new_files, key=lambda new: new[0].timestamp):
            yield from self._advance(header.timestamp)
            yield from self._begin(header, path)
        yield from self._advance(None)

    def _begin(self, header: Header, path: Path) -> Iterator[Record]:
        if header.id in self._threads:  # A revert starts a new file.
            thread, earlier = self._threads[header.id]
            for line in [*earlier.up_to(None), *earlier.lines.flush()]:
                thread.translate(line)
            thread.end_file()
        else:
            parent = self._threads[header.parent][0] if header.parent in self._threads else None
            if parent:
                parent.announce()
                yield from self._taken(parent)
            thread = Translation(header, parent, self._item_ids, "backfill")
        file = self._files[name_of(path)] = _File(path, header, self._limit)
        self._threads[header.id] = thread, file
        thread.begin_file(Rollout(header, path.name, tuple, home=home_around(path)))
        yield from self._taken(thread)

    def _advance(self, moment: datetime | None) -> Iterator[Record]:
        """The newest first, as a parent may go on to take back turns that its fork keeps."""
        for thread, file in reversed(self._threads.values()):
            for line in file.up_to(moment):
                thread.translate(line)
                yield from self._taken(thread)

    def _taken(self, thread: Translation) -> Iterator[Record]:
        return (thread.out.as_record(self.owner, told, self._limit) for told in thread.out.take())
