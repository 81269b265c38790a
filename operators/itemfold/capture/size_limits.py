"""Making a message fit in records: long strings go by reference, and an injection is split."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import suppress
from functools import partial

import msgspec
from msgspec import Raw, Struct
from msgspec.json import encode

from itemfold.blobs.store import MAX_MESSAGE_BYTES, Blobs
from itemfold.capture.holding import in_background
from itemfold.capture.markers import too_large_marker
from itemfold.wire.codex import methods
from itemfold.wire.codex.envelopes import RequestId
from itemfold.wire.codex.rollouts import UNREADABLE
from itemfold.wire.limits import MAX_CONTAINERS, excess
from itemfold.wire.references import LONG, PREFIX

log = logging.getLogger("itemfold")

ITEMS_A_PART = 10_000
WAIT_SECONDS = 2.0
LAST_RESORT_SECONDS, SLOWEST_BYTES_A_SECOND = 10.0, 1024 * 1024
"""How long to wait for the upload of a message that fits in no record, and would otherwise be lost."""
STORE_PAUSE_SECONDS = 30
"""How long to do without the store after a failure, since each attempt holds up the agent."""


class _Injected(Struct, rename="camel"):
    thread_id: str
    items: list[Raw]


class _Injection(Struct, omit_defaults=True, kw_only=True):
    id: RequestId | None = None
    method: str
    params: _Injected
    rollout: Raw = Raw()
    blobs: bool = False


class SizeLimiter:
    """Fits messages within the limit on a record's size, with a blob store if there is one."""

    def __init__(self, max_record_bytes: int, blobs: Blobs | None) -> None:
        self.limit, self.blobs = max_record_bytes, blobs
        self.read_limit = max(max_record_bytes, MAX_MESSAGE_BYTES) if blobs else max_record_bytes
        """The longest line that is worth reading."""
        self._paused_until = self._waited_in_vain = 0.0

    def needs_upload(self, value: bytes) -> bool:
        return self.blobs is not None and (len(value) > LONG or PREFIX.encode() in value)

    def by_reference(self, session: str | None, value: bytes) -> bytes:
        """Replace long strings with references. While the store fails or is slow, strings stay where they are."""
        if not (self.blobs and session and self.needs_upload(value)):
            return value
        seconds = WAIT_SECONDS if len(value) <= self.limit else LAST_RESORT_SECONDS
        if time.monotonic() < self._paused_until and seconds <= self._waited_in_vain:
            return value
        try:
            transfer = 0 if len(value) <= self.limit else len(value) / SLOWEST_BYTES_A_SECOND
            upload = in_background(partial(self.blobs.offload, session, value))
            if not wait([upload], seconds + transfer).done:
                raise TimeoutError(f"the store did not answer within {seconds + transfer:.0f} s")
            return upload.result()
        except OSError as error:
            log.error("cannot store a blob, so long strings stay in their records: %s", error)
            self._paused_until, self._waited_in_vain = time.monotonic() + STORE_PAUSE_SECONDS, seconds
        return value

    def fit(self, session: str | None, method: str | None, value: bytes) -> list[bytes]:
        """Return the message as values that each fit in a record. A marker stands for one that cannot."""
        parts = in_parts(value, len(value)) if method == methods.INJECT and excess(value) else [value]
        parts = [self.by_reference(session, part) for part in parts]
        if method == methods.INJECT:
            parts = [p for part in parts for p in (in_parts(part, self.limit) if len(part) > self.limit else [part])]
        for index, part in enumerate(parts):
            if len(part) > self.limit:
                advice = "" if self.blobs else ". With --blobs, long strings go by reference"
                log.error("dropping %d bytes of %s, past --max-record-bytes%s", len(part), method or "a reply", advice)
                parts[index] = too_large_marker(part)
        return parts


def in_parts(value: bytes, limit: int) -> list[bytes]:
    """Split an injection into several with its items and request id. Only a part of one item can pass the limit."""
    with suppress(*UNREADABLE):
        if (injection := msgspec.json.decode(value, type=_Injection)).method == methods.INJECT:
            return list(_split(injection, limit))
    return [value]


def _split(injection: _Injection, limit: int) -> Iterator[bytes]:
    def part(items: list[Raw]) -> bytes:
        return encode(msgspec.structs.replace(injection, params=_Injected(injection.params.thread_id, items)))

    room = min(limit, 2 * MAX_CONTAINERS) - len(part([]))  # So few bytes cannot hold too many values.
    items: list[Raw] = []
    size = 0
    for item in injection.params.items:
        if items and (size + len(item) > room or len(items) == ITEMS_A_PART):
            yield part(items)
            items, size = [], 0
        items.append(item)
        size += len(item) + len(",")
    yield part(items)
