"""A timeline has one writer at a time: of the servers that have written it, the last to have opened its thread.

Opening a thread changes nothing, as a server may only read. At its first write, a writer goes one of two ways:

    opened ─┬─ it is later than the timeline's writer ──▶ holds the timeline ──(a later one writes)──┐
            └─ it is earlier ───────────────────────────▶ holds a branch ◀──(it writes again)── lost ◀┘

One that takes a timeline over ends the turn that was running there, and moves to a branch what its model has not seen.
One that gets a branch begins it with what its model has seen. Threads that were given none of the history, and do not
overlap, only follow one another: nothing moves for them.
"""

from itemfold.core.history.matching import common_start
from itemfold.core.item.copy import Copy
from itemfold.core.lifecycle import moves, threads, turns
from itemfold.core.model.active import Thread
from itemfold.core.model.rows import CUT, NOTHING, Entry, ThreadRow, TurnRow, WriterRow
from itemfold.core.model.session import Session
from itemfold.wire.events import MAIN
from itemfold.wire.telling import BACKFILL_CONNECTION


def open_writer(session: Session, thread: ThreadRow, connection: str | None, time_ms: int | None) -> WriterRow:
    """Note that a server has opened a thread. One that had lost the timeline becomes a later writer by it."""
    known = session.writers.get((thread.row, connection))
    if known and not known.lost:
        return known
    number = len(session.rows)
    writer = session.add(WriterRow(number, thread.row, connection, number, thread.row, time_ms))
    if known:
        seen = moves.last_entry(session, known.holds) if known.holds else known.last_entry
        session.change(writer, last_entry=seen, settings=known.settings)
    return writer


def writer_of(session: Session, thread: ThreadRow, connection: str | None, time_ms: int | None) -> WriterRow:
    """Find the writer behind a message. A connection that was not seen to open the thread speaks for its latest."""
    if known := session.writers.get((thread.row, connection)):
        return known
    if earlier := session.writers_of.get(thread.row):
        return earlier[-1]
    if thread.fresh:
        return open_writer(session, thread, connection, time_ms)
    # The session was stored before it had writers.
    writer = session.add(WriterRow(len(session.rows), thread.row, connection, thread.row, thread.row))
    entries = session.timeline(thread.timeline or MAIN).entries
    if not session.active.get(thread.name) and 0 <= thread.last_position < len(entries) - 1:
        session.change(writer, last_entry=entries[thread.last_position].row)
    return writer


def first_writer(session: Session, thread: ThreadRow, time_ms: int | None) -> WriterRow:
    """Find who began a thread that a rollout tells. If the wire has not shown that, the rollout stands for it."""
    shown = session.writers_of.get(thread.row, ())
    if writer := next((each for each in shown if each.holds or each.lost or each.loaded is None), None):
        return writer
    writer = open_writer(session, thread, BACKFILL_CONNECTION + thread.provider_id, None)
    session.change(writer, server_ms=time_ms, rank=thread.row)
    return writer


def use_settings_of(session: Session, writer: WriterRow) -> None:
    """Two servers can have one thread under different models."""
    row = session.thread_at[writer.thread]
    if row.writer == writer.row or writer.writes_as != row.row:
        return
    if row.writer is not None:
        settings = row.model, row.service_tier, row.tier_for_next_turn, row.source, row.total_tokens
        session.change(session.writer_at[row.writer], settings=settings)
    names = ("model", "service_tier", "tier_for_next_turn", "source", "total_tokens")
    session.change(row, writer=writer.row, **dict(zip(names, writer.settings or (), strict=False)))


def find_turn(session: Session, thread: ThreadRow, provider_id: str, run: int | None = None) -> TurnRow | None:
    """Find a turn that has begun, on whichever timeline it is. This row of its thread is tried first."""
    others = session.stand_ins.get(thread.provider_id)
    for row in (thread, session.thread_rows[thread.provider_id], *others) if others else (thread,):
        if run is None:
            turn = session.turn_rows.get((row.row, provider_id))
        else:
            turn = session.by_turn().runs[row.row, provider_id].get(run)
        if turn and (_has_begun(turn) or turn.told):
            return turn
    return None


def _has_begun(turn: TurnRow) -> bool:
    return turn.position is not None or turn.completed or turn.gone


def has_had_turns(session: Session, thread: ThreadRow) -> bool:
    rows = (thread, *session.stand_ins.get(thread.provider_id, ()))
    return any(turns.latest_turn(row, session.timeline(row.timeline or MAIN), _has_begun) for row in rows)


