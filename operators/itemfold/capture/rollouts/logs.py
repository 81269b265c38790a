"""Reading a thread's log from its files."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from itemfold.capture.lines import LineReader, NumberedLine
from itemfold.capture.rollouts.files import Rollout
from itemfold.errors import ItemfoldError
from itemfold.wire.codex.log import Log, LogLine

MAX_LINE_BYTES = 256 * 1024 * 1024
"""A line can be far longer than a record, since its items' text is left out."""

FindBase = Callable[[Rollout], Rollout | None]
"""Finds the file that a fork's or a reverted thread's file goes on from."""


class BrokenLog(ItemfoldError):
    """Part of a log cannot be read, so what follows that part would have a hole before it."""


class LogReader:
    """Reads the log that ends in one file, as that file grows."""

    def __init__(self, rollout: Rollout, find_base: FindBase) -> None:
        self.rollout, self._find_base = rollout, find_base
        self._log, self._lines = Log(), LineReader(MAX_LINE_BYTES)
        self._has_begun = False

    def read(self) -> Iterator[LogLine]:
        """Yield the new lines. Consume all of them. Raises OSError, BrokenLog and FileRewritten."""
        earlier = () if self._has_begun else self._inherited()
        self._has_begun = True
        return chain(earlier, self._parse(self._lines.read_path(self.rollout.path, is_growing=True)))

    def _inherited(self) -> Iterator[LogLine]:
        files = [self.rollout]
        while files[-1].header.history_base:
            if (base := self._find_base(files[-1])) is None or base.key >= files[-1].key:
                raise BrokenLog("the file that its rollout goes on from is missing")
            files.append(base)
        while len(files) > 1:
            lines = LineReader(MAX_LINE_BYTES).read_path(files.pop().path)
            yield from self._parse(lines, before=min(later.header.history_end for later in files))

    def _parse(self, lines: Iterable[NumberedLine], before: int | None = None) -> Iterator[LogLine]:
        for _, text, defect in lines:
            if defect:
                raise BrokenLog(defect.detail)
            if (line := self._log.add(text, before)) is not None:
                yield line
