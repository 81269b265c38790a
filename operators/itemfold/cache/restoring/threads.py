"""Finds a thread's conversation, and builds the logs of the thread and its sub-agents."""

import sqlite3
from typing import Any

from msgspec.json import decode

from itemfold.blobs.store import Blobs
from itemfold.cache.history import Histories, Reason
from itemfold.cache.repairs import HistoryItem
from itemfold.cache.restoring.chunks import Chunks
from itemfold.cache.restoring.from_history import LineMaker, StoredTurn, missing_from
from itemfold.cache.scope import Epoch, NotFound, Scope, all_labels_of, conversation_of
from itemfold.errors import ItemfoldError
from itemfold.wire.chunks import START
from itemfold.wire.codex.headers import as_header
from itemfold.wire.codex.rollouts import HELPER_ROLES
from itemfold.wire.events import MAIN, TimelineStarted, TurnCompleted
from itemfold.wire.restoring import ThreadLog, ThreadOwner, ThreadRollouts
from itemfold.wire.session_ids import requested_id

_BRANCHES = """
SELECT provider_id, started FROM branches
LEFT JOIN identities ON public_id = json_extract(CAST(started AS TEXT), '$.timeline')
WHERE branches.epoch = ? ORDER BY id
"""
_TURNS = """
SELECT provider_id, timeline, reverted, started_ms, ending FROM turns JOIN identities ON public_id = turn_id
WHERE turns.epoch = ? AND provider_thread_id = ? ORDER BY id
"""
_NO_LINES = (
    "The thread {} was recorded without its rollout's lines, so it comes from its history. Its instructions, dynamic"
    " tools, model, settings and earlier context could not be brought back, and `thread/read` shows only its messages."
)
_TOO_FEW_LINES = "The end of the thread {} comes from its history, without the settings and context of those turns."
# A harness's messages need name no thread. Their session's id then stands for one.
_HAS_THREAD = """
SELECT DISTINCT epoch FROM identities WHERE provider_thread_id = ?1 UNION SELECT id FROM epochs WHERE session = ?1
AND NOT EXISTS (SELECT 1 FROM identities WHERE epoch = epochs.id AND provider_thread_id NOT NULL)
"""


class AmbiguousThread(ItemfoldError):
    def __init__(self) -> None:
        super().__init__("several sessions have this thread, so name the one that is meant")


def conversation_with(database: sqlite3.Connection, thread: str, scope: Scope, session: str | None) -> list[Epoch]:
    """Return the epochs of the conversation that has a thread. `session` only chooses among several."""
    in_scope, values = scope.condition(database)
    query = (
        f"SELECT id, session FROM epochs WHERE id IN ({_HAS_THREAD}) AND ordinal > 0 AND {in_scope} ORDER BY ordinal"
    )
    first: dict[str, int] = {}  # Of those who asked for one id, the first to have the thread is its owner.
    for epoch, name in database.execute(query, (thread, *values)):
        first.setdefault(requested_id(name), epoch)
    if not first:
        raise NotFound("thread")
    if len(first) > 1 and requested_id(session or "") not in first:
        raise AmbiguousThread
    return conversation_of(database, first.get(requested_id(session or "")) or next(iter(first.values())), scope)


def owner_of(database: sqlite3.Connection, epochs: list[Epoch]) -> ThreadOwner:
    return ThreadOwner(requested_id(epochs[-1].session), all_labels_of(database, epochs))


