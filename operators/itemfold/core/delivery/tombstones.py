"""The sessions that are refused. Only digests of each one's id, and of its owner's labels, are kept."""

from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256

from msgspec import Struct

from itemfold.wire.events import ErasureScope
from itemfold.wire.jsontext import BadRecord, parse
from itemfold.wire.limits import excess
from itemfold.wire.records import RESERVED_SESSIONS
from itemfold.wire.session_ids import owner_digest, owner_digest_in, requested_id


class Tombstone(Struct, frozen=True, array_like=True):
    """One erasure under a session id. With neither field, it refuses every owner."""

    labels: tuple[tuple[str, str], ...] = ()
    """Digests of the key, and of the key and value, of each label by which it was erased."""
    diverted_owner: str | None = None
    """The digest in the id of a diverted session, whose records come under the id that it asked for.

    An owner who was erased with its last thread has one too, so that owners with further labels are not refused.
    """

    @property
    def is_for_all(self) -> bool:
        return not (self.labels or self.diverted_owner)

    def refuses(self, session_id: str, labels: dict[str, str], *, is_open: bool) -> bool:
        """Whether it refuses a record with these labels.

        Labels that neither match nor conflict are refused, unless another owner has the session open.
        """
        if self.diverted_owner and (labels or not self.labels):
            return self.diverted_owner == owner_digest(session_id, labels)
        given = dict(_label_digests(session_id, labels))
        if any(given.get(key, pair) != pair for key, pair in self.labels):
            return False
        return not is_open or (bool(self.labels) and all(key in given for key, _ in self.labels))


def _label_digests(session_id: str, labels: dict[str, str]) -> tuple[tuple[str, str], ...]:
    pairs = sorted(labels.items())
    return tuple((owner_digest(session_id, {key: ""}), owner_digest(session_id, {key: value})) for key, value in pairs)


def digest_of(session_id: str) -> bytes:
    return sha256(session_id.encode(errors="surrogatepass")).hexdigest()[:32].encode()


def meter_id(session_id: str) -> str:
    """Name the operator's own session that counts what this erased one goes on to use."""
    return RESERVED_SESSIONS + digest_of(requested_id(session_id)).decode()


class Tombstones:
    """Kept in memory, and for ever."""

    def __init__(self) -> None:
        self.any = False
        self._by_digest: dict[bytes, set[Tombstone]] = {}

    def add(self, session_id: str, only: ErasureScope | None, time_ms: int) -> None:
        """Refuse one owner's records, or with no scope everyone's."""
        self.any, labels = True, only.labels if only else {}
        exact = owner_digest(session_id, labels) if only and only.at_most else None
        self._put(digest_of(session_id), Tombstone(_label_digests(session_id, labels), exact), time_ms)
        if owner := owner_digest_in(session_id):
            self._put(digest_of(requested_id(session_id)), Tombstone(diverted_owner=owner), time_ms)

    def refusing(self, session_id: str, labels: dict[str, str], *, is_open: bool) -> Tombstone | None:
        """Find the erasure, if any, for which a record with this key and these labels is refused."""
        found = [each for each in self._get(digest_of(session_id)) if each.refuses(session_id, labels, is_open=is_open)]
        return min(found, key=lambda each: (each.is_for_all, each.diverted_owner or ""), default=None)

    def _put(self, digest: bytes, tombstone: Tombstone, time_ms: int) -> None:
        self._by_digest.setdefault(digest, set()).add(tombstone)

    def _get(self, digest: bytes) -> Sequence[Tombstone]:
        return list(self._by_digest.get(digest, ()))


def has_stored_blobs(value: bytes | None) -> bool:
    """Whether a refused record's publisher has stored blobs, which another announcement has deleted."""
    with suppress(BadRecord):
        if value and b'"blobs"' in value and not excess(value):
            return parse(value).get("blobs") is True
    return False
