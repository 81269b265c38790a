"""The rollout reader: the next batch of a family's messages, and a position that can be saved.

A backfill reads once, the tap whenever the wire shows news, and `--follow` whenever a file changes. Each thread is
read from the moment of its fork or spawn, since a parent may later take back turns that its fork keeps.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from hashlib import blake2b
from itertools import chain
from typing import Literal

from msgspec.json import encode

from itemfold.capture.lines import LineReader, NumberedLine
from itemfold.capture.rollouts.copies import distinct_copies
from itemfold.capture.rollouts.files import Rollout
from itemfold.capture.rollouts.messages import RolloutMessage
from itemfold.capture.rollouts.parser import LineParser, ParsedLine
from itemfold.capture.rollouts.translator import JoinedRollouts, Translator
from itemfold.wire.codex.rollouts import LINE_TYPES
from itemfold.wire.records import Defect

ReadPosition = dict[str, tuple[int, str]]
"""For each thread, how many messages have been given, and a digest of their content."""

MAX_LINE_TYPES_NAMED = 100

Step = RolloutMessage | Iterator["Step"]
"""A message, or a whole child thread to read before going on. Forks can be nested deeper than Python's stack."""


@dataclass
class Report:
    """What reading has met that is no record."""

    bad_files: list[str] = field(default_factory=list)
    """A message for each. The other files were read all the same."""
    unknown_lines: Counter[str] = field(default_factory=Counter)

    def note_line(self, line_type: str) -> None:
        has_room = line_type in self.unknown_lines or len(self.unknown_lines) < MAX_LINE_TYPES_NAMED
        self.unknown_lines[line_type[:80] if has_room else "(others)"] += 1


class _ThreadFile:
    """The file that a thread is being read from."""

    def __init__(self, rollout: Rollout, translator: Translator, root: str) -> None:
        self.rollout, self.translator, self.parser = rollout, translator, LineParser(rollout, root)
        self._lines = LineReader(rollout.limit)
        self._seen: tuple[int, int] | None = None
        self.is_given_up = False
        translator.begin_file(rollout)

    @property
    def is_in_turn(self) -> bool:
        is_holding = self.parser.held or self.parser.review
        return bool(self.translator.turns.open or is_holding or not self.translator.opening.is_announced)

    def new_lines(self, *, is_growing: bool) -> Iterator[NumberedLine]:
        rollout = self.rollout
        if self.is_given_up:
            return
        if rollout.stream:
            yield from rollout.stream
            return
        try:
            stat = rollout.path.stat()
            if (now := (stat.st_size, stat.st_mtime_ns)) != self._seen or not is_growing:
                yield from self._lines.read_path(rollout.path, rollout.opener, is_growing=is_growing)
                self._seen = now
        except FileNotFoundError:
            if not is_growing:  # Codex may be moving it to the archive.
                raise


