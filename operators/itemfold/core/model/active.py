"""The threads that have something under way. Each is copied as a rule gets it, so that the rule can be undone."""

from collections.abc import Callable, Iterable

from msgspec.msgpack import Decoder, Encoder

from itemfold.core.model.cursor import Cursor
from itemfold.core.model.open_work import ThreadState, Turn
from itemfold.core.model.pages import Journal
from itemfold.core.model.rows import ThreadRow
from itemfold.wire.events import MAIN

_pack, _unpack = Encoder().encode, Decoder(ThreadState).decode


class Thread:
    __slots__ = ("cursor", "row", "state", "timeline")

    def __init__(self, row: ThreadRow, state: ThreadState, cursor: Cursor) -> None:
        self.row = row
        self.state = state
        self.cursor = cursor
        self.timeline = cursor.timeline


class ActiveThreads:
    """No lookup goes through them all, as a session can have thousands of idle sub-agents."""

    __slots__ = ("_by_id", "_by_timeline", "_copied", "_journal", "_running", "_stored")

    def __init__(self, stored: dict[int, ThreadState], journal: Journal) -> None:
        self._stored, self._journal = stored, journal
        self._by_id: dict[str, Thread] = {}
        self._by_timeline: dict[str, dict[int, Thread]] = {}
        self._running: dict[int, Thread] = {}
        self._copied: set[Thread] = set()

    def begin_record(self) -> None:
        self._copied.clear()

    def get(self, provider_id: str) -> Thread | None:
        thread = self._by_id.get(provider_id)
        if thread is not None and thread not in self._copied:
            self._copied.add(thread)
            self._journal.append((self._put_back, _pack(thread.state)))
        return thread

    def get_without_undo(self, provider_id: str) -> Thread | None:
        return self._by_id.get(provider_id)

    def _put_back(self, packed: bytes) -> None:
        state = _unpack(packed)
        self._stored[state.row] = state

    def _got(self, threads: Iterable[Thread]) -> list[Thread]:
        return [thread for thread in threads if self.get(thread.row.name)]

    def all(self) -> list[Thread]:
        return self._got(self._by_id.values())

    def on(self, timeline: str) -> list[Thread]:
        return self._got(t for t in self._by_timeline.get(timeline, {}).values() if t.row.timeline == timeline)

    def on_or_under(self, timeline: str) -> list[Thread]:
        """List the threads of a timeline, and of the branches that began from it."""
        return self._got(self._by_timeline.get(timeline, {}).values())

    def running(self, wanted: Callable[[Thread, Turn], object]) -> list[Thread]:
        """List the threads with an open turn, the newest first."""
        found = [thread for thread in self._running.values() if thread.state.turn and wanted(thread, thread.state.turn)]
        return self._got(sorted(found, key=lambda thread: -thread.row.row))

    def has_announced_turn(self) -> bool:
        return any(thread.state.turn and thread.state.turn.announced for thread in self._running.values())

    def set_turn(self, thread: Thread, turn: Turn | None) -> None:
        thread.state.turn = turn
        if turn:
            self._running[thread.row.row] = thread
        else:
            self._running.pop(thread.row.row, None)

    def add(self, thread: Thread) -> Thread:
        row = thread.row
        if row.row not in self._stored:
            self._stored[row.row] = thread.state
            self._journal.append((self._stored.pop, row.row, None))
            self._copied.add(thread)
        self._by_id[row.name] = thread
        for name in _timelines(thread):
            self._by_timeline.setdefault(name, {})[row.row] = thread
        self.set_turn(thread, thread.state.turn)
        return thread

    def remove(self, thread: Thread) -> None:
        del self._by_id[thread.row.name], self._stored[thread.row.row]
        for name in _timelines(thread):
            del self._by_timeline[name][thread.row.row]


def _timelines(thread: Thread) -> set[str]:
    return {thread.timeline.name, thread.row.parent_timeline or MAIN}
