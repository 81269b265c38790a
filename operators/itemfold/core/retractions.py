"""Taking items back: reverts and rollbacks."""

from itertools import islice

from itemfold.core.copies import USER
from itemfold.core.held import close_calls
from itemfold.core.rows import Link, TurnRow
from itemfold.core.session import Session, Thread
from itemfold.core.timeline import Timeline
from itemfold.wire.events import ItemsRetracted, RetractReason


def note_reverted(session: Session, thread: Thread) -> None:
    state = thread.state
    # A later revert's notification comes only after that one's reply.
    if state.revert_confirmed or not state.reverted_early:
        _revert(session, thread)
    state.reverted_early = False


def apply_confirmed_reverts(session: Session) -> None:
    """The reply comes before `thread/reverted`, so a client can act on the shorter history ahead of it."""
    for thread in session.active.values():
        if thread.state.revert_confirmed:
            _revert(session, thread)
            thread.state.reverted_early = True


def _revert(session: Session, thread: Thread) -> None:
    state = thread.state
    before, state.revert_before, state.revert_confirmed = state.revert_before, None, False
    if before is None:
        session.mark_incomplete(thread.timeline.name, "revert_without_request")
    else:
        _take_back(session, thread, session.turn_rows.get((thread.row.row, before)), "revert")


def roll_back(session: Session, thread: Thread, count: int) -> None:
    """Only the thread's own turns count: where an injected turn began is not known."""
    if count == 0:
        return
    own = (turn for turn in reversed(thread.timeline.turns) if turn.thread == thread.row.row)
    turns = list(islice((turn for turn in own if turn.position is not None), count))
    is_known = len(turns) == count and not _counts_otherwise(session, thread.timeline, turns)
    _take_back(session, thread, turns[-1] if is_known else None, "rollback")


def _counts_otherwise(session: Session, timeline: Timeline, latest_first: list[TurnRow]) -> bool:
    """The server counts prompts, not turns: one that steered or was injected too, and none for a compaction."""
    earliest, rows = latest_first[-1], {turn.row for turn in latest_first}
    shown = [row.type for row in session.rows[earliest.row :] if type(row) is Link and row.turn in rows]
    prompts = [entry for entry in timeline.entries[earliest.position :] if entry.kind is USER and not entry.stated]
    injected = any(prompt.thread is None for prompt in prompts)
    return (
        injected
        or shown.count("userMessage") > len(rows)
        or ("contextCompaction" in shown and len(prompts) < len(rows))
    )


def _take_back(session: Session, thread: Thread, earliest: TurnRow | None, reason: RetractReason) -> None:
    if earliest is None or earliest.position is None:
        session.mark_incomplete(thread.timeline.name, "unknown_cut")
    else:
        retract(session, thread.timeline, earliest.position, earliest.row, reason)


def retract(session: Session, timeline: Timeline, position: int, first_turn: int, reason: RetractReason) -> None:
    """Remove the items from `position` on, and forget where the turns from row `first_turn` on began."""
    for entry in timeline.truncate(position):
        entry.position = None
        session.changed(entry)
    for turn in reversed(timeline.turns):
        if turn.row < first_turn:
            break
        if turn.position is not None:
            turn.position = None
            session.changed(turn)
    for thread in session.active.values():
        if thread.timeline is timeline:
            place = thread.state.place
            place.last_match, place.last_live = min(place.last_match, position - 1), min(place.last_live, position - 1)
            close_calls(session, place.calls)
    session.output.rules.append(f"retracted: {reason}")
    session.emit("items", ItemsRetracted(timeline=timeline.name, position=position, reason=reason))
