"""A thread that the session first meets in the middle, as when it was closed and the thread went on.

Its history is incomplete until a rollout tells it from the start. What came since then waits on a branch meanwhile, and
moves back behind its past.
"""

from itemfold.core.history.context import is_context
from itemfold.core.item.incoming import IncomingItem
from itemfold.core.lifecycle import moves, writers
from itemfold.core.model.rows import ThreadRow, TurnRow
from itemfold.core.model.session import Session
from itemfold.wire.codex.context import TRAJECTORY_TYPES
from itemfold.wire.events import MAIN, TimelineFilled
from itemfold.wire.positions import RolloutPosition


def note_missing(session: Session, thread: ThreadRow, turn_id: str) -> None:
    if thread.lacks_past is None:
        session.change(thread, lacks_past=turn_id)
        session.mark_incomplete(thread.timeline or MAIN, "unknown_beginning")


def make_room_for_opening(session: Session, thread: ThreadRow, copy: IncomingItem) -> None:
    """Let a sub-agent's turns wait on a branch, if its rollout begins with inherited items that the session lacks."""
    timeline = session.timeline(thread.timeline or MAIN)
    first = timeline.entries[0].turn if timeline.entries else None
    is_sub_agent = thread.parent_timeline is not None and not thread.inherits
    if first is None or not is_sub_agent or thread.replaced or copy.type in TRAJECTORY_TYPES:
        return
    if not is_context(session, copy, supplied=False, opening=True):
        note_missing(session, thread, session.turn_at[first].provider_id)
        moves.move_away(session, timeline.name, 0)


def mend(
    session: Session, thread: ThreadRow, rollout: RolloutPosition, turn: TurnRow | None, *, is_start: bool, is_end: bool
) -> None:
    """Take a message of the thread's rollout. `turn` is the one that it is in, if the session has that."""
    if rollout.turn and not (is_start or is_end):
        return
    timeline = thread.timeline or MAIN
    first = session.first_standing_turn(thread)
    is_first_line = not rollout.turn or (is_start and rollout.after == "")
    if turn is None and is_first_line and first and not first.rollout_only:
        moves.move_away(session, timeline, first.position or 0)
    elif turn and is_start and (waiting := session.thread_at[turn.thread]).stands_in:
        before = writers.find_turn(session, thread, rollout.after) if rollout.after else None
        is_its_first = first is None and rollout.turn == thread.lacks_past
        if is_its_first or (before and before.thread == thread.row):
            moves.move(session, waiting.timeline or MAIN, 0, timeline)
            _note_whole(session, thread)
    elif turn and first:
        had_it_all = is_first_line and turn is first
        has_caught_up = (
            is_end and rollout.turn == thread.lacks_past and first.rollout_only and not _waits(session, thread)
        )
        if had_it_all or has_caught_up:
            _note_whole(session, thread)


def _waits(session: Session, thread: ThreadRow) -> bool:
    return any(session.timeline(row.timeline or MAIN).entries for row in session.stand_ins.get(thread.provider_id, ()))


def _note_whole(session: Session, thread: ThreadRow) -> None:
    session.change(thread, lacks_past=None)
    if (holder := session.holders.get(timeline := thread.timeline or MAIN)) and holder.thread == thread.row:
        session.change(holder, last_entry=None)
    if not any(row.lacks_past is not None and row.timeline == timeline for row in session.thread_rows.values()):
        session.output.counts["gaps_filled",] += 1
        session.emit("items", TimelineFilled(timeline=timeline, reason="unknown_beginning"))
