"""Erasures that are stored with the sessions, and are forgotten in time."""

from collections.abc import Callable

from itemfold.core.delivery.erasures import Erasures, digest_of
from itemfold.state.format import (
    ERASURE_PREFIX,
    Changes,
    Checkpoint,
    decode_erasure,
    encode_erasure,
    erasure_key,
    prefix_of,
)
from itemfold.state.store import LocalStore

DAY_MS = 24 * 3_600_000
ERASED_RETENTION_MS = 400 * DAY_MS


class StoredErasures(Erasures):
    def __init__(self, store: LocalStore, write: Callable[[Changes], None], checkpoint: Checkpoint) -> None:
        self._store, self._write, self._checkpoint = store, write, checkpoint
        self.any = checkpoint.oldest_erasure_ms is not None

    def add(self, session_id: str, time_ms: int) -> None:
        key, checkpoint = erasure_key(digest_of(session_id)), self._checkpoint
        self._write({key: encode_erasure(key, time_ms)})
        self.any, oldest = True, checkpoint.oldest_erasure_ms
        checkpoint.erasures += 1
        checkpoint.oldest_erasure_ms = time_ms if oldest is None else min(oldest, time_ms)

    def has(self, session_id: str) -> bool:
        return bool(self._store.records(prefix_of(erasure_key(digest_of(session_id)))))

    def expire(self, now_ms: int, retention_ms: int) -> None:
        """It reads them all, so it waits until the oldest is a day overdue. One that had no time gets it now."""
        oldest, cutoff_ms = self._checkpoint.oldest_erasure_ms, now_ms - retention_ms
        if oldest is None or oldest >= cutoff_ms - min(DAY_MS, retention_ms):
            return
        times = {key: decode_erasure(key, value) for key, value in self._store.all_under(ERASURE_PREFIX)}
        self._write({key: None if at else encode_erasure(key, now_ms) for key, at in times.items() if at < cutoff_ms})
        oldest = min((at or now_ms for at in times.values() if not 0 < at < cutoff_ms), default=None)
        self._checkpoint.oldest_erasure_ms, self.any = oldest, oldest is not None
