"""Where a turn belongs when it comes out of its order: read before it is seen live, or going on after a takeover."""

from itemfold.core.lifecycle import moves, threads, turns
from itemfold.core.lifecycle.seen import differs, has_seen, last_seen, note_what_it_saw
from itemfold.core.lifecycle.takeovers import begin_write, branch_after, go_on_as
from itemfold.core.lifecycle.writers import (
    has_standing_turns,
    is_from_disk,
    is_outranked,
    loaded_turn,
    timeline_of,
)
from itemfold.core.model.rows import NOTHING, ThreadRow, TurnRow, WriterRow
from itemfold.core.model.session import Session
from itemfold.wire.events import MAIN


def see_turn_live(session: Session, writer: WriterRow, turn: TurnRow) -> None:
    """Note that a server comes to a turn that came from a rollout first. It knows better what came before the turn."""
    if turn.position is None:
        return
    own, timeline = session.thread_at[writer.thread], timeline_of(session, writer)
    seen, placed = last_seen(session, writer), _timeline_with(session, turn)
    if seen is None and writer.holds and writer.holds != placed:
        seen = moves.last_entry(session, writer.holds)
    if own.replaced or turn.out_of_order or session.head.missing or loaded_turn(session, writer) is turn:
        seen = None
    if seen is not None and seen != NOTHING and session.entry_at[seen].turn == turn.row:
        seen = None
    begins_on, begins_at = _beginning_of(session, turn)
    is_misplaced = seen is not None and differs(session, own, seen, begins_on, begins_at)
    if writer.lost or is_outranked(session, writer):
        if placed == timeline:  # It stays only if the timeline's writer has seen it.
            is_misplaced = seen is not None and not has_seen(session, session.holders.get(timeline), turn)
        if is_misplaced and begins_on == placed:  # Otherwise only its later part could be moved.
            moves.move(session, placed, turn.position, branch_after(session, own, seen).timeline or MAIN)
        if writer.holds:
            del session.holders[writer.holds]
            session.change(writer, holds=None, writes_as=writer.thread)
    elif is_misplaced or placed != timeline or (session.stand_ins and seen is not None and is_from_disk(writer)):
        if placed == timeline:
            moves.move_away(session, timeline, turn.position)
        elif seen is None:
            session.change(writer, loaded=None, last_entry=moves.entry_before(session, placed, turn.position))
        begin_write(session, writer, is_replay=False, copies=[])
        if (placed := _timeline_with(session, turn)) != timeline:
            moves.move(session, placed, turn.position, timeline)
    else:
        session.change(writer, loaded=None, last_entry=None)
        begin_write(session, writer, is_replay=False, copies=[])
    if writer.holds:
        session.change(turn, cut_off=False)
    session.change(turn, writer=writer.row)
    session.change(writer, loaded=(turn.provider_id, turn.run, None))


def _timeline_with(session: Session, turn: TurnRow) -> str:
    return session.thread_at[turn.thread].timeline or MAIN


def _beginning_of(session: Session, turn: TurnRow) -> tuple[str, int | None]:
    """Find where a turn begins. One that was cut off and went on has its first items on another timeline."""
    placed, own = _timeline_with(session, turn), session.by_turn().standing(turn.row)
    return (own[0].timeline, own[0].position) if own and own[0].timeline != placed else (placed, turn.position)


def go_on_with(session: Session, writer: WriterRow, turn: TurnRow, *, is_live: bool) -> None:
    """Make room for more of a turn that was presumed dead: where it is, or on a branch if it was cut off."""
    thread = session.thread_at[turn.thread]
    timeline = thread.timeline or MAIN
    end = moves.end_of_turn(session, turn, None)
    own = session.by_turn().standing(turn.row)
    end = own[-1].row if own else end
    if end != moves.last_entry(session, timeline) or (turn.cut_off and not thread.stands_in):
        thread = branch_after(session, session.thread_rows[thread.provider_id], end)
        source, timeline = timeline, thread.timeline or MAIN
        moves.hand_over(session, turn, timeline, len(session.timeline(timeline).entries))
        session.derive_again()
        moves.carry_marks(session, [turn], source, timeline)
    session.change(turn, cut_off=False)
    if is_live:
        if thread.stands_in and writer.holds != timeline:
            if writer.holds:
                del session.holders[writer.holds]
            go_on_as(session, writer, thread)
        turns.revive(session, threads.use_thread(session, thread.name), turn)
    elif thread.stands_in:
        turns.await_outputs(session, turns.revisit(session, threads.use_thread(session, thread.name), turn))


