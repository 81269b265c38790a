"""Which session each thread of a server belongs to."""

import logging

from itemfold.capture.traffic import Selected
from itemfold.wire.codex import methods

log = logging.getLogger("itemfold")

MAX_HELD = 1000

Placed = list[tuple[str | None, Selected]]


class ThreadSessions:
    """A top-level thread has the session that it is bound to, or else the default, or else one named after it.

    Forks and sub-agents go with their parent. A sub-agent can speak before its parent names it. Where several sessions
    could have spawned it, its messages are held until one of them does name it.
    """

    def __init__(self, default: str | None) -> None:
        self._default = default
        self._is_shared = default is None
        self._sessions: dict[str, str] = {}
        self._in_turn: set[str] = set()
        self._held: dict[str, list[Selected]] = {}
        self._latest = default

    def place(self, message: Selected, *, opening: bool, binding: bool) -> Placed:
        """The messages that can be published now, with their sessions.

        `opening` says that a request to open a thread is unanswered, and `binding` that one of those binds it.
        """
        thread = message.thread
        self._is_shared |= binding
        if thread is None:
            # It is a loss, and could be of any that is running.
            return [(session, message) for session in sorted(self._busy())] or [(self._latest, message)]
        if message.binding:
            self._bind(thread, message)
        if thread not in self._sessions:
            if (session := self._find_session(thread, message, opening, binding)) is None:
                self._held.setdefault(thread, []).append(message)
                return []
            self._sessions[thread] = session
        earlier = self._held.pop(thread, [])
        # An announcement goes first: it tells the operator which timeline the rest belong to.
        return self._release(thread, [message, *earlier] if message.announced else [*earlier, message])

    def _bind(self, thread: str, message: Selected) -> None:
        """A fork's request binds its source too, if that is not known here."""
        assert message.binding is not None
        wanted = thread if message.binding.is_faulty else message.binding.session
        known = self._sessions.get(thread) or self._sessions.get(message.parent or "")
        if wanted and known is None:
            self._sessions[thread] = wanted
        elif wanted not in (None, known) and message.announced:
            log.warning("the thread %r stays in the session %r, which has its history", thread, known)
            message.binding = None  # Its labels are another session's.

    def release_all(self) -> Placed:
        """Give up waiting: each thread still held becomes a session of its own."""
        placed: Placed = []
        while self._held:
            thread = next(iter(self._held))
            self._sessions[thread] = thread
            placed += self._release(thread, self._held.pop(thread))
        return placed

    def _busy(self) -> set[str]:
        return {self._sessions[thread] for thread in self._in_turn}

    def _find_session(self, thread: str, message: Selected, opening: bool, binding: bool) -> str | None:
        if not self._is_shared:
            return self._default
        if message.parent in self._sessions:
            return self._sessions[message.parent]
        waited_enough = message.method == methods.TURN_COMPLETED or len(self._held.get(thread, ())) >= MAX_HELD
        if binding and message.method == methods.THREAD_STARTED:  # The reply will say whose it is.
            return None
        if message.announced or message.direction == "client":
            return self._default or message.parent or thread
        if not opening and len(busy := self._busy()) <= 1:
            return next(iter(busy), self._default or thread)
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