# Who holds a timeline


def _timeline_of(session: Session, writer: WriterRow) -> str:
    return session.thread_at[writer.thread].timeline or MAIN


def _last_turn(session: Session, timeline: str) -> TurnRow | None:
    return next((turn for turn in reversed(session.timeline(timeline).turns) if turn.position is not None), None)


def _holder_of(session: Session, timeline: str) -> WriterRow | None:
    if holder := session.holders.get(timeline):
        return holder
    last = _last_turn(session, timeline)
    if last is None or any(writer.holds or writer.lost for writer in session.writers.values()):
        return None
    holder = writer_of(session, session.thread_at[last.thread], None, None)  # The session had no writers till now.
    _hold(session, holder, timeline)
    return holder


def _hold(session: Session, writer: WriterRow, timeline: str) -> None:
    session.change(writer, holds=timeline)
    session.holders[timeline] = writer


def is_outranked(session: Session, writer: WriterRow) -> bool:
    """Whether the timeline's writer opened its thread later. Records can come late, so clocks decide where they can."""
    holder = session.holders.get(_timeline_of(session, writer))
    if holder is None or holder is writer or (holder.is_rollout and holder.thread == writer.thread):
        return False
    loaded = _loaded_turn(session, writer)
    if writer.rank > holder.rank and loaded and loaded.writer == holder.row:
        return False  # It has seen what the holder wrote, whatever their clocks say.
    for own, other in ((writer.opened_ms, holder.opened_ms), (writer.server_ms, holder.server_ms)):
        if own is not None and other is not None and own != other:
            return own < other
    return writer.rank < holder.rank


def _is_by(session: Session, entry: Entry, writer: WriterRow) -> bool:
    return entry.turn is not None and session.turn_at[entry.turn].writer == writer.row


def _only_follows(session: Session, writer: WriterRow, holder: WriterRow) -> bool:
    """Whether one server goes back to an earlier thread, between the turns of an unrelated one."""
    thread = session.thread_at[holder.thread]
    is_running = (active := session.active.get(thread.name)) and active.state.turn
    return writer.connection == holder.connection and not (thread.rebuilt or is_running or writer.holds)


def begin_write(session: Session, writer: WriterRow, *, is_replay: bool, copies: list[Copy]) -> dict[int, Entry]:
    """Give a writer the timeline that it is about to write. Return the copies, by index, that a new branch inherits."""
    timeline = _timeline_of(session, writer)
    holder = _holder_of(session, timeline)
    if writer.holds and writer.lost:
        return {}
    if holder and holder is not writer:
        is_fresh = session.thread_at[writer.thread].fresh and not writer.lost
        known = common_start(session.timeline(timeline), copies) if is_fresh else {}
        has_seen_holder = writer.rank > holder.rank and any(_is_by(session, entry, holder) for entry in known.values())
        is_later = not writer.lost and (has_seen_holder or not is_outranked(session, writer))
        if _only_follows(session, writer, holder):
            session.change(writer, last_entry=None)
        elif not is_later:
            if is_fresh:
                session.change(writer, last_entry=max(known.items())[1].row if known else NOTHING)
            give_branch(session, writer)
            return known
    if holder is not writer:
        _take_over(session, writer, holder, is_replay=is_replay)
    _drop_unseen(session, writer)
    return {}


def _take_over(session: Session, writer: WriterRow, holder: WriterRow | None, *, is_replay: bool) -> None:
    timeline, own = _timeline_of(session, writer), session.thread_at[writer.thread]
    if holder:
        thread = _rebuilding(session, holder)
        if thread and (unseen := _unseen_by_replay(thread)) and unseen.stop < len(thread.timeline.entries):
            begin_turn(session, holder)  # What it has added does not go on from the items before it.
        note_what_it_saw(session, holder)
        session.change(holder, holds=None, lost=True)
    session.change(writer, lost=False)
    _hold(session, writer, timeline)
    for thread in session.active.on(timeline):
        is_own, turn = thread.row is own, thread.state.turn
        is_replaced = is_own or (is_replay if own.fresh else thread.row.rebuilt)
        if turn and is_replaced and not (is_own and session.turn_at[turn.row].unheard):
            turns.presume_dead(session, thread, is_replaced=True)
            threads.release_if_idle(session, thread)
    if (last := _last_turn(session, timeline)) and last.presumed_dead:
        session.change(last, cut_off=True)


