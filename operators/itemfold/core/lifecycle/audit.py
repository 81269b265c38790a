"""Checks each timeline against the order in which its servers sent its items, apart from the rules that place them.

A server's own records come in order, however late they are, so they show which item its model saw before which. Each
item keeps that predecessor. A timeline is incomplete for as long as one of its items comes after something else, or
it lacks the last item that its writer sent.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import takewhile

from itemfold.core.lifecycle import moves
from itemfold.core.lifecycle.seen import are_related
from itemfold.core.model.rows import NOTHING, ItemRow, TurnRow, WriterRow
from itemfold.core.model.session import Session
from itemfold.core.model.timeline import by_content
from itemfold.wire.events import TimelineFilled


def last_sent(session: Session, writer: WriterRow) -> ItemRow | None:
    latest = session.head.last_sent
    return _standing(session, latest[1] if latest and latest[0] == writer.row else writer.last_sent)


def set_last_sent(session: Session, writer: WriterRow, entry_row: int | None) -> None:
    if (latest := session.head.last_sent) and latest[0] != writer.row:
        session.change(session.writer_at[latest[0]], last_sent=latest[1])
    session.head.last_sent = writer.row, entry_row


def note_original(session: Session, writer: WriterRow, entry: ItemRow, *, is_catch_up: bool) -> None:
    """Note the next item of a server's, which is new to the session or comes in its own turn."""
    if _may_be_anywhere(entry) or (last := last_sent(session, writer)) is entry:
        return
    if last and is_catch_up and entry.follows_in_rollout is None:
        session.change(entry, follows_in_rollout=last.row)
    elif last and not is_catch_up and entry.follows is None:
        session.change(entry, follows=last.row)
    set_last_sent(session, writer, entry.row)


def note_replayed(session: Session, writer: WriterRow, entry: ItemRow) -> None:
    """Note that a server's replay goes on with a known item. A replay may leave items out, so that proves no order."""
    if _may_be_anywhere(entry):
        return
    last = last_sent(session, writer)
    while last and last.turn is None and last.row > max(writer.row, entry.row) and last.timeline == entry.timeline:
        added, last = last, _standing(session, last.follows or last.follows_in_rollout)
        equal = session.timeline(entry.timeline).positions(by_content, by_content(added))
        # If the replay has passed over an equal item, this one may be its copy, which the rules failed to match.
        if not (last and any((last.position or 0) < at < (entry.position or 0) for at in equal)):
            session.change(added, is_placed_by_harness=True)
    set_last_sent(session, writer, entry.row)


def audit_all(session: Session, first_row: int) -> None:
    """Check every timeline, from its end back to this row."""
    for timeline in session.timeline_names():
        _judge(session, timeline, _everything(session, timeline, first_row))


def audit(session: Session, entries: list[ItemRow], writer: WriterRow | None) -> None:
    """Check the timelines that a record has touched, given its entries and its server."""
    if len(entries) == 1 and writer and not session.head.misplaced and _simply_goes_on(session, writer, entries[0]):
        return
    own = [writer.holds] if writer and writer.holds else []
    for timeline in dict.fromkeys([*(entry.timeline for entry in entries), *own, *session.head.misplaced]):
        _judge(session, timeline, _with_replays_before(session, entries))


def audit_inherited(session: Session, branch: str, last: ItemRow) -> None:
    """Check a replay at the end of what a new branch inherits. What mends the parent later cannot reach the branch."""
    entries = session.timeline(last.timeline).entries[: 0 if last.position is None else last.position + 1]
    replay = takewhile(lambda entry: entry.turn is None, reversed(entries))
    if any(not _may_be_anywhere(entry) and _is_misplaced(session, entry, is_final=True) for entry in replay):
        session.mark_incomplete(branch, "unknown_fork_point")


def _simply_goes_on(session: Session, writer: WriterRow, entry: ItemRow) -> bool:
    """Whether a timeline's writer has put an item straight after its last one, as it does nearly every item."""
    if entry.position is None or entry.timeline != writer.holds:
        return False
    if entry.follows is None:
        return entry.follows_in_rollout is None and not session.stand_ins
    before = session.entry_at[entry.follows]
    if before.turn is None or before.position is None or before.timeline != entry.timeline:
        return False
    between = session.timeline(entry.timeline).entries[before.position + 1 : entry.position]
    return before.position < entry.position and all(map(_may_be_anywhere, between))


def _with_replays_before(session: Session, entries: list[ItemRow]) -> Iterator[ItemRow]:
    for entry in entries:
        yield entry
        position, earlier = entry.position or 0, session.timeline(entry.timeline).entries
        while entry.turn is not None and position and earlier[position := position - 1].turn is None:
            yield earlier[position]


