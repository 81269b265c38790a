"""A folder whose state can be larger than memory, can be saved, and expires."""

from collections.abc import Callable, Iterator, Mapping
from typing import Self

from itemfold.core.folder import Folder
from itemfold.core.model.session import Session
from itemfold.core.settings import Settings
from itemfold.errors import ItemfoldError
from itemfold.state.erasures import ERASED_RETENTION_MS, StoredTombstones
from itemfold.state.format import (
    CHECKPOINT_KEY,
    Changes,
    Checkpoint,
    check_format,
    decode_checkpoint,
    encode_checkpoint,
)
from itemfold.state.resident import ResidentSessions
from itemfold.state.store import LocalStore
from itemfold.wire.events import Event, Topic

CACHE_ROWS = 250_000
IDLE_RETENTION_MS = 30 * 24 * 3_600_000
SESSIONS_AT_ONCE = 100
"""How many sessions one record can expire, which bounds a transaction when many fall idle together."""

Events = list[tuple[Topic, Event]]


class StoredFolder(Folder):
    """A `Folder` whose state can be saved. It keeps the sessions in use in memory, and the rest in a temporary file.

    Damaged state raises `itemfold.state.format.CorruptState` when it is read, which may be in `fold`.

    - `cache_rows`, `idle_retention_ms`, `erased_retention_ms`: As the options of `itemfold run`, with times in ms.
    - `log_changes`: Pass False if you never call `take_changes`.
    - `store`, `is_misplaced`: For the operator's own use.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        store: LocalStore | None = None,
        cache_rows: int = CACHE_ROWS,
        idle_retention_ms: int = IDLE_RETENTION_MS,
        erased_retention_ms: int = ERASED_RETENTION_MS,
        log_changes: bool = True,
        is_misplaced: Callable[[str], bool] | None = None,
    ) -> None:
        super().__init__(settings)
        self._store = store or LocalStore()
        self._state.sessions = self.cache = ResidentSessions(
            self._store, self._state.output, cache_rows, log_changes=log_changes
        )
        self._idle_retention_ms = idle_retention_ms
        self._state.is_misplaced = is_misplaced
        self._none_seen_before_ms = 0
        stored = self._store.get(CHECKPOINT_KEY)
        self.checkpoint = Checkpoint(namespace=self.settings.namespace) if stored is None else decode_checkpoint(stored)
        if self.checkpoint.namespace != self.settings.namespace:
            raise ItemfoldError(
                f"the state was made under the namespace {self.checkpoint.namespace!r}, not "
                f"{self.settings.namespace!r}. Keep that namespace, or start afresh under a new --prefix"
            )
        self._state.time, self._state.output.gauges = self.checkpoint.time, self.checkpoint.gauges
        self._state.tombstones = self._tombstones = StoredTombstones(self._store, self.cache.write, self.checkpoint)
        self._erased_retention_ms = erased_retention_ms

    @classmethod
    def restored(cls, saved: Mapping[bytes, bytes | None], settings: Settings | None = None) -> Self:
        """Return a folder that carries on from the latest value of every key that `take_changes` has returned.

        It gives the same bytes as if it had never stopped. Raises ItemfoldError for a newer format or another
        namespace.
        """
        for value in filter(None, saved.values()):
            check_format(value)
        store = LocalStore()
        store.write(dict(saved))
        return cls(settings, store=store)

    def take_changes(self) -> Changes:
        """Return the keys and values, both bytes, that have changed since the last call. None deletes a key.

        Store them in one transaction with the events.
        """
        checkpoint: Changes = {CHECKPOINT_KEY: encode_checkpoint(self.checkpoint)}
        self._store.write(checkpoint)
        return self.cache.take_changes() | checkpoint

    def advance_time(self, timestamp_ms: int) -> Events:
        """Advance the time to a record's timestamp, and return the events of the sessions that expire.

        Call it after each record.
        """
        self._state.time.advance(timestamp_ms)
        if self._tombstones.any:
            self._tombstones.expire(self._state.time.now_ms, self._erased_retention_ms)
        cutoff_ms = self._state.time.now_ms - self._idle_retention_ms
        if cutoff_ms <= self._none_seen_before_ms:
            return []
        self.cache.save()
        self._state.output.begin(self._state.time.now_ms)
        self._none_seen_before_ms = self._state.time.now_ms
        for index, (seen_ms, session_id) in enumerate(self._store.least_recently_seen(SESSIONS_AT_ONCE + 1)):
            if seen_ms >= cutoff_ms or index == SESSIONS_AT_ONCE:
                self._none_seen_before_ms = min(seen_ms, self._state.time.now_ms)
                break
            if seen_ms:
                self._state.close(self._stored_session(session_id), "expired")
            else:  # It came with no timestamp, before there was a time. Its idleness begins now.
                self._stored_session(session_id).head.seen_ms = self._state.time.now_ms
        return self._state.output.events

    def mark_input_gap(self) -> Iterator[Events]:
        """Mark every open session incomplete, a few at a time."""
        self.cache.save()
        after = b""
        while page := self._store.session_ids(after, SESSIONS_AT_ONCE):
            self._state.output.begin(None)
            for _, session_id in page:
                if (session := self._stored_session(session_id)).is_open:
                    session.mark_all_incomplete("input_gap")
            yield self._state.output.events
            after = page[-1][0]

    def close(self) -> None:
        """Delete the temporary file."""
        self._store.close()

    def _stored_session(self, session_id: str) -> Session:
        session = self.cache.get(session_id)
        assert session is not None
        return session