class RolloutReader:
    """Reads the files of a thread, its forks and its sub-agents. It never waits, and is not thread-safe."""

    def __init__(
        self,
        rollouts: Iterable[Rollout] = (),
        by: Literal["backfill", "catch_up", "follower"] = "backfill",
        *,
        position: ReadPosition | None = None,
        parent: "RolloutReader | None" = None,
        report: Report | None = None,
        item_ids: set[str] | None = None,
        with_items: bool = True,
    ) -> None:
        """Prepare to read these files.

        - `position`: Where an earlier reader stopped. What it covers is left out, if the files still have that content.
          Pass an empty one to start keeping a position.
        - `parent`: The reader of the first thread's parent.
        - `report`: Where to note a bad file, in place of raising.
        - `item_ids`: The ids of the items that the session has had.
        - `with_items`: False leaves the items out, which is quicker for counting tokens.
        """
        self.by, self._parent, self._report = by, parent, report
        self._item_ids = (set() if item_ids is None else item_ids) if with_items else None
        self._known: dict[tuple[datetime, str], Rollout] = {}
        self._unread: dict[str, list[Rollout]] = {}
        """Each thread's files that have not been begun, oldest first. A revert starts a new one."""
        self._unborn: dict[str | None, list[Rollout]] = defaultdict(list)
        """The first files of the threads that have not been begun, by parent, newest first."""
        self._threads: dict[str, _ThreadFile] = {}
        self.position: ReadPosition = {}
        """Covers all that has been yielded. It is kept only if the reader was given one."""
        self._saved = None if position is None else {thread: (n, digest) for thread, (n, digest) in position.items()}
        for rollout in distinct_copies(rollouts)[0]:
            self.add(rollout)

    def add(self, rollout: Rollout) -> None:
        """Add a file to the next batch or, if it is known, note where it is now."""
        if known := self._known.get(rollout.key):
            known.path = rollout.path
            return
        self._known[rollout.key], thread = rollout, rollout.header.id
        if thread not in self._threads and thread not in self._unread:
            self._unborn[rollout.header.parent].append(rollout)
            self._unborn[rollout.header.parent].sort(key=lambda each: each.key, reverse=True)
        self._unread[thread] = sorted([*self._unread.get(thread, ()), rollout], key=lambda each: each.key)

    def keep_only(self, thread: str) -> None:
        """Stop reading the files of all other threads."""
        self._threads = {thread: self._threads[thread]} if thread in self._threads else {}

    @property
    def is_between_turns(self) -> bool:
        return not any(file.is_in_turn for file in self._threads.values())

    def read(self, *, finish: bool = False) -> Iterator[RolloutMessage]:
        """Yield what the files have gained. Consume all of it. Raises FileRewritten, JoinedRollouts and OSError.

        With `finish`, nothing is held back to see what follows it. Reading can go on afterwards.
        """
        if self._saved:
            yield from self._read_past_position(self._saved, finish)
        else:
            yield from self._counted(self._read_threads(finish))

    def release(self) -> Iterator[RolloutMessage]:
        """Yield what is held back, such as the model's last answer."""
        for file in self._threads.values():
            yield from self._counted(self._release(file))

    def interrupt(self, thread: str) -> Iterator[RolloutMessage]:
        """End the turn that a thread's file leaves open, since its server has gone."""
        if file := self._threads.get(thread):
            file.translator.turns.interrupt()
            yield from self._counted(file.translator.out.take())

    # The position

    def _counted(self, messages: Iterable[RolloutMessage]) -> Iterator[RolloutMessage]:
        for message in messages:
            if at := message.position:
                at.by = self.by
            if self._saved is not None and not message.is_provisional:
                count, digest = self.position.get(message.thread, (0, ""))
                content = encode([digest, message.body, at and (at.turn, at.index, at.summary)])
                self.position[message.thread] = count + 1, blake2b(content, digest_size=16).hexdigest()
            yield message

    def _read_past_position(self, saved: ReadPosition, finish: bool) -> Iterator[RolloutMessage]:
        """Read from the start, and give only the news if each thread passes through its saved position."""
        self._saved, behind = {}, {thread for thread in saved if thread in self._unread}
        news = []
        for message in self._counted(self._read_threads(finish)):
            if message.thread not in behind:
                news.append(message)
            elif self.position.get(message.thread) == saved[message.thread]:
                behind.remove(message.thread)
            if not behind:
                yield from news
                news.clear()
        if behind:
            known, self._known, self._threads, self.position = self._known, {}, {}, {}
            self._item_ids = None if self._item_ids is None else set()
            for rollout in known.values():
                self.add(rollout)
            yield from self.read(finish=finish)

    # The order of threads

    def _read_threads(self, finish: bool) -> Iterator[RolloutMessage]:
        stack = [self._read_all(finish)]
        while stack:
            step = next(stack[-1], None)
            if step is None:
                stack.pop()
            elif isinstance(step, RolloutMessage):
                yield step
            else:
                stack.append(step)

    def _read_all(self, finish: bool) -> Iterator[Step]:
        for thread in reversed(list(self._threads)):  # A fork before its parent, which may take back the fork's turns.
            yield self._read_thread(thread, finish)
        # Those with no parent here, and then any that damaged headers have put in a circle.
        for first in sorted(
            (files[0] for files in self._unread.values()), key=lambda r: r.header.parent in self._unread
        ):
            if first.header.id not in self._threads:
                yield self._read_thread(first.header.id, finish)

    def _read_thread(self, thread: str, finish: bool) -> Iterator[Step]:
        for rollout in self._unread.pop(thread, ()):
            if earlier := self._threads.get(thread):
                yield from self._read_file(earlier, finish, is_last=False)
                yield from self._start_children(earlier, finish, rollout.header.timestamp)
            self._threads[thread] = self._begin_file(rollout, earlier)
        file = self._threads[thread]
        yield from self._read_file(file, finish, is_last=True)
        if finish:
            file.translator.opening.announce()
        yield from file.translator.out.take()
        yield from self._start_children(file, finish)

    def _begin_file(self, rollout: Rollout, earlier: _ThreadFile | None) -> _ThreadFile:
        header, others = rollout.header, self._parent._threads if self._parent else {}
        parent = self._threads.get(header.parent or "") or others.get(header.parent or "")
        translator = (
            earlier.translator if earlier else Translator(header, parent.translator if parent else None, self._item_ids)
        )
        root = parent.parser.root if parent and header.forked_from_id else header.forked_from_id or header.id
        return _ThreadFile(rollout, translator, root)

    def _read_file(self, file: _ThreadFile, finish: bool, *, is_last: bool) -> Iterator[Step]:
        translator, children = file.translator, self._unborn[file.rollout.header.id]
        is_growing, ends = not finish or self.by != "backfill", finish or not is_last
        yield from translator.out.take()
        try:
            lines = chain.from_iterable(map(file.parser.parse, file.new_lines(is_growing=is_growing)))
            for parsed in chain(lines, _flushed(file.parser) if ends else ()):
                if line := parsed.line:
                    if children:
                        yield from self._start_children(file, finish, line.timestamp, line.ordinal)
                    if self._report and line.type not in LINE_TYPES:
                        self._report.note_line(line.type)
                translator.translate(parsed)
                if translator.out.ready:
                    yield from translator.out.take()
        except (OSError, JoinedRollouts) as error:
            # Whoever keeps a position comes back, and the file may be readable then.
            if self._report is None or (self._saved is not None and isinstance(error, OSError)):
                raise
            file.is_given_up = True
            self._report.bad_files.append(str(error))
            translator.report_loss(b"", Defect("wrong_shape", "the rest of this rollout was not read"))
        if ends:
            translator.turns.end_file()
        yield from translator.out.take()

    def _start_children(
        self, parent: _ThreadFile, finish: bool, moment: datetime | None = None, ordinal: int = 0
    ) -> Iterator[Step]:
        """Read the threads that began before the parent wrote this line, or else all of them."""
        children = self._unborn[parent.rollout.header.id]
        while children:
            header = children[-1].header
            if (moment and header.timestamp >= moment) or 0 < ordinal < header.history_end:
                return
            children.pop()
            if header.id not in self._threads:
                if not header.spawned_by:  # The fork's model sees what its parent's has said so far.
                    yield from self._release(parent, with_lines=moment is None)
                parent.translator.opening.announce()
                yield from parent.translator.out.take()
                yield self._read_thread(header.id, finish)

    @staticmethod
    def _release(file: _ThreadFile, *, with_lines: bool = True) -> list[RolloutMessage]:
        for parsed in file.parser.flush() if with_lines else ():
            file.translator.translate(parsed)
        file.translator.out.release()
        return file.translator.out.take()


def _flushed(parser: LineParser) -> Iterator[ParsedLine]:
    yield from parser.flush()
