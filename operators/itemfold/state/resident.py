"""The sessions that are in memory: the most recently used, up to a bound on their index rows."""

from collections import OrderedDict

from itemfold.core.model.outcome import Output
from itemfold.core.model.session import Session
from itemfold.state.format import Changes, delete_session, load_session, save_session, session_prefix
from itemfold.state.store import LocalStore

SESSION_OVERHEAD_ROWS = 16
"""An empty session takes about as much memory as this many rows."""


class ResidentSessions:
    """Whatever is got from here counts as changed. One session larger than the bound stays while it is in use.

    It begins with a tenth of its bound, and earns the rest by having to load sessions. So sessions that never come
    back take little memory.
    """

    def __init__(self, store: LocalStore, output: Output, max_rows: int, *, log_changes: bool) -> None:
        self.max_rows = max_rows
        self.rows = 0
        self._rows_loaded = 0
        self._store = store
        self._output = output
        self._sessions: OrderedDict[str, tuple[Session, int]] = OrderedDict()
        """Least recently used first, each with the rows that it is counted as."""
        self._recent: dict[str, Session] = {}
        """Used since the last `trim`, so their place and size are out of date."""
        self._unsaved: dict[str, Session] = {}
        self._changes: Changes | None = {} if log_changes else None

    def get(self, session_id: str) -> Session | None:
        if session := self._recent.get(session_id):
            return session
        if cached := self._sessions.get(session_id):
            session = self._recent[session_id] = self._unsaved[session_id] = cached[0]
            return session
        session = load_session(session_id, self._store.records(session_prefix(session_id)), self._output)
        if session:
            self._rows_loaded += len(session.rows) + SESSION_OVERHEAD_ROWS
            self[session_id] = session
        return session

    def __setitem__(self, session_id: str, session: Session) -> None:
        if self.rows + len(session.rows) > self._room():
            self.trim()
        self._count(session)
        self._recent[session_id] = self._unsaved[session_id] = session

    def __delitem__(self, session_id: str) -> None:
        session, rows = self._sessions.pop(session_id)
        self.rows -= rows
        self._recent.pop(session_id, None)
        self._unsaved.pop(session_id, None)
        self.write(delete_session(session))

    def _room(self) -> int:
        return min(self.max_rows // 10 + self._rows_loaded, self.max_rows)

    def _count(self, session: Session) -> None:
        rows = len(session.rows) + SESSION_OVERHEAD_ROWS
        self.rows += rows - self._sessions.pop(session.id, (session, 0))[1]
        self._sessions[session.id] = session, rows

    def trim(self) -> None:
        """Move the least recently used sessions to the store, until the rest are within the bound."""
        for session in self._recent.values():
            self._count(session)
        self._recent.clear()
        room = self._room()
        while self.rows > room and len(self._sessions) > 1:
            session_id, (session, rows) = self._sessions.popitem(last=False)
            self.rows -= rows
            if self._unsaved.pop(session_id, None):
                self.write(save_session(session))

    def save(self) -> None:
        self.trim()
        changes: Changes = {}
        for session in self._unsaved.values():
            changes |= save_session(session)
        self._unsaved.clear()
        self.write(changes)

    def take_changes(self) -> Changes:
        self.save()
        changes, self._changes = self._changes or {}, {}
        return changes

    def write(self, changes: Changes) -> None:
        self._store.write(changes)
        if self._changes is not None:
            self._changes |= changes
