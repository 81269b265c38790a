"""Where a rollout parts from the history that the session has: at a fork, or where the file was cut back."""

from itertools import dropwhile

from itemfold.core.lifecycle import moves
from itemfold.core.lifecycle.writers import find_turn
from itemfold.core.model.rows import NOTHING, ItemRow, ThreadRow
from itemfold.core.model.session import Session
from itemfold.wire.events import MAIN
from itemfold.wire.positions import RolloutPosition


def _last_item_seen(session: Session, thread: ThreadRow, position: RolloutPosition) -> ItemRow | None:
    """Find the last item that the model had seen at this position, if the rollout shows that."""
    turn = find_turn(session, thread, position.after) if position.after else None
    if turn is None or position.after_items is None or turn.rollout_items < position.after_items or turn.out_of_order:
        return None
    last = moves.end_of_turn(session, turn, position.after_items)
    return moves.entry_of(session, last)


def items_at_fork(session: Session, source: ThreadRow, position: RolloutPosition, *, names_turn: bool) -> int:
    """Count the items that the source's timeline had at a fork, at most. The session may know later ones."""
    if not names_turn and source.opening_end == NOTHING:
        return 0
    last = _last_item_seen(session, source, position) if names_turn else moves.entry_of(session, source.opening_end)
    if last and last.timeline == source.timeline and last.position is not None:
        return last.position + 1
    return len(session.timeline(source.timeline or MAIN).entries)


def follow_cut_file(session: Session, thread: ThreadRow, start: RolloutPosition) -> None:
    """Before a new turn, move to a branch what the file no longer has of the turn before it, or of its beginning."""
    if thread.timeline is None or find_turn(session, thread, start.turn, start.run):
        return
    if start.after == "":
        _start_again(session, thread, thread.timeline)
    before = find_turn(session, thread, start.after) if start.after else None
    if (
        before
        and before.position is not None
        and start.after_items is not None
        and before.rollout_items > start.after_items
    ):
        is_next = moves.last_entry(session, thread.timeline) == moves.end_of_turn(session, before)
        if is_next and (last := _last_item_seen(session, thread, start)):
            moves.end_with(session, thread.timeline, last.row)


def _start_again(session: Session, thread: ThreadRow, timeline: str) -> None:
    """Make room for another first turn, if a backfill has given the thread one already."""
    since = (turn for turn in session.timeline(timeline).turns if turn.provider_id and turn.position is not None)
    turns = list(dropwhile(lambda turn: turn.thread != thread.row, since))
    if not (turns and turns[0].rollout_only and turns[0].rollout_items) or thread.lacks_past:
        return
    is_latest = (session.output.time_ms or 0) > (turns[-1].started_ms or 0)
    if is_latest and all(turn.rollout_only and turn.thread == thread.row for turn in turns):
        moves.move_away(session, timeline, turns[0].position or 0)
    else:
        session.mark_incomplete(timeline, "unknown_cut")
