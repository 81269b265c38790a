"""Records that never came. A tap names each record's predecessor in its session, so the next one shows the hole."""

from collections.abc import Callable

from itemfold.core.delivery import redelivery
from itemfold.core.model.open_work import Holes, push
from itemfold.core.model.session import Session
from itemfold.wire.events import TimelineFilled
from itemfold.wire.records import NO_PREVIOUS, Bearing, Record
from itemfold.wire.shapes import MAX_ID_LENGTH


def check_previous(session: Session, record: Record, bearing: Callable[[], Bearing]) -> None:
    """Call this before the record is folded."""
    assert record.previous is not None and record.connection is not None and record.sequence is not None
    previous, own = _parse(record.previous, record.connection), (record.connection, record.sequence)
    is_unseen = previous is not None and not redelivery.has_seen(session, *previous)
    holes = session.head.holes
    if holes is None and previous and is_unseen:
        holes = session.head.holes = Holes([], previous)
        session.mark_all_incomplete("records_missing")
    if holes is None:
        return
    if previous and is_unseen and previous not in holes.awaited:
        holes.is_lasting |= push(holes.awaited, previous) is not None
    if (matters := bearing()) is Bearing.NO_LINK:
        return
    is_late = any(name == own[0] and own[1] <= sequence for name, sequence in holes.awaited)
    if previous == holes.latest and not is_late:
        holes.latest = own
    elif is_late or not is_unseen:
        _check_order(session, holes, matters)
        return
    else:  # It may be after a second hole, or inside the first.
        holes.latest, holes.is_lasting = own, holes.is_lasting or matters is not Bearing.ANYWHERE
    holes.has_gone_on |= matters is not Bearing.ANYWHERE


def _check_order(session: Session, holes: Holes, matters: Bearing) -> None:
    holes.is_lasting |= matters is Bearing.AT_ONCE or (matters is Bearing.IN_ORDER and holes.has_gone_on)


def note_arrival(session: Session, holes: Holes, record: Record) -> None:
    """Call this once it has been folded."""
    if (own := (record.connection or "", record.sequence or 0)) in holes.awaited:
        holes.awaited.remove(own)
    if not holes.awaited and not holes.is_lasting:
        session.head.holes = None
        session.output.counts["gaps_filled",] += 1
        for timeline in session.timeline_names():
            session.emit("items", TimelineFilled(timeline=timeline, reason="records_missing"))


def _parse(previous: str, own_connection: str) -> tuple[str, int] | None:
    """What cannot be read names a record that never comes."""
    if previous == NO_PREVIOUS:
        return None
    sequence, _, connection = previous.partition("@")
    is_sound = sequence.isascii() and sequence.isdigit() and len(sequence) < 19 and len(connection) <= MAX_ID_LENGTH
    return (connection or own_connection, int(sequence)) if is_sound else ("", 0)
