"""The order in which to read rollouts: each thread at the moment that its parent forked or spawned it.

A parent may later take back turns that its fork keeps, so reading one file after another would not do.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain

from itemfold.capture.owners import Owner, OwnerError
from itemfold.capture.rollouts.entries import KNOWN_LINES, Rollout
from itemfold.capture.rollouts.lines import Line, Lines
from itemfold.capture.rollouts.outbox import Told
from itemfold.capture.rollouts.owners import OwnerOptions
from itemfold.capture.rollouts.translation import AnotherRollout, Teller, Translation
from itemfold.errors import ItemfoldError
from itemfold.wire.records import Defect, Record

MAX_LINE_TYPES_NAMED = 100

Step = tuple[Translation, Told] | Iterator["Step"]
"""A message, or a whole child thread to read before going on."""


@dataclass
class Report:
    """What reading has met that is no record."""

    bad_files: list[str] = field(default_factory=list)
    """A message for each. The other files were read all the same."""
    unknown_lines: Counter[str] = field(default_factory=Counter)

    def note_line(self, line_type: str) -> None:
        has_room = line_type in self.unknown_lines or len(self.unknown_lines) < MAX_LINE_TYPES_NAMED
        self.unknown_lines[line_type[:80] if has_room else "(others)"] += 1


def read_rollouts(
    rollouts: Iterable[Rollout], options: OwnerOptions, report: Report | None, limit: int
) -> Iterator[Record]:
    """Give each family of threads to its owner. One whose owner the options contradict is left out whole."""
    families = Families(rollouts, "backfill", report)
    item_ids: dict[Owner, set[str]] = defaultdict(set)
    for first in families.founders():
        try:
            owner = options.owner_of(families.members(first), first.header.parent, [])
        except OwnerError as error:
            if report is None:
                raise
            report.bad_files.append(str(error))
            families.leave_out(first)
            continue
        for thread, told in families.tell(first, item_ids[owner]):
            yield thread.out.as_record(owner, told, limit)
        if owner.session == first.header.id:
            del item_ids[owner]


class Families:
    def __init__(self, rollouts: Iterable[Rollout], by: Teller, report: Report | None = None) -> None:
        self._by, self._report = by, report
        self.threads: dict[str, Translation] = {}
        """Those of the family that was told last."""
        self._unread: dict[str, list[Rollout]] = {}
        """Each thread's files, oldest first: a revert starts a new one."""
        self._children: dict[str | None, deque[Rollout]] = defaultdict(deque)
        # Of two copies of a file, the one that was named last is read.
        distinct = {(rollout.header.timestamp, rollout.header.id): rollout for rollout in rollouts}
        for _, rollout in sorted(distinct.items()):
            if rollout.header.id not in self._unread:
                self._children[rollout.header.parent].append(rollout)
            self._unread.setdefault(rollout.header.id, []).append(rollout)

    def founders(self) -> Iterator[Rollout]:
        """Threads with no parent among the files, and then any that damaged headers left out of every family."""
        firsts = [files[0] for files in self._unread.values()]
        for first in sorted(firsts, key=lambda first: first.header.parent in self._unread):
            if first.header.id in self._unread:
                yield first

    def members(self, first: Rollout) -> Iterator[str]:
        waiting, seen = deque([first.header.id]), set()
        while waiting:
            if (thread := waiting.popleft()) not in seen:
                seen.add(thread)
                waiting += (child.header.id for child in self._children[thread])
                yield thread

    def leave_out(self, first: Rollout) -> None:
        for thread in self.members(first):
            self._unread.pop(thread, None)

    def tell(self, first: Rollout, item_ids: set[str]) -> Iterator[tuple[Translation, Told]]:
        self.threads = {}
        stack = [self._read(Translation(first.header, None, item_ids, self._by))]
        while stack:
            step = next(stack[-1], None)
            if step is None:
                stack.pop()
            elif isinstance(step, tuple):
                yield step
            else:
                stack.append(step)

    def _read(self, thread: Translation) -> Iterator[Step]:
        if self._by != "backfill":
            self.threads[thread.id] = thread
        children = self._children[thread.id]
        for rollout in self._unread.pop(thread.id, ()):
            yield from self._born_before(rollout.header.timestamp, children, thread)
            thread.begin_file(rollout)
            try:
                yield from self._read_file(rollout, thread, children)
            except (OSError, AnotherRollout) as error:
                self._give_up(error, thread)
            thread.end_file()
            yield from _taken(thread)
        thread.announce()
        yield from _taken(thread)
        yield from self._born_before(None, children, thread)

    def _read_file(self, rollout: Rollout, thread: Translation, children: deque[Rollout]) -> Iterator[Step]:
        yield from _taken(thread)
        lines = Lines(rollout.header, is_bare=rollout.is_bare)
        torn: list[Told] = []
        for line in chain(chain.from_iterable(map(lines.take, rollout.lines())), lines.flush()):
            yield from ((thread, told) for told in torn)
            if line.entry and children:
                yield from self._born_before(line.entry.timestamp, children, thread)
            self._note_if_unknown(line)
            thread.translate(line)
            torn = thread.out.take() if line.entry is None and not line.defect else []
            yield from _taken(thread)
        for told in torn:
            # A last line that is cut short may be whole next time, and then needs its sequence.
            told.is_extra |= isinstance(told.message, bytes)
            yield thread, told

    def _note_if_unknown(self, line: Line) -> None:
        if self._report and line.entry and line.entry.type not in KNOWN_LINES:
            self._report.note_line(line.entry.type)

    def _give_up(self, error: OSError | ItemfoldError, thread: Translation) -> None:
        if self._report is None:
            raise error
        self._report.bad_files.append(str(error))
        thread.announce()
        thread.out.report_loss(b"", Defect("wrong_shape", "the rest of this rollout was not read"), is_extra=True)

    def _born_before(self, moment: datetime | None, children: deque[Rollout], parent: Translation) -> Iterator[Step]:
        while children and (moment is None or children[0].header.timestamp < moment):
            child = children.popleft().header
            if child.id in self._unread:
                parent.announce()
                yield from _taken(parent)
                yield self._read(Translation(child, parent, parent.item_ids, self._by))


def _taken(thread: Translation) -> Iterator[Step]:
    return ((thread, told) for told in thread.out.take())
