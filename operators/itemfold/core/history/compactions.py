"""What the model sees after a compaction. The history itself never changes by one."""

from bisect import bisect_left, bisect_right

from msgspec import UNSET

from itemfold.core.history.context import is_context, is_known_context
from itemfold.core.history.write import FoldContext, drop_echo, under_public_ids
from itemfold.core.item.incoming import IncomingItem
from itemfold.core.model.active import Thread
from itemfold.core.model.cursor import Cursor
from itemfold.core.model.ids import derive_id
from itemfold.core.model.open_work import Turn
from itemfold.core.model.rows import ItemRow, Link, TurnRow
from itemfold.core.model.session import COMPACTION, Session
from itemfold.core.model.timeline import Timeline, by_content, by_id_and_content
from itemfold.wire.events import ReplacementItem, TimelineCompacted
from itemfold.wire.references import is_marked


def note_compaction_view(session: Session, thread: Thread, turn: Turn) -> None:
    """Note a compaction that the wire has shown.

    The wire never has the result. Until a rollout gives it, what the model sees is not known.
    """
    number = turn.compactions or 0
    turn.compactions = number + 1
    row = session.turn_at[turn.row]
    if not row.gone and _find(session, row, number) is None:
        _emit(session, thread.timeline, _add(session, row, number), len(thread.timeline.entries), None)


def note_foreign_compaction(at: FoldContext) -> None:
    """Note that a harness gave the model the result of a compaction that this session never saw."""
    compaction_id = derive_id(at.session.head.epoch, 0, f"{len(at.session.rows)} compaction")
    event = TimelineCompacted(
        timeline=at.timeline.name,
        compaction_id=compaction_id,
        position=len(at.timeline.entries),
        turn_id=None,
        items=None,
    )
    at.session.emit("items", event)


def capture(at: FoldContext, number: int, position: int | None, copies: list[IncomingItem] | None) -> None:
    """Take the result of a turn's compaction, if it and its place in the history are known."""
    session, row = at.session, at.turn
    assert row is not None
    link = _find(session, row, number)
    if row.gone or (link and (link.stage == "completed" or copies is None or position is None)):
        session.output.rules.append("this compaction is known")
        return
    link = link or _add(session, row, number)
    if position is None or copies is None:
        _emit(session, at.timeline, link, len(at.timeline.entries) if position is None else position, None)
        return
    session.change(link, stage="completed")
    _emit(session, at.timeline, link, position, _replacement(at, position, copies))


def position_at_view(session: Session, timeline: Timeline, row: TurnRow, number: int) -> int | None:
    """Return how long the timeline was when the turn showed this compaction."""
    shown = [link for link in session.by_turn().links[row.row] if link.shows_a_compaction and link.stage == "completed"]
    if number >= len(shown):
        return None
    return bisect_left(timeline.entries, shown[number].row, lo=row.position or 0, key=lambda entry: entry.row)


def _find(session: Session, row: TurnRow, number: int) -> Link | None:
    return next(iter(session.links.get((row.row, f"{COMPACTION} {number}"), ())), None)


def _add(session: Session, row: TurnRow, number: int) -> Link:
    public_id = derive_id(session.head.epoch, 0, f"{len(session.rows)} compaction")
    link = Link(len(session.rows), row.row, f"{COMPACTION} {number}", public_id, COMPACTION, None, "mentioned")
    return session.add(link)


def _emit(session: Session, timeline: Timeline, link: Link, position: int, items: list[ReplacementItem] | None) -> None:
    session.output.counts["compactions", "shown" if items is None else "captured"] += 1
    session.output.rules.append("a compaction" if items is None else "a compaction's result")
    event = TimelineCompacted(
        timeline=timeline.name,
        compaction_id=link.public_id,
        position=position,
        turn_id=session.turn_at[link.turn].public_id,
        items=items,
    )
    session.emit("items", event)


def _replacement(at: FoldContext, position: int, copies: list[IncomingItem]) -> list[ReplacementItem]:
    items, passed, calls = [], -1, dict[str | None, str | None]()
    for copy in copies:
        if entry := _retained(at.timeline, copy, passed, position):
            passed = entry.position or 0
        elif is_known_context(at, copy) or is_context(at.session, copy, supplied=False):
            continue
        else:
            entry = _add_summary(at, copy, position if copy is copies[-1] else 0, calls.get(copy.call_id))
        calls[copy.call_id] = entry.public_call_id
        item, blobs = under_public_ids(entry, copy), is_marked(copy.item)
        items.append(ReplacementItem(entry.public_id, entry.public_call_id, item, blobs or UNSET))
    return items


def _retained(timeline: Timeline, copy: IncomingItem, after: int, before: int) -> ItemRow | None:
    with_id = timeline.positions(by_id_and_content, (copy.id, copy.digest, copy.call_id)) if copy.id else ()
    positions = with_id or timeline.positions(by_content, (copy.digest, copy.call_id))
    index = bisect_right(positions, after)
    return timeline.entries[positions[index]] if index < len(positions) and positions[index] < before else None


def _add_summary(at: FoldContext, copy: IncomingItem, stands_for: int, public_call_id: str | None) -> ItemRow:
    """Remember a summary, or a prompt that was cut short, so that injecting it adds and revises nothing."""
    session = at.session
    if copy.call_id is not None and public_call_id is None:
        public_call_id = session.assign_in_turn("call", copy.call_id, at.turn)
    entry = ItemRow(
        row=len(session.rows),
        timeline=at.timeline.name,
        position=None,
        item_class="trajectory",
        kind=copy.kind,
        type=copy.type,
        public_id=session.assign_in_turn("item", copy.id, at.turn),
        provider_id=copy.id,
        public_call_id=public_call_id,
        call_id=copy.call_id,
        digest=copy.digest,
        strippable=copy.content.strippable,
        blanks=copy.content.blanks,
        metadata_checksum=copy.metadata_checksum(),
        turn=at.turn.row if at.turn else None,
        response_id=None,
        thread=None,
        harness_supplied=False,
        stands_for=stands_for,
    )
    return session.add(entry)


def take_summary(at: FoldContext, cursor: Cursor, copy: IncomingItem) -> ItemRow | None:
    """Drop a replayed copy that is part of a compaction's result, and go on from where that compaction was."""
    equal = at.timeline.summaries.get(copy.digest, ())
    if not equal or cursor.is_snapshot or cursor.last_live >= 0 or any(map(cursor.holds, equal)):
        return None
    standing = [entry for entry in equal if entry.turn is None or not at.session.turn_at[entry.turn].gone]
    if not standing:
        return None
    # With no id to go by, the earliest: from there a replay can still find all that follows.
    entry = next((entry for entry in standing if copy.id and entry.provider_id == copy.id), standing[0])
    cursor.hold(entry)
    if entry.stands_for:
        cursor.skip_to(entry.stands_for - 1)
    drop_echo(at.session, entry, copy, "replay: a compaction's result")
    return entry


def undone_by(timeline: Timeline, turns: list[TurnRow]) -> list[str]:
    """Return the compactions that these turns made."""
    rows = {turn.row for turn in turns}
    return [link.public_id for link in timeline.compactions if link.turn in rows]