class RolloutBuilder:
    def __init__(self, database: sqlite3.Connection, epochs: list[Epoch], scope: Scope, blobs: Blobs | None) -> None:
        self._database, self._epochs, self._blobs, self._session = database, epochs, blobs, epochs[-1].session
        self._histories = Histories(database, blobs, scope._replace(epoch=epochs[-1].name))
        self._chunks = Chunks(database, [epoch.id for epoch in epochs], self._resolve)
        self._branches = {
            epoch.id: [
                (t, decode(started, type=TimelineStarted)) for t, started in database.execute(_BRANCHES, (epoch.id,))
            ]
            for epoch in epochs
        }
        self._reasons: set[Reason] = set()
        self._not_restored: list[str] = []

    def build(self, thread: str, have: str | None = None) -> ThreadRollouts:
        """Return a thread's log, and then its sub-agents'. If the caller's log ends at `have`, its lines are left out.

        The sub-agents' come all the same, since a sub-agent can go on while its parent's log stays as it is.
        """
        logs, family = [self._log_of(thread, None if self._is_forgotten_fork(thread) else have)], [thread]
        for parent in family:
            for child in self._sub_agents_of(parent):
                if child not in family:
                    family.append(child)
                    logs.append(self._log_of(child, None))
        owner, reasons, not_restored = owner_of(self._database, self._epochs), self._reasons, self._not_restored
        return ThreadRollouts(owner, logs + self._sources_of(logs[0]), sorted(reasons), not_restored)

    def _is_forgotten_fork(self, thread: str) -> bool:
        """Whether a thread is a fork that the operator has not seen since its session was closed."""
        epochs = self._epochs_with(thread)
        is_fork = any(name == thread and branch.reason == "fork" for name, branch in self._branches[epochs[0].id])
        return is_fork and (epochs[-1] is not self._epochs[-1] or bool(epochs[-1].closed))

    def _sources_of(self, log: ThreadLog) -> list[ThreadLog]:
        """Return the whole logs of the threads that a forgotten fork came from. Only beside them is it a fork again."""
        found = {log.thread_id: log}
        while self._is_forgotten_fork(log.thread_id) and (source := _forked_from(log)):
            if source in found or not self._epochs_with(source):
                break
            self._reasons, self._not_restored = set(), []
            log = self._log_of(source, None)
            if self._reasons or self._not_restored:
                break
            found[source] = log
        return list(found.values())[1:]

    def _timeline_of(self, thread: str, epoch: Epoch) -> str:
        own = (b.timeline for name, b in self._branches[epoch.id] if name == thread and b.reason != "superseded")
        return next(own, MAIN)

    def _sub_agents_of(self, thread: str) -> list[str]:
        return [
            child
            for epoch in self._epochs_with(thread)
            for child, branch in self._branches[epoch.id]
            if child and branch.reason == "sub_agent" and branch.role not in HELPER_ROLES
            if branch.parent == self._timeline_of(thread, epoch)
        ]

    def _epochs_with(self, thread: str) -> list[Epoch]:
        rows = {epoch for (epoch,) in self._database.execute(_HAS_THREAD, (thread,))}
        return [epoch for epoch in self._epochs if epoch.id in rows]

    def _turns_of(self, thread: str) -> dict[str | None, StoredTurn]:
        turns = {}
        for epoch in self._epochs_with(thread):
            own = self._timeline_of(thread, epoch)
            for name, timeline, reverted, started_ms, ending in self._database.execute(_TURNS, (epoch.id, thread)):
                has_ended = bool(ending) and decode(ending, type=TurnCompleted).status != "interrupted"
                turns[name] = StoredTurn(timeline == own and not reverted, started_ms, has_ended, not epoch.closed)
        return turns

    def _log_of(self, thread: str, have: str | None) -> ThreadLog:
        timeline, turns = self._timeline_of(thread, self._epochs_with(thread)[0]), self._turns_of(thread)
        whole, reasons = self._histories.entries(self._session, timeline, "all")
        self._reasons |= reasons
        # A thread that was rebuilt from this one has gone on in the same timeline.
        history = whole[: max((n for n, e in enumerate(whole, 1) if e.thread == thread), default=len(whole))]
        ranks: dict[str | None, int] = {entry.turn: rank for rank, entry in enumerate(history, 1) if entry.turn}
        chain = self._chunks.log_of(thread, ranks, {name for name, turn in turns.items() if not turn.is_standing})
        digest, last_turn = chain[-1].digest if chain else START, next(reversed(ranks), None)
        folded = [name for name, turn in turns.items() if turn.is_standing and turn.has_ended and turn.is_in_open_epoch]
        answer = ThreadLog(thread, None, digest, None, folded[-1] if folded and not reasons else None)
        if have and have == digest and last_turn in (None, *(chunk.turn for chunk in chain)):
            return answer
        log = list(self._chunks.lines(chain))
        missing = missing_from(log, history)
        made = LineMaker(thread, log, turns).lines(missing, self._compaction_in(missing, timeline, whole, history))
        answer.lines = [line.text.decode() for line in log] + [line.decode() for line in made]
        answer.digest = log[-1].digest if log else START
        recorded = {None, *(line.turn for line in log)}
        unrecorded = list(dict.fromkeys(e.turn for e in missing if e.thread == thread and e.turn not in recorded))
        answer.unrecorded_turn_id = unrecorded[-1] if unrecorded else None
        if not log:
            self._not_restored.append(_NO_LINES.format(thread))
        elif unrecorded or answer.digest != digest:
            self._not_restored.append(_TOO_FEW_LINES.format(thread))
        return answer

    def _compaction_in(
        self, missing: list[HistoryItem], timeline: str, whole: list[HistoryItem], history: list[HistoryItem]
    ) -> dict[int, list[dict[str, Any]]]:
        """Return the last compaction's result, by how many of the missing items come before it."""
        seen = self._histories.entries(self._session, timeline, "model")[0] if missing else []
        replacement = [entry.item for entry in seen if entry.is_compacted]
        before = len(whole) - (len(seen) - len(replacement)) - (len(history) - len(missing))
        return {before: replacement} if replacement else {}

    def _resolve(self, value: Any) -> Any:
        if self._blobs:
            return self._blobs.resolve(self._session, value, lambda: None)
        return value


def _forked_from(log: ThreadLog) -> str | None:
    headers = filter(None, map(as_header, log.lines or ()))
    return next((header.forked_from_id for header in headers if header.id == log.thread_id), None)
