"""A timeline has one writer at a time: of the servers that have written it, the last to have opened its thread.

Opening a thread changes nothing, as a server may only read. At its first write, a writer goes one of two ways:

    opened ─┬─ it is later than the timeline's writer ──▶ holds the timeline ──(a later one writes)──┐
            └─ it is earlier ───────────────────────────▶ holds a branch ◀──(it writes again)── lost ◀┘

One that takes a timeline over ends the turn that was running there, and moves to a branch what its model has not seen.
One that gets a branch begins it with what its model has seen. Threads that were given none of the history, and do not
overlap, only follow one another: nothing moves for them.
"""

from itemfold.core.history.matching import common_start
from itemfold.core.item.incoming import IncomingItem
from itemfold.core.lifecycle import moves, threads, turns
from itemfold.core.lifecycle.seen import (
    before_late_injections,
    differs,
    is_compacted_after,
    last_seen,
    note_what_it_saw,
    rebuilding,
    unseen_by_replay,
)
from itemfold.core.lifecycle.writers import (
    has_standing_turns,
    is_outranked,
    loaded_turn,
    timeline_of,
    use_settings_of,
    writer_of,
)
from itemfold.core.model.rows import CUT, NOTHING, ItemRow, ThreadRow, WriterRow
from itemfold.core.model.session import Session
from itemfold.wire.events import MAIN


def begin_write(
    session: Session, writer: WriterRow, *, is_replay: bool, copies: list[IncomingItem]
) -> dict[int, ItemRow]:
    """Give a writer the timeline that it is about to write. Return the copies, by index, that a new branch inherits."""
    timeline = timeline_of(session, writer)
    holder = _holder_of(session, timeline)
    if writer.holds and writer.lost:
        return {}
    if holder and holder is not writer:
        # A copy of its rollout can come first, and then the thread no longer looks fresh.
        is_rebuilding = bool(copies) and writer.began_by == "start"
        is_fresh = (session.thread_at[writer.thread].fresh or is_rebuilding) and not writer.lost
        known = common_start(session.timeline(timeline).entries, copies) if is_fresh else {}
        has_seen_holder = writer.rank > holder.rank and any(_is_by(session, entry, holder) for entry in known.values())
        is_later = not writer.lost and (has_seen_holder or not is_outranked(session, writer))
        if _only_follows(session, writer, holder):
            session.change(writer, last_entry=None)
        elif not is_later:
            if is_fresh:
                session.change(writer, last_entry=max(known.items())[1].row if known else NOTHING)
                session.change(session.thread_at[writer.thread], rebuilt=is_replay)
            give_branch(session, writer)
            return known
    settled = holder.settled if holder else None
    if holder is not writer:
        _take_over(session, writer, holder, is_replay=is_replay)
        if session.stand_ins and session.output.audit_from is None:
            session.output.audit_from = settled or 0
    _drop_unseen(session, writer, settled)
    return {}


def begin_turn(session: Session, writer: WriterRow) -> None:
    """End the writer's rebuild at its first turn, and note where its thread's opening ends."""
    _end_rebuild(session, writer)
    own = session.thread_at[writer.thread]
    if own.opening_end is None and writer.holds and not has_standing_turns(session, own):
        session.change(own, opening_end=moves.last_entry(session, writer.holds))


def before_fork(session: Session, source: ThreadRow) -> None:
    """End the source's rebuild, if it has had no turn, as a fork inherits the timeline as it stands."""
    if (holder := session.holders.get(source.timeline or MAIN)) and holder.writes_as == source.row:
        _end_rebuild(session, holder)


def end_diverged_rebuild(session: Session, writer: WriterRow) -> None:
    """End a rebuild that stopped short and added an item, which does not go on from the items that it left out."""
    thread = rebuilding(session, writer)
    if thread and (unseen := unseen_by_replay(thread)) and unseen.stop < len(thread.timeline.entries):
        begin_turn(session, writer)


def _end_rebuild(session: Session, writer: WriterRow) -> None:
    """Move what a replay stopped short of to a branch."""
    thread = rebuilding(session, writer) if not writer.lost else None
    if thread and (unseen := unseen_by_replay(thread)):
        row, timeline, length = thread.row, thread.timeline.name, len(thread.timeline.entries)
        branch = moves.move_away(session, timeline, unseen.start)
        if branch and unseen.stop < length:
            moves.move(session, branch, len(unseen), timeline, [])  # What a replay adds is in no turn.
        _go_to_the_end(session, row)


def _holder_of(session: Session, timeline: str) -> WriterRow | None:
    if holder := session.holders.get(timeline):
        return holder
    last = session.timeline(timeline).last_standing_turn()
    if last is None or any(writer.holds or writer.lost for writer in session.writers.values()):
        return None
    holder = writer_of(session, session.thread_at[last.thread], None, None)  # The session had no writers till now.
    _hold(session, holder, timeline)
    return holder


def _hold(session: Session, writer: WriterRow, timeline: str) -> None:
    session.change(writer, holds=timeline)
    session.holders[timeline] = writer


def _is_by(session: Session, entry: ItemRow, writer: WriterRow) -> bool:
    return entry.turn is not None and session.turn_at[entry.turn].writer == writer.row


def _only_follows(session: Session, writer: WriterRow, holder: WriterRow) -> bool:
    """Whether one server goes back to an earlier thread, between the turns of an unrelated one."""
    thread = session.thread_at[holder.thread]
    is_running = (active := session.active.get(thread.name)) and active.state.turn
    return writer.connection == holder.connection and not (thread.rebuilt or is_running or writer.holds)


