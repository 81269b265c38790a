"""Records that never came. A tap names each record's predecessor in its session, so the next one shows the hole."""

from collections.abc import Callable

from itemfold.core.delivery import redelivery
from itemfold.core.model.open_work import MissingRecords, push
from itemfold.core.model.session import Session
from itemfold.wire.events import TimelineFilled
from itemfold.wire.records import NO_PREVIOUS, OrderSensitivity, Record
from itemfold.wire.shapes import MAX_ID_LENGTH


def check_previous(
    session: Session, record: Record, sensitivity: Callable[[], OrderSensitivity], *, is_first: bool = False
) -> None:
    """Check, before a record is folded, that the one which it names has come."""
    if record.previous is None or record.connection is None or record.sequence is None:
        return
    previous, own = _parse(record.previous, record.connection), (record.connection, record.sequence)
    is_unseen = previous is not None and not redelivery.has_seen(session, *previous)
    missing = session.head.missing
    if missing is None and previous and is_unseen:
        missing = session.head.missing = MissingRecords([previous], previous, is_beginning=is_first)
        session.mark_all_incomplete("records_missing")
    if missing is None:
        return
    is_late = any(name == own[0] and own[1] <= sequence for name, sequence in missing.awaited)
    if missing.is_beginning and (is_late or (is_unseen and previous not in missing.awaited)):
        missing.is_beginning = False
        session.mark_all_incomplete("records_missing")
    if previous and is_unseen and previous not in missing.awaited:
        missing.is_lasting |= push(missing.awaited, previous) is not None
    if (matters := sensitivity()) is OrderSensitivity.NO_LINK:
        return
    is_late = any(name == own[0] and own[1] <= sequence for name, sequence in missing.awaited)
    if previous == missing.latest and not is_late:
        missing.latest = own
    elif is_late or not is_unseen:
        _check_order(session, missing, matters)
        return
    else:  # It may be after a second hole, or inside the first.
        missing.latest, missing.is_lasting = own, missing.is_lasting or matters is not OrderSensitivity.ANYWHERE
    missing.has_gone_on |= matters is not OrderSensitivity.ANYWHERE


def _check_order(session: Session, missing: MissingRecords, matters: OrderSensitivity) -> None:
    missing.is_lasting |= matters is OrderSensitivity.AT_ONCE or (
        matters is OrderSensitivity.IN_ORDER and missing.has_gone_on
    )


def note_arrival(session: Session, missing: MissingRecords, record: Record) -> None:
    """Note a record that has been folded, and announce it if no more are missing."""
    if (own := (record.connection or "", record.sequence or 0)) in missing.awaited:
        missing.awaited.remove(own)
    if not missing.awaited and not missing.is_lasting:
        session.head.missing = None
        session.output.counts["gaps_filled",] += 1
        for timeline in session.timeline_names():
            session.emit("items", TimelineFilled(timeline=timeline, reason="records_missing"))


def _parse(previous: str, own_connection: str) -> tuple[str, int] | None:
    """Parse a `previous` header. What cannot be read names a record that never comes."""
    if previous == NO_PREVIOUS:
        return None
    sequence, _, connection = previous.partition("@")
    is_sound = sequence.isascii() and sequence.isdigit() and len(sequence) < 19 and len(connection) <= MAX_ID_LENGTH
    return (connection or own_connection, int(sequence)) if is_sound else ("", 0)
