"""The stored form of a session: the keys and values of the state topic, which the local store copies.

key    "s", the session id's length (2 bytes) and UTF-8, table (1 byte), owner (4 bytes), page (4 bytes)
       or "e", an erased session's digest in hex, a fixed byte, and a digest of whom it refuses (8 bytes)
value  format (1 byte), CRC-32 of the key and the rest (4 bytes), MessagePack

A session's first record has its counters, and is all that a delta rewrites. The second has the rest of its head.
"""

import struct
from collections.abc import Iterable
from hashlib import sha256
from typing import Any
from zlib import crc32

import msgspec
from msgspec.structs import replace

from itemfold.core.delivery.tombstones import Tombstone
from itemfold.core.model.open_work import Expected, Head
from itemfold.core.model.outcome import Gauges, Output
from itemfold.core.model.pages import Pages, Table
from itemfold.core.model.rows import AnyRow
from itemfold.core.model.session import Session, TableKey
from itemfold.core.stream_time import StreamTime
from itemfold.errors import ItemfoldError
from itemfold.state.migrations import migrate

FORMAT = 2
"""Format 2 adds fields and kinds of row to format 1, whose values it reads as they are."""
CHECKPOINT_KEY = b"checkpoint"
ERASURE_PREFIX = b"e"

Changes = dict[bytes, bytes | None]
"""New values by key. None deletes."""

_ADDRESS = struct.Struct(">BII")
_FRAME = struct.Struct(">BI")
_COUNTERS_ADDRESS, _HEAD_ADDRESS = (_ADDRESS.pack(Table.HEAD, 0, page) for page in range(2))
_INDEX = Table.INDEX, 0


class CorruptState(Exception):
    """What was read is not what was written."""


class NewerFormat(ItemfoldError):
    def __init__(self, found: int) -> None:
        super().__init__(
            f"the state has format {found}, and this itemfold reads up to {FORMAT}. Run the release that wrote it"
        )


class Checkpoint(msgspec.Struct, kw_only=True):
    """What belongs to a partition rather than to a session. It is written with every set of changes."""

    namespace: str
    partitions: int | None = None
    input_topic_id: str | None = None
    next_offset: int | None = None
    time: StreamTime = msgspec.field(default_factory=StreamTime)
    gauges: Gauges = msgspec.field(default_factory=Gauges)
    erasures: int = 0
    """How many there have ever been."""
    oldest_erasure_ms: int | None = None
    """Of those that are remembered."""


class _Counters(msgspec.Struct, array_like=True, gc=False):
    seen_ms: int
    pages: int
    """How many other records the session has, so that a lost one is noticed."""
    head: Head | None
    """Only in format 1, which had no record for it."""
    activity_seq: int = 0
    sequences: dict[int, int] = {}
    """The highest sequence of each connection whose row is stored with an earlier one."""


class _Seen(msgspec.Struct, array_like=True, gc=False):
    seen_ms: int


_pack = msgspec.msgpack.Encoder().encode
_decode_counters = msgspec.msgpack.Decoder(_Counters).decode
_decode_head = msgspec.msgpack.Decoder(Head).decode
_decode_seen = msgspec.msgpack.Decoder(_Seen).decode
_decode_erasure = msgspec.msgpack.Decoder(int | tuple[int, Tombstone]).decode
_PAGE_DECODERS: dict[int, msgspec.msgpack.Decoder[Any]] = {
    Table.INDEX: msgspec.msgpack.Decoder(list[AnyRow]),
    Table.HOLDS: msgspec.msgpack.Decoder(list[int]),
    Table.EXPECTED: msgspec.msgpack.Decoder(list[Expected]),
    Table.PARKED: msgspec.msgpack.Decoder(list[bytes]),
}


def session_prefix(session_id: str) -> bytes:
    name = session_id.encode()
    return b"s" + len(name).to_bytes(2) + name


def prefix_of(key: bytes) -> bytes:
    return key[: -_ADDRESS.size]


def session_of(key: bytes) -> str:
    return prefix_of(key)[3:].decode()


def _frame(key: bytes, content: Any) -> bytes:
    return _frame_packed(key, _pack(content))


def _frame_packed(key: bytes, packed: bytes) -> bytes:
    return _FRAME.pack(FORMAT, crc32(packed, crc32(key))) + packed


