"""A shortcut for most of the traffic: a delta that differs from its session's previous record only in its text.

Folding such a delta in full would change no state and find the same public ids, so those are used again. The cache
is never stored, and with or without one the output is the same.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from itemfold.core.codex.reading import MAX_SEQUENCE, METHOD_WITHIN
from itemfold.core.settings import Settings
from itemfold.wire.codex.methods import is_fragment
from itemfold.wire.events import Activity
from itemfold.wire.records import Record
from itemfold.wire.shapes import Count, Shape

_MARK = b'elta"'
MAX_DELTA_BYTES = 2048
"""Small enough for any output topic."""

_TEXT = "delta"
_FLAT = frozenset({str, int})


class Delta(Shape, forbid_unknown_fields=True, kw_only=True):
    """Only what needs no further check. Anything else takes the long way."""

    method: str
    params: dict[str, Any]
    emitted_at_ms: Count | None = None
    jsonrpc: str | None = None


_decode_delta = msgspec.json.Decoder(Delta, float_hook=msgspec.Raw).decode


class DeltaCache(msgspec.Struct, gc=False):
    method: str
    provider_params: dict[str, Any]
    public_ids: dict[str, str]
    connection: str | None
    previous: str | None
    timeline: str | None

    def next_delta(self, record: Record, settings: Settings) -> Delta | None:
        """Return the message under public ids, if it goes on with the cached delta."""
        if record.previous != self.previous or record.connection != self.connection:
            return None
        value = record.value or b""
        # Its connection has passed the other checks of a record, and it is too short to fail the rest.
        if record.defect or len(value) > settings.max_record_bytes or not 0 <= (record.sequence or 0) < MAX_SEQUENCE:
            return None
        try:
            delta = _decode_delta(value)
        except (ValueError, RecursionError):
            return None
        params = delta.params
        text = self.provider_params[_TEXT] = params.get(_TEXT)
        if type(text) is not str or params != self.provider_params or delta.method != self.method:
            return None
        params.update(self.public_ids)
        return delta


def is_short_delta(record: Record) -> bool:
    """Guess, from its first bytes, whether a record is a delta that is small enough to cache."""
    value = record.value
    return value is not None and len(value) <= MAX_DELTA_BYTES and value.find(_MARK, 0, METHOD_WITHIN) >= 0


def cache_delta(record: Record, emitted: Sequence[tuple[str, object]]) -> DeltaCache | None:
    """Cache the public ids of a message that has just been folded in full, if it is a delta."""
    folded = next((event for _, event in reversed(emitted) if type(event) is Activity), None)
    if folded is None or not is_fragment(folded.method):
        return None
    public_params = folded.params
    if not _FLAT.issuperset(map(type, public_params.values())):
        return None
    with suppress(ValueError):
        delta = _decode_delta(record.value or b"")
        public_ids = {name: public for name, public in public_params.items() if public != delta.params[name]}
        return DeltaCache(delta.method, delta.params, public_ids, record.connection, record.previous, folded.timeline)
    return None