def take_out_running_turn(session: Session, writer: WriterRow, turn: TurnRow) -> None:
    """Move a turn to a branch, as it goes on after another thread has begun. Until now it could have been dead."""
    thread = session.thread_at[turn.thread]
    active = session.active.get(thread.name)
    if active and active.state.turn and active.state.turn.row == turn.row and turn.position is not None:
        _go_on_as(session, writer, thread if thread.stands_in else moves.take_out(session, turn))


def note_what_it_saw(session: Session, holder: WriterRow) -> None:
    """Call this before anyone else adds to the holder's timeline."""
    if holder.last_entry is None and holder.holds:
        thread = _rebuilding(session, holder)
        unseen = _unseen_by_replay(thread) if thread else range(0)
        entries = session.timeline(holder.holds).entries
        is_short = unseen and unseen.stop == len(entries)
        seen = entries[unseen.start - 1].row if is_short else moves.last_entry(session, holder.holds)
        session.change(holder, last_entry=seen)
        if thread:
            session.change(thread.row, opening_end=seen)


def give_branch(session: Session, writer: WriterRow) -> ThreadRow:
    """Return the row under which a writer that has lost its timeline goes on, after the last item that it saw."""
    if writer.holds and writer.lost:
        return session.thread_at[writer.writes_as]
    row = branch_after(session, session.thread_at[writer.thread], _last_seen(session, writer))
    _go_on_as(session, writer, row)
    return row


def branch_after(session: Session, thread: ThreadRow, entry_row: int | None) -> ThreadRow:
    """Return a thread's row on a branch that ends with this entry, and that no other server is writing."""
    entry = None if entry_row in (None, NOTHING) else session.entry_at[entry_row or 0]
    if entry is None or entry.position is None:
        return moves.start_branch(session, thread, thread.timeline or MAIN, 0 if entry_row == NOTHING else None)
    is_last = entry.position + 1 == len(session.timeline(entry.timeline).entries)
    if is_last and moves.is_superseded(session, entry.timeline) and not _is_in_use(session, entry.timeline):
        return moves.row_on(session, thread, entry.timeline)
    return moves.start_branch(session, thread, entry.timeline, entry.position + 1)


def _is_in_use(session: Session, timeline: str) -> bool:
    holder = session.holders.get(timeline)
    return holder is not None and session.writers[holder.thread, holder.connection] is holder


def _go_on_as(session: Session, writer: WriterRow, row: ThreadRow) -> None:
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


# What the new writer's model has seen


def note_loaded(session: Session, writer: WriterRow, place: tuple[str, int, int | None]) -> None:
    """Note how far a tap has come in the rollout that its server loads. A late record moves nothing back."""
    if session.head.holes and writer.loaded:
        turn, reached = find_turn(session, session.thread_at[writer.thread], *place[:2]), _loaded_turn(session, writer)
        if turn and reached and (turn.row, place[2] or 0) < (reached.row, writer.loaded[2] or 0):
            return
    if not (session.head.holes and writer.holds and writer.loaded is None):
        session.change(writer, loaded=place)


def _loaded_turn(session: Session, writer: WriterRow) -> TurnRow | None:
    """Find the last turn of the rollout that the writer's server loaded."""
    if writer.loaded is None:
        return None
    turn_id, run, items = writer.loaded
    turn = find_turn(session, session.thread_at[writer.thread], turn_id, run) if turn_id else None
    if turn and items == CUT:
        return None if turn.after is None else session.turn_at[turn.after]
    return turn


def _last_seen(session: Session, writer: WriterRow) -> int | None:
    """Return the last entry that the writer's model saw, if that may not be the last of its timeline."""
    if writer.loaded and (turn := _loaded_turn(session, writer)):
        return moves.end_of_turn(session, turn, None if writer.loaded[2] == CUT else writer.loaded[2])
    opening_end = session.thread_at[writer.thread].opening_end
    return opening_end if writer.loaded and not writer.loaded[0] and opening_end is not None else writer.last_entry


