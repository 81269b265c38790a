"""The order in which to read rollouts: each thread at the moment that its parent forked or spawned it.

A parent may later take back turns that its fork keeps, so reading one file after another would not do.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from datetime import datetime

from itemfold.capture.rollouts.entries import Rollout
from itemfold.capture.rollouts.translation import Translation
from itemfold.wire.records import Record

Step = Record | Iterator["Step"]
"""A record, or a whole child thread to read before going on."""


def read_rollouts(rollouts: Iterable[Rollout], session: str | None) -> Iterator[Record]:
    """Without `session`, each family of threads is a session, named after its first thread."""
    families = _Families(rollouts)
    shared_ids: set[str] = set()
    for first in families.founders():
        thread = Translation(first.header, session or first.header.id, None, shared_ids if session else set())
        stack = [families.read(thread)]
        while stack:
            step = next(stack[-1], None)
            if step is None:
                stack.pop()
            elif isinstance(step, Record):
                yield step
            else:
                stack.append(step)


class _Families:
    def __init__(self, rollouts: Iterable[Rollout]) -> None:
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

    def read(self, thread: Translation) -> Iterator[Step]:
        children = self._children[thread.id]
        for rollout in self._unread.pop(thread.id, ()):
            yield from self._born_before(rollout.header.timestamp, children, thread)
            yield from thread.begin_file(rollout)
            for number, line, defect in rollout.lines():
                entry = thread.parse(line, defect)
                if entry and children:
                    yield from self._born_before(entry.timestamp, children, thread)
                yield from thread.translate(number, line, defect, entry)
            yield from thread.end_file()
        yield from thread.announce()
        yield from self._born_before(None, children, thread)

    def _born_before(self, moment: datetime | None, children: deque[Rollout], parent: Translation) -> Iterator[Step]:
        while children and (moment is None or children[0].header.timestamp < moment):
            child = children.popleft().header
            if child.id in self._unread:
                yield from parent.announce()
                yield self.read(Translation(child, parent.session, parent, parent.item_ids))