def has_diverged(session: Session, thread: ThreadRow) -> bool:
    """Whether a rollout has told a rebuilt thread's opening and a turn, so that another first turn is another way."""
    is_told = thread.rebuilt and thread.has_rollout and thread.opening_end is not None and not thread.lacks_past
    return is_told and has_standing_turns(session, thread)


def take_out_running_turn(session: Session, writer: WriterRow, turn: TurnRow) -> None:
    """Move a turn to a branch, as it goes on after another thread has begun. Until now it could have been dead."""
    thread = session.thread_at[turn.thread]
    active = session.active.get(thread.name)
    if active and active.state.turn and active.state.turn.row == turn.row and turn.position is not None:
        go_on_as(session, writer, thread if thread.stands_in else moves.take_out(session, turn))


def row_for_rollout_turn(
    session: Session, writer: WriterRow, after: TurnRow, items: int | None, *, is_backfill: bool
) -> ThreadRow:
    """Find the place of a turn that only a rollout tells, from the turn before it there and that turn's `items`."""
    own, row = session.thread_at[writer.thread], session.thread_at[after.thread]
    timeline = session.timeline(row.timeline or MAIN)
    if after.position is None or own.lacks_past:
        return row
    if not is_backfill and items is not None and _went_on_after(session, after, items):
        return branch_after(session, own, moves.end_of_turn(session, after, items))
    following = _next_turn(session, after)
    holder = session.holders.get(timeline.name)
    is_rebuilt = holder and holder.thread != own.row and session.thread_at[holder.thread].rebuilt and not row.stands_in
    if following is None and not is_rebuilt:
        if holder and not holder.is_rollout and (is_backfill or holder is not writer):
            note_what_it_saw(session, holder)
        return row
    if following and following.thread == after.thread and not _goes_on_from(session, following, after):
        return row  # It fills a hole.
    last, now_ms = timeline.last_standing_turn() or after, session.output.time_ms or 0
    if is_backfill and not is_rebuilt and last.rollout_only and now_ms > (last.started_ms or 0):
        # No server is known to write the timeline, so its latest turn decides.
        moves.end_with(session, own.timeline or MAIN, moves.end_of_turn(session, after))
        return own
    return branch_after(session, own, moves.end_of_turn(session, after))


def _goes_on_from(session: Session, turn: TurnRow, earlier: TurnRow) -> bool:
    """Whether its rollout or its server shows that no turn came between the two."""
    sent_before = (entry.follows for entry in session.by_turn().standing(turn.row)[:1] if entry.follows is not None)
    return turn.after == earlier.row or any(session.entry_at[row].turn == earlier.row for row in sent_before)


def _went_on_after(session: Session, turn: TurnRow, items: int) -> bool:
    """Whether a turn has more than its first so many items, as when its rollout was copied while it ran."""
    own = session.by_turn().standing(turn.row)
    if not own or items > turn.rollout_items or own[-1].harness_supplied:
        return False
    return own[-1].step is None or own[-1].step >= items


def _next_turn(session: Session, turn: TurnRow) -> TurnRow | None:
    """Find the turn that goes on from this one on its timeline, past those of unrelated threads."""
    own = session.thread_at[turn.thread]
    entries = session.timeline(own.timeline or MAIN).entries
    for position in range(turn.position or 0, len(entries)):
        other = moves.thread_of(session, entry := entries[position])
        if other and entry.turn != turn.row and (other.rebuilt or other.provider_id == own.provider_id):
            return session.turn_at[entry.turn or 0]
    return None


def row_to_fork(session: Session, writer: WriterRow) -> ThreadRow:
    """Return a row of the writer's thread whose timeline ends with the last item that the writer saw."""
    row, turn = session.thread_at[writer.writes_as], loaded_turn(session, writer)
    seen = last_seen(session, writer)
    if (
        seen is None
        or row.replaced
        or (turn and turn.out_of_order)
        or not differs(session, row, seen, row.timeline or MAIN)
    ):
        return row
    return branch_after(session, row, seen)