def unframe(key: bytes, value: bytes) -> memoryview:
    content = memoryview(value)[_FRAME.size :]
    version, checksum = _FRAME.unpack_from(value) if len(value) >= _FRAME.size else (0, 0)
    if not 0 < version <= FORMAT or checksum != crc32(content, crc32(key)):
        raise CorruptState("a stored value fails its checksum")
    return content


def check_format(value: bytes) -> None:
    if value and value[0] > FORMAT:
        raise NewerFormat(value[0])


def last_seen(key: bytes, value: bytes) -> int | None:
    """Return when the session was last seen, if this is a session's counters."""
    return _decode_seen(value[_FRAME.size :]).seen_ms if key.endswith(_COUNTERS_ADDRESS) else None


def encode_checkpoint(checkpoint: Checkpoint) -> bytes:
    return _frame(CHECKPOINT_KEY, checkpoint)


def decode_checkpoint(value: bytes) -> Checkpoint:
    return msgspec.msgpack.decode(unframe(CHECKPOINT_KEY, value), type=Checkpoint)


def erasure_key(digest: bytes, tombstone: Tombstone) -> bytes:
    whom = bytes(8) if tombstone.is_for_all else sha256(_pack(tombstone)).digest()[:8]
    return ERASURE_PREFIX + digest + b"\xfe" + whom


def encode_erasure(key: bytes, time_ms: int, tombstone: Tombstone) -> bytes:
    return _frame(key, time_ms if tombstone.is_for_all else (time_ms, tombstone))


def decode_erasure(key: bytes, value: bytes) -> tuple[int, Tombstone]:
    stored = _decode_erasure(unframe(key, value))
    return (stored, Tombstone()) if isinstance(stored, int) else stored


def save_session(session: Session) -> Changes:
    """Return the session's counters, and what else has changed since it was last saved."""
    prefix = session_prefix(session.id)
    changes = _deletions(prefix, session.dropped_tables) if session.dropped_tables else {}
    session.dropped_tables.clear()
    page_count = 1
    for (table, owner), pages in session.tables.items():
        for number, values in pages.take_changed_pages():
            key = prefix + _ADDRESS.pack(table, owner, number)
            changes[key] = _frame(key, values)
        page_count += pages.saved_pages
    head, rows = session.head, session.tables[_INDEX]
    packed = _pack(replace(head, seen_ms=0, seq=head.seq | {"activity": 0}))
    if packed != session.saved_head:
        key, session.saved_head = prefix + _HEAD_ADDRESS, packed
        changes[key] = _frame_packed(key, packed)
    sequences = {row: rows.values[row].highest for row in sorted(rows.counted)}
    key = prefix + _COUNTERS_ADDRESS
    changes[key] = _frame(key, _Counters(head.seen_ms, page_count, None, head.seq["activity"], sequences))
    return changes


def delete_session(session: Session) -> Changes:
    tables = [(key, pages.saved_pages) for key, pages in session.tables.items()]
    return _deletions(session_prefix(session.id), [*session.dropped_tables, *tables, ((Table.HEAD, 0), 2)])


def _deletions(prefix: bytes, tables: list[tuple[TableKey, int]]) -> Changes:
    return {prefix + _ADDRESS.pack(*table, number): None for table, count in tables for number in range(count)}


def load_session(session_id: str, records: Iterable[tuple[bytes, bytes]], output: Output) -> Session | None:
    """Rebuild a session from its records, given in key order."""
    counters, packed, tables, page_count = None, None, dict[TableKey, Pages[Any]](), 0
    for key, value in records:
        content = unframe(key, value)
        table, owner, number = _ADDRESS.unpack(key[-_ADDRESS.size :])
        if table != Table.HEAD:
            pages = tables.get((table, owner)) or tables.setdefault((Table(table), owner), Pages())
            pages.load_page(_PAGE_DECODERS[table].decode(content))
        elif number:
            packed = bytes(content)
        else:
            counters = _decode_counters(content)
            continue
        page_count += 1
    if page_count != (counters.pages if counters else 0):
        raise CorruptState("a session is missing some of its records")
    if counters is None:
        return None
    if (head := counters.head) is None:
        head = _decode_head(packed or b"")
        head.seen_ms, head.seq["activity"] = counters.seen_ms, counters.activity_seq
    for row, highest in counters.sequences.items():
        tables[_INDEX].set_counter(row, "highest", highest)
    session = Session(session_id, head, tables, output)
    session.saved_head = packed
    migrate(session)
    return session
