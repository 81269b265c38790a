"""Naming sessions after top-level threads, for a client that names none."""

from itemfold.capture.traffic import Selected
from itemfold.wire.codex import methods

MAX_HELD = 1000

Placed = list[tuple[str | None, Selected]]


class ThreadSessions:
    """Each top-level thread is a session, and its forks and sub-agents go with it.

    A sub-agent can speak before its parent names it. Where several sessions could have spawned it,
    its messages are held until one of them does name it.
    """

    def __init__(self) -> None:
        self._sessions: dict[str, str] = {}
        self._in_turn: set[str] = set()
        self._held: dict[str, list[Selected]] = {}
        self._latest: str | None = None

    def place(self, message: Selected, opening_thread: bool) -> Placed:
        """The messages that can be published now, with their sessions."""
        thread = message.thread
        if thread is None:
            return [(self._latest, message)]
        if thread not in self._sessions:
            if (session := self._find_session(thread, message, opening_thread)) is None:
                self._held.setdefault(thread, []).append(message)
                return []
            self._sessions[thread] = session
        earlier = self._held.pop(thread, [])
        # An announcement goes first: it tells the operator which timeline the rest belong to.
        return self._release(thread, [message, *earlier] if message.announced else [*earlier, message])

    def release_all(self) -> Placed:
        """Give up waiting: each thread still held becomes a session of its own."""
        placed: Placed = []
        while self._held:
            thread = next(iter(self._held))
            self._sessions[thread] = thread
            placed += self._release(thread, self._held.pop(thread))
        return placed

    def _find_session(self, thread: str, message: Selected, opening_thread: bool) -> str | None:
        if message.parent:
            return self._sessions.get(message.parent, message.parent)
        if message.announced or message.direction == "client":
            return thread
        busy = {self._sessions[other] for other in self._in_turn}
        if not opening_thread and len(busy) <= 1:
            return next(iter(busy), thread)
        waited_enough = message.method == methods.TURN_COMPLETED or len(self._held.get(thread, ())) >= MAX_HELD
        return thread if waited_enough else None

    def _release(self, thread: str, messages: list[Selected]) -> Placed:
        session = self._latest = self._sessions[thread]
        placed: Placed = []
        for message in messages:
            placed.append((session, message))
            if message.method == methods.TURN_STARTED:
                self._in_turn.add(thread)
            elif message.method in (methods.TURN_COMPLETED, methods.THREAD_CLOSED):
                self._in_turn.discard(thread)
            for child in message.children:
                self._sessions.setdefault(child, session)
                placed += self._release(child, self._held.pop(child, []))
        return placed
