"""Copies that are set aside: held calls, and injections that wait for their place.

These are the only payloads in a session's state. Each is stored by itself, as it may be large.
"""

from itemfold.core.history.write import drop_echo
from itemfold.core.item.incoming import IncomingItem
from itemfold.core.model.open_work import OpenCall, push
from itemfold.core.model.pages import Table
from itemfold.core.model.rows import ItemRow
from itemfold.core.model.session import Session
from itemfold.wire.jsontext import decode_object, encode


def park(session: Session, copy: IncomingItem) -> int:
    session.head.items_parked += 1
    session.parked(session.head.items_parked).append(encode(copy.item))
    return session.head.items_parked


def unpark(session: Session, parked: int) -> IncomingItem:
    copy = IncomingItem(decode_object(session.parked(parked).values[0]))
    session.drop_table(Table.PARKED, parked)
    return copy


def hold_call(session: Session, calls: list[OpenCall], original: ItemRow, copy: IncomingItem, rule: str) -> OpenCall:
    """Count a call as an echo, but keep it in case it turns out to be a call of its own."""
    drop_echo(session, original, copy, f"held: {rule}")
    return open_call(session, calls, OpenCall(copy.call_id or "", original.row, parked=park(session, copy)))


def open_call(session: Session, calls: list[OpenCall], call: OpenCall) -> OpenCall:
    if oldest := push(calls, call):
        _discard_copy(session, oldest)
        session.mark_incomplete(session.entry_at[oldest.entry].timeline, "limit_reached")
    return call


def close_call(session: Session, calls: list[OpenCall], call: OpenCall) -> None:
    calls.remove(call)
    _discard_copy(session, call)


def close_calls(session: Session, calls: list[OpenCall]) -> None:
    for call in calls:
        _discard_copy(session, call)
    calls.clear()


def _discard_copy(session: Session, call: OpenCall) -> None:
    if call.parked is not None:
        session.drop_table(Table.PARKED, call.parked)