def _take_over(session: Session, writer: WriterRow, holder: WriterRow | None, *, is_replay: bool) -> None:
    timeline, own = timeline_of(session, writer), session.thread_at[writer.thread]
    if holder:
        end_diverged_rebuild(session, holder)
        note_what_it_saw(session, holder)
        session.change(holder, holds=None, lost=True)
    session.change(writer, lost=False)
    _hold(session, writer, timeline)
    for thread in session.active.on(timeline):
        is_own, turn = thread.row is own, thread.state.turn
        is_replaced = is_own or (is_replay if own.fresh else thread.row.rebuilt)
        if turn and is_replaced and not (is_own and session.turn_at[turn.row].rollout_only):
            turns.presume_dead(session, thread, is_replaced=True)
            threads.release_if_idle(session, thread)
    if (last := session.timeline(timeline).last_standing_turn()) and last.presumed_dead:
        session.change(last, cut_off=True)


def _drop_unseen(session: Session, writer: WriterRow, settled: int | None) -> None:
    """Make the timeline what its writer has seen, if that is known to differ."""
    if writer.loaded is None and writer.last_entry is None:
        return
    timeline, thread = timeline_of(session, writer), session.thread_at[writer.thread]
    turn, seen = loaded_turn(session, writer), last_seen(session, writer)
    items = writer.loaded[2] if writer.loaded else None
    is_from_disk = items is not None
    seen_turn = turn.row if turn else NOTHING if writer.loaded and not writer.loaded[0] else None
    session.change(writer, loaded=None, last_entry=None)
    if turn and turn.out_of_order and session.thread_at[turn.thread].timeline != timeline:
        session.mark_incomplete(timeline, "out_of_order")
    if thread.replaced or thread.lacks_past or (turn and (turn.out_of_order or (turn.gone and not is_from_disk))):
        return
    if turn and is_from_disk and (turn.gone or session.stand_ins):
        loaded = None if items == CUT else items
        if turn.gone or not moves.follow_rollout(session, timeline, turn, loaded, settled):
            session.mark_incomplete(timeline, "unknown_cut")
            return
        session.change(writer, settled=turn.row)
    if items is not None and items != CUT:
        seen = before_late_injections(session, writer, seen, turn, items)
    is_compacted = seen_turn is not None and is_compacted_after(session, thread, seen_turn)
    if seen is not None and (is_compacted or differs(session, thread, seen, timeline)):
        if missing := session.head.missing:  # What it seems not to have seen may be in them.
            missing.is_lasting = True
        if not moves.end_with(session, timeline, seen, seen_turn):
            session.mark_incomplete(timeline, "unknown_cut")
        _go_to_the_end(session, thread)


def _go_to_the_end(session: Session, row: ThreadRow) -> None:
    thread = threads.use_thread(session, row.name)
    thread.cursor.pass_live(len(thread.timeline.entries) - 1)
    threads.release_if_idle(session, thread)


def move_to_own_branch(session: Session, fork: ThreadRow, position: int) -> None:
    """Move a fork that was first met without its source off `main`, from this position on."""
    others = (moves.thread_of(session, entry) for entry in session.timeline(MAIN).entries[position:])
    if fork.stands_in or any(other and other is not fork for other in others):
        session.mark_incomplete(MAIN, "unknown_fork_point")
        return
    turns_moved, branch = moves.start_fork(session, fork, position), session.thread_id(fork)
    if (holder := session.holders.get(MAIN)) and holder.thread == fork.row:
        session.change(holder, holds=branch)
    moves.move(session, MAIN, position, branch, turns_moved)
    _go_to_the_end(session, fork)


def give_branch(session: Session, writer: WriterRow) -> ThreadRow:
    """Return the row under which a writer that has lost its timeline goes on, after the last item that it saw."""
    if writer.holds and writer.lost:
        return session.thread_at[writer.writes_as]
    row = branch_after(session, session.thread_at[writer.thread], last_seen(session, writer))
    go_on_as(session, writer, row)
    return row


def branch_after(session: Session, thread: ThreadRow, entry_row: int | None) -> ThreadRow:
    """Return a thread's row on a branch that ends with this entry, and that no other server is writing."""
    entry = moves.entry_of(session, entry_row)
    if entry is None or entry.position is None:
        return moves.start_branch(session, thread, thread.timeline or MAIN, 0 if entry_row == NOTHING else None)
    is_last = entry.position + 1 == len(session.timeline(entry.timeline).entries)
    if is_last and moves.is_superseded(session, entry.timeline) and not _is_in_use(session, entry.timeline):
        return moves.row_on(session, thread, entry.timeline)
    return moves.start_branch(session, thread, entry.timeline, entry.position + 1)


def _is_in_use(session: Session, timeline: str) -> bool:
    holder = session.holders.get(timeline)
    return holder is not None and session.writers[holder.thread, holder.connection] is holder


def go_on_as(session: Session, writer: WriterRow, row: ThreadRow) -> None:
    assert row.timeline is not None
    if earlier := session.holders.get(row.timeline):
        session.change(earlier, holds=None)
    use_settings_of(session, writer)
    own = session.thread_at[writer.thread]
    session.change(row, model=own.model, service_tier=own.service_tier, source=own.source)
    session.change(row, tier_for_next_turn=own.tier_for_next_turn, total_tokens=own.total_tokens)
    session.change(row, last_position=len(session.timeline(row.timeline).entries) - 1)
    session.change(writer, lost=True, writes_as=row.row, last_entry=None, loaded=None)
    _hold(session, writer, row.timeline)