def _judge(session: Session, timeline: str, suspects: Iterable[ItemRow]) -> None:
    known = session.head.misplaced.get(timeline)
    if known is not None:
        if _shows_a_fault(session, timeline, session.entry_at[known]):
            return
        suspects = _everything(session, timeline)
    found = next((entry for entry in suspects if _shows_a_fault(session, timeline, entry)), None)
    if found:
        session.head.misplaced = session.head.misplaced | {timeline: found.row}
        if known is None:
            session.mark_incomplete(timeline, "misplaced_item")
    elif known is not None:
        session.head.misplaced = {name: row for name, row in session.head.misplaced.items() if name != timeline}
        session.emit("items", TimelineFilled(timeline=timeline, reason="misplaced_item"))


def _everything(session: Session, timeline: str, first_row: int = 0) -> Iterator[ItemRow]:
    yield from takewhile(lambda entry: entry.row >= first_row, reversed(session.timeline(timeline).entries))
    if (holder := session.holders.get(timeline)) and (last := last_sent(session, holder)):
        yield last


def _shows_a_fault(session: Session, timeline: str, entry: ItemRow) -> bool:
    if entry.position is None or _may_be_anywhere(entry):
        return False
    if entry.timeline == timeline:
        return _is_misplaced(session, entry)
    holder = session.holders.get(timeline)
    if holder is None or last_sent(session, holder) is not entry or session.thread_at[holder.thread].lacks_past:
        return False
    return not _has_equal(session, timeline, len(session.timeline(timeline).entries), entry)


def _is_misplaced(session: Session, entry: ItemRow, *, is_final: bool = False) -> bool:
    if not (expected := _expected_before(session, entry)):
        return False
    actual = entry
    while (row := moves.entry_before(session, actual.timeline, actual.position or 0)) != NOTHING:
        actual = session.entry_at[row]
        if actual.position is None or by_content(actual) in map(by_content, expected):
            return False
        # An item of no turn and no pause is from a snapshot, or was injected into a thread that had its history.
        if not _may_be_anywhere(actual) and (actual.turn, actual.pause) != (None, None):
            is_earlier = any(_has_equal(session, entry.timeline, entry.position or 0, each) for each in expected)
            return is_final or not (is_earlier and _may_come_between(session, actual, entry))
    return True


def _expected_before(session: Session, entry: ItemRow) -> list[ItemRow]:
    """List what may come just before an entry. Its server and its rollout differ if two servers wrote that file."""
    sent, logged = _standing(session, entry.follows), _standing(session, entry.follows_in_rollout)
    holder = session.holders.get(entry.timeline)
    own = session.by_turn().entries[entry.turn] if entry.turn is not None and session.stand_ins else []
    if own and own[0] is not entry and not (sent or logged):  # At least it goes on from its turn's last item.
        sent = _standing(session, own[bisect_left(own, entry.row, key=lambda each: each.row) - 1].row)
    elif own and own[0] is entry:
        turn = session.turn_at[entry.turn or 0]
        if holder and turn.writer == holder.row:
            return [sent] if sent else []
        if logged is None and turn.after is not None:
            logged = _standing(session, moves.end_of_turn(session, session.turn_at[turn.after], turn.after_items))
        if logged and holder and holder.began_by == "catch_up":
            return [logged]
    return [each for each in (sent, logged) if each]


def _may_come_between(session: Session, other: ItemRow, entry: ItemRow) -> bool:
    """Whether an item that the entry's server did not send may stand before it.

    That holds for one that a rollout has supplied for the server's own turn, and for one of an unrelated thread.
    """
    if entry.turn is None:  # A rebuild's first turn has still to move away what its replay stopped short of.
        rest = session.timeline(entry.timeline).entries[entry.position :]
        return all(later.turn is None for later in rest) and not moves.is_superseded(session, entry.timeline)
    turn, earlier = session.turn_at[entry.turn], session.rows[other.turn or other.pause or 0]
    if type(earlier) is not TurnRow or not earlier.provider_id:  # Another thread was rebuilt with it.
        return False
    if turn is earlier or (turn.writer is not None and turn.writer == earlier.writer):
        return True
    return not are_related(session, session.thread_at[turn.thread], session.thread_at[earlier.thread])


def _has_equal(session: Session, timeline: str, length: int, entry: ItemRow) -> bool:
    """Whether an equal item is among a timeline's first so many, or among those that it inherits."""
    key = by_content(entry)
    parts = moves.ancestry(session, timeline, length)
    return any(at < end for part, end in parts for at in part.positions(by_content, key)[:1])


def _standing(session: Session, row: int | None) -> ItemRow | None:
    entry = moves.entry_of(session, row)
    return entry if entry and entry.position is not None and not _may_be_anywhere(entry) else None


def _may_be_anywhere(entry: ItemRow) -> bool:
    """Whether the harness decides an entry's place, or it is reasoning, which a served history can leave out."""
    return entry.harness_supplied or entry.is_placed_by_harness or entry.type == "reasoning"
