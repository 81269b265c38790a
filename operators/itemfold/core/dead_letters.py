"""What is said about a record that cannot be used, and what its session has to be told."""

import re

from msgspec.structs import replace

from itemfold.wire.codex import methods
from itemfold.wire.events import DeadLetter, IncompleteReason, Source
from itemfold.wire.records import LOST_AS_TOO_LARGE, LOST_BY_PUBLISHER, Defect, Record

MAX_ORIGINAL_BYTES = 64 * 1024

_METHOD = re.compile(rb'"method"\s*:\s*"([^"]{1,100})"')
_THREAD = re.compile(rb'"threadId"\s*:\s*"([ !#-\[\]-~]{1,1024})"')
_TOO_LARGE = re.compile(rf'"{LOST_BY_PUBLISHER}":"{LOST_AS_TOO_LARGE}","size":(\d{{1,18}})$'.encode())
_CHANGES_HISTORY = frozenset(map(str.encode, methods.CHANGE_HISTORY))


def dead_letter(record: Record, session: str | None, defect: Defect, max_event_bytes: int | None) -> DeadLetter:
    value = record.value
    size = (record.defect and record.defect.size) or len(value or b"")
    cap = MAX_ORIGINAL_BYTES if max_event_bytes is None else min(MAX_ORIGINAL_BYTES, max_event_bytes // 2)
    original = value and value[:cap]
    if record.line is None:
        source = Source(topic=record.source or None, partition=record.partition, offset=record.offset)
    else:
        source = Source(file=record.source, line=record.line)
    return DeadLetter(
        session=session,
        time_ms=record.timestamp_ms,
        reason=defect.reason,
        detail=defect.detail,
        source=source,
        size=size,
        truncated=size > len(original or b""),
        original=original,
    )


def damage(record: Record) -> IncompleteReason | None:
    """Why the history may now be wrong. The record could not be read, so its bytes are only searched."""
    return "dead_letter" if changes_history(record.value) else None


def changes_history(value: bytes | None) -> bool:
    # The first `method` may be a tool's own data.
    return not _CHANGES_HISTORY.isdisjoint(found[1].replace(b"\\/", b"/") for found in _METHOD.finditer(value or b""))


def thread_named_in(record: Record) -> str | None:
    found = _THREAD.search(record.value or b"")
    return found[1].decode() if found else None


def is_loss_marker(record: Record) -> bool:
    return LOST_BY_PUBLISHER.encode() in (record.value or b"")[:256]


def as_publisher_says(record: Record) -> Defect | None:
    """Return the reason that a publisher's loss marker gives.

    A marker is no JSON, which is not what was wrong with the message that it stands for.
    """
    found = _TOO_LARGE.search(record.value or b"", 0, 2048)
    return Defect("too_large", f"the publisher left out a message of {int(found[1]):,} bytes") if found else None


def in_place_of_anothers_turn(record: Record) -> tuple[Record, Defect]:
    """Return a record that says that an item is missing, and nothing of what the item was."""
    defect = Defect("label_conflict", "it tells a turn of another owner's session")
    return replace(record, value=b'{"method":"%b"' % methods.RAW_ITEM.encode()), defect
