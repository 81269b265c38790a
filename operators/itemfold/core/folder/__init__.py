"""The way into the core: one record in, its events and a verdict out."""

from itemfold.core.codex.chunks import fold_barrier
from itemfold.core.codex.deltas import is_short_delta
from itemfold.core.codex.reading import Incoming, Unused, read_or_refuse
from itemfold.core.folder.applying import fold_cached_delta, fold_into, is_surely_its_own
from itemfold.core.folder.routing import fold_for_its_owner, with_a_session
from itemfold.core.folder.state import FolderState
from itemfold.core.model.outcome import Counts, Decision, Gauges, Outcome
from itemfold.core.settings import Settings
from itemfold.wire.codex import methods
from itemfold.wire.records import Record


class Folder:
    """Folds the records of any number of sessions, and keeps each session in memory until it is closed.

    It does no I/O. Use it from one thread.
    """

    def __init__(self, settings: Settings | None = None) -> None:
        self.settings = settings or Settings()
        self._state = FolderState(self.settings)

    def fold(self, record: Record) -> Outcome:
        """Fold one record. Bad input never raises: it comes back as a dead letter."""
        state = self._state
        state.output.counts["input_bytes",] += len(record.value or b"")
        if record.session and is_short_delta(record) and (outcome := fold_cached_delta(state, record)):
            return outcome

        message = read_or_refuse(record, self.settings)
        if not record.session:
            record, message = with_a_session(state, record, message)
        if isinstance(message, Unused):
            return state.ignored(record.session, message.method, message.why)
        if type(message) is Incoming and message.method == methods.BARRIER:
            state.begin(record, message)
            fold_barrier(state.output, message)
            return state.outcome(record.session, message.method, "emitted")

        session = state.sessions.get(record.session) if record.session else None
        if session and is_surely_its_own(session, record, message):
            return fold_into(state, session, record, message)
        return fold_for_its_owner(state, session, record, message)

    @property
    def gauges(self) -> Gauges:
        """How many `sessions`, `open_turns`, `open_responses` and `waiting_calls` there are now."""
        return self._state.output.gauges

    def take_counts(self) -> Counts:
        """Return what has been counted since the last call, keyed by a counter's name and its labels."""
        counts = self._state.output.counts.copy()
        self._state.output.counts.clear()
        return counts

    def take_mixed_sessions(self) -> list[str]:
        """Return the latest few sessions, since the last call, in which a thread began that seems unrelated."""
        found = list(dict.fromkeys(self._state.output.mixed_sessions))
        self._state.output.mixed_sessions.clear()
        return found

    def trace(self) -> list[Decision]:
        """Add what becomes of each item to this list, from now on. The caller empties it."""
        self._state.output.decisions = []
        return self._state.output.decisions
