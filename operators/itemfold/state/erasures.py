"""Tombstones that are stored with the sessions, and are forgotten in time."""

from collections.abc import Callable, Sequence

from itemfold.core.delivery.tombstones import Tombstone, Tombstones
from itemfold.state.format import ERASURE_PREFIX, Changes, Checkpoint, decode_erasure, encode_erasure, erasure_key
from itemfold.state.store import LocalStore

DAY_MS = 24 * 3_600_000
ERASED_RETENTION_MS = 400 * DAY_MS


class StoredTombstones(Tombstones):
    def __init__(self, store: LocalStore, write: Callable[[Changes], None], checkpoint: Checkpoint) -> None:
        self._store, self._write, self._checkpoint = store, write, checkpoint
        self.any = checkpoint.oldest_erasure_ms is not None

    def _put(self, digest: bytes, tombstone: Tombstone, time_ms: int) -> None:
        key, checkpoint = erasure_key(digest, tombstone), self._checkpoint
        self._write({key: encode_erasure(key, time_ms, tombstone)})
        oldest = checkpoint.oldest_erasure_ms
        checkpoint.erasures += 1
        checkpoint.oldest_erasure_ms = time_ms if oldest is None else min(oldest, time_ms)

    def _get(self, digest: bytes) -> Sequence[Tombstone]:
        return [decode_erasure(key, value)[1] for key, value in self._store.records(ERASURE_PREFIX + digest)]

    def expire(self, now_ms: int, retention_ms: int) -> None:
        """Forget old ones. It reads them all, so it waits until the oldest is a day overdue."""
        oldest, cutoff_ms = self._checkpoint.oldest_erasure_ms, now_ms - retention_ms
        if oldest is None or oldest >= cutoff_ms - min(DAY_MS, retention_ms):
            return
        changes: Changes = {}
        kept = []
        for key, value in self._store.all_under(ERASURE_PREFIX):
            at, tombstone = decode_erasure(key, value)
            if at < cutoff_ms:  # One that had no time gets it now.
                changes[key] = None if at else encode_erasure(key, now_ms, tombstone)
            if not 0 < at < cutoff_ms:
                kept.append(at or now_ms)
        self._write(changes)
        self._checkpoint.oldest_erasure_ms, self.any = min(kept, default=None), bool(kept)