def _drop_unseen(session: Session, writer: WriterRow) -> None:
    """Make the timeline what its writer has seen, if that is known to differ."""
    if writer.loaded is None and writer.last_entry is None:
        return
    timeline, thread = _timeline_of(session, writer), session.thread_at[writer.thread]
    turn, seen = _loaded_turn(session, writer), _last_seen(session, writer)
    items = writer.loaded[2] if writer.loaded else None
    is_from_disk = items is not None
    session.change(writer, loaded=None, last_entry=None)
    if thread.replaced or thread.lacks_past or (turn and (turn.out_of_order or (turn.gone and not is_from_disk))):
        return
    if (
        turn
        and is_from_disk
        and (
            turn.gone
            or (
                session.stand_ins and not moves.follow_rollout(session, timeline, turn, None if items == CUT else items)
            )
        )
    ):
        session.mark_incomplete(timeline, "unknown_cut")
        return
    if seen is not None and _differs(session, thread, seen, timeline):
        if holes := session.head.holes:  # What it seems not to have seen may be in them.
            holes.is_lasting = True
        if not moves.end_with(session, timeline, seen):
            session.mark_incomplete(timeline, "unknown_cut")
        _go_to_the_end(session, thread)


def _differs(session: Session, thread: ThreadRow, entry_row: int, timeline: str, stop: int | None = None) -> bool:
    """Whether a timeline, up to `stop`, does not end with this entry. Unrelated threads do not count."""
    entries = session.timeline(timeline).entries
    if moves.entry_before(session, timeline, len(entries) if stop is None else stop) == entry_row:
        return False
    entry = None if entry_row == NOTHING else session.entry_at[entry_row]
    if entry and (
        entry.timeline != timeline or entry.position is None or (stop is not None and entry.position >= stop)
    ):
        return True
    rest = entries[(entry.position or 0) + 1 if entry else 0 : stop]
    if any(each.turn is not None and session.turn_at[each.turn].out_of_order for each in rest):
        return False
    others = (moves.thread_of(session, each) for each in rest if not each.stated)
    return any(other is None or other.rebuilt or other.provider_id == thread.provider_id for other in others)


def _go_to_the_end(session: Session, row: ThreadRow) -> None:
    thread = threads.use_thread(session, row.name)
    thread.cursor.pass_live(len(thread.timeline.entries) - 1)
    threads.release_if_idle(session, thread)


def _rebuilding(session: Session, writer: WriterRow) -> Thread | None:
    """Return the writer's thread, if it has had a replay and no turn."""
    thread = session.active.get(session.thread_at[writer.writes_as].name)
    return thread if thread and thread.cursor.has_replayed and not has_had_turns(session, thread.row) else None


def _unseen_by_replay(thread: Thread) -> range:
    """Find the positions that a replay stopped short of. After them can come what it has added itself."""
    entries, cursor = thread.timeline.entries, thread.cursor
    stop = len(entries)
    while stop > cursor.last_match + 1 and cursor.holds(entries[stop - 1]) and entries[stop - 1].turn is None:
        stop -= 1
    start = stop
    while start > cursor.last_match + 1 and not cursor.holds(entries[start - 1]):
        start -= 1
    # A served history leaves out reasoning that nothing follows, and a stated item may be ahead of its provider's copy.
    if cursor.last_match < 0 or all(entry.stated or entry.type == "reasoning" for entry in entries[start:stop]):
        return range(0)
    is_ambiguous = any(entry.digest == entries[start - 1].digest for entry in entries[start:stop])
    if is_ambiguous and not all(cursor.holds(entry) or entry.type == "reasoning" for entry in entries[:start]):
        return range(0)  # It may be a replay of the last few turns, which were taken for equal earlier ones.
    return range(start, stop)


def begin_turn(session: Session, writer: WriterRow) -> None:
    """A rebuild is over at its first turn. What it stopped short of goes to a branch."""
    thread = _rebuilding(session, writer) if not writer.lost else None
    if thread and (unseen := _unseen_by_replay(thread)):
        row, timeline, length = thread.row, thread.timeline.name, len(thread.timeline.entries)
        branch = moves.move_away(session, timeline, unseen.start)
        if branch and unseen.stop < length:
            moves.move(session, branch, len(unseen), timeline)
        _go_to_the_end(session, row)
    own = session.thread_at[writer.thread]
    if own.opening_end is None and writer.holds and not has_had_turns(session, own):
        session.change(own, opening_end=moves.last_entry(session, writer.holds))


def hear_turn(session: Session, writer: WriterRow, turn: TurnRow) -> None:
    """Note that a server begins a turn that a rollout has told already. It knows better what came before the turn."""
    if turn.position is None:
        return
    own, timeline = session.thread_at[writer.thread], _timeline_of(session, writer)
    seen, placed = _last_seen(session, writer), _timeline_with(session, turn)
    if seen is None and writer.holds and writer.holds != placed:
        seen = moves.last_entry(session, writer.holds)
    if own.replaced or turn.out_of_order or session.head.holes:
        seen = None
    is_misplaced = seen is not None and _differs(session, own, seen, placed, turn.position)
    if writer.lost or is_outranked(session, writer):
        if placed == timeline:  # It stays only if the timeline's writer has seen it.
            is_misplaced = seen is not None and not _has_seen(session, session.holders.get(timeline), turn)
        if is_misplaced:
            moves.move(session, placed, turn.position, branch_after(session, own, seen).timeline or MAIN)
        if writer.holds:
            del session.holders[writer.holds]
            session.change(writer, holds=None, writes_as=writer.thread)
    elif is_misplaced or placed != timeline:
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


def _has_seen(session: Session, holder: WriterRow | None, turn: TurnRow) -> bool:
    seen = _last_seen(session, holder) if holder else None
    entry = None if seen in (None, NOTHING) else session.entry_at[seen or 0]
    return seen is None or (entry is not None and (entry.position or 0) >= (turn.position or 0))


def go_on_with(session: Session, writer: WriterRow, turn: TurnRow, *, is_live: bool) -> None:
    """Make room for more of a turn that was presumed dead: where it is, or on a branch if it was cut off."""
    thread = session.thread_at[turn.thread]
    timeline = thread.timeline or MAIN
    end = moves.end_of_turn(session, turn, None)
    own = [entry for entry in session.by_turn().entries[turn.row] if entry.position is not None]
    end = own[-1].row if own else end
    if end != moves.last_entry(session, timeline) or (turn.cut_off and not thread.stands_in):
        thread = branch_after(session, session.thread_rows[thread.provider_id], end)
        moves.hand_over(session, turn, timeline := thread.timeline or MAIN, len(session.timeline(timeline).entries))
        session.derive_again()
    session.change(turn, cut_off=False)
    if is_live:
        if thread.stands_in and writer.holds != timeline:
            if writer.holds:
                del session.holders[writer.holds]
            _go_on_as(session, writer, thread)
        turns.revive(session, threads.use_thread(session, thread.name), turn)


def row_for_told_turn(session: Session, writer: WriterRow, after: TurnRow, *, is_backfill: bool) -> ThreadRow:
    """Find the place of a turn that only a rollout tells, from the turn before it there."""
    own, row = session.thread_at[writer.thread], session.thread_at[after.thread]
    timeline = session.timeline(row.timeline or MAIN)
    if after.position is None or own.lacks_past:
        return row
    following = _next_turn(session, after)
    holder = session.holders.get(timeline.name)
    is_rebuilt = holder and holder.thread != own.row and session.thread_at[holder.thread].rebuilt and not row.stands_in
    if following is None and not is_rebuilt:
        if holder and not holder.is_rollout and (is_backfill or holder is not writer):
            note_what_it_saw(session, holder)
        return row
    if following and following.thread == after.thread and following.after != after.row:
        return row  # It fills a hole.
    last, now_ms = timeline.turns[-1], session.output.time_ms or 0
    if is_backfill and not is_rebuilt and last.unheard and now_ms > (last.started_ms or 0):
        # No server is known to write the timeline, so its latest turn decides.
        moves.end_with(session, own.timeline or MAIN, moves.end_of_turn(session, after))
        return own
    return branch_after(session, own, moves.end_of_turn(session, after))


def _next_turn(session: Session, turn: TurnRow) -> TurnRow | None:
    """Find the turn that goes on from this one on its timeline, past those of unrelated threads."""
    entries = session.timeline(session.thread_at[turn.thread].timeline or MAIN).entries
    for position in range(turn.position or 0, len(entries)):
        other = moves.thread_of(session, entry := entries[position])
        if other and entry.turn != turn.row and (other.rebuilt or other.row == turn.thread):
            return session.turn_at[entry.turn or 0]
    return None


def row_to_fork(session: Session, writer: WriterRow) -> ThreadRow:
    """Return a row of the writer's thread whose timeline ends with the last item that the writer saw."""
    row, turn = session.thread_at[writer.writes_as], _loaded_turn(session, writer)
    seen = _last_seen(session, writer)
    if (
        seen is None
        or row.replaced
        or (turn and turn.out_of_order)
        or not _differs(session, row, seen, row.timeline or MAIN)
    ):
        return row
    return branch_after(session, row, seen)


def lost_main(session: Session, connection: str | None) -> WriterRow | None:
    """Find the writer, if any, by which this connection last wrote `main`."""
    own = reversed(session.writers_of.get(connection, ()))
    return next((writer for writer in own if _timeline_of(session, writer) == MAIN), None)
