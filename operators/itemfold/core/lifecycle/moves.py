"""Making a timeline what one model saw, by moving items between it and its superseded branches.

The operator keeps no item's text, so it cannot emit one again. Consumers move what they have, a tail at a time. Each
move derives the session again, so whoever calls these gets its threads and timelines afterwards.
"""

from itertools import pairwise, takewhile

from itemfold.core.history.compactions import undone_by
from itemfold.core.history.open_calls import close_calls
from itemfold.core.lifecycle import threads, turns
from itemfold.core.model.rows import NOTHING, ItemRow, ThreadRow, TurnRow
from itemfold.core.model.session import Session
from itemfold.core.model.timeline import Timeline
from itemfold.wire.events import MAIN, ItemsRetracted, TimelineFilled


def start_branch(
    session: Session, thread: ThreadRow, parent: str, position: int | None, seen_turn: int | None = None
) -> ThreadRow:
    """Begin a superseded branch with so many of a timeline's items, and return the thread's row on it."""
    timeline, row = session.timeline(parent), _new_stand_in(session, thread)
    session.change(row, origin=entry_before(session, parent, position or 0), parent_timeline=parent)
    undone = undone_by(timeline, _turns_from(session, parent, position or 0, seen_turn))
    threads.start_branch(session, row, "superseded", None, position, undone)
    session.output.counts["superseded_branches",] += 1
    if position is None:
        session.mark_incomplete(session.thread_id(row), "unknown_fork_point")
    return row


def start_fork(session: Session, fork: ThreadRow, position: int) -> list[TurnRow]:
    """Begin the branch of a fork whose source is not known with so many of `main`'s items. Return the later turns."""
    later = _turns_from(session, MAIN, position)
    session.change(fork, parent_timeline=MAIN, inherits=position > 0)
    threads.start_branch(session, fork, "fork", None, position, undone_by(session.timeline(MAIN), later))
    return later


def row_on(session: Session, thread: ThreadRow, timeline: str) -> ThreadRow:
    """Return the row that a thread has for its turns on this timeline."""
    rows = [session.thread_rows[thread.provider_id], *session.stand_ins.get(thread.provider_id, ())]
    if row := next((row for row in rows if row.timeline == timeline), None):
        return row
    session.place(row := _new_stand_in(session, thread), timeline)
    return row


def _new_stand_in(session: Session, thread: ThreadRow) -> ThreadRow:
    kept = (
        "model",
        "service_tier",
        "tier_for_next_turn",
        "total_tokens",
        "source",
        "has_rollout",
        "connection",
        "rebuilt",
    )
    own = {name: getattr(thread, name) for name in kept}
    return session.add(
        ThreadRow(len(session.rows), thread.provider_id, fresh=False, injected=False, stands_in=True, **own)
    )


def is_superseded(session: Session, timeline: str) -> bool:
    return _founder(session, timeline) is not None


def _founder(session: Session, timeline: str) -> ThreadRow | None:
    return next((row for rows in session.stand_ins.values() for row in rows if row.public_id == timeline), None)


def entry_of(session: Session, row: int | None) -> ItemRow | None:
    return None if row is None or row == NOTHING else session.entry_at[row]


def entry_before(session: Session, timeline: str, position: int) -> int:
    if position:
        return session.timeline(timeline).entries[position - 1].row
    founder = _founder(session, timeline)
    return founder.origin if founder and founder.origin is not None else NOTHING


def last_entry(session: Session, timeline: str) -> int:
    return entry_before(session, timeline, len(session.timeline(timeline).entries))


def ancestry(session: Session, timeline: str, length: int) -> list[tuple[Timeline, int]]:
    """List the timelines that have the history up to this place, oldest first, each with how much it has of that."""
    parts = [(session.timeline(timeline), length)]
    while len(parts) <= len(session.timelines) and (row := entry_before(session, parts[-1][0].name, 0)) != NOTHING:
        if (origin := session.entry_at[row]).position is None:
            break
        parts.append((session.timeline(origin.timeline), origin.position + 1))
    return parts[::-1]


def _turns_from(session: Session, timeline: str, position: int, seen_turn: int | None = None) -> list[TurnRow]:
    """List the turns that begin here or later. Leave out those with no items, up to the row `seen_turn`."""
    found = [
        turn for turn in session.timeline(timeline).turns if turn.position is not None and turn.position >= position
    ]
    if seen_turn is not None:
        here = (turn for turn in found if turn.position == position and turn.row <= seen_turn)
        staying = {turn.row for turn in here if not session.by_turn().standing(turn.row)}
        found = [turn for turn in found if turn.row not in staying]
    return sorted(found, key=lambda turn: turn.position or 0)


def move_away(session: Session, timeline: str, position: int, seen_turn: int | None = None) -> str | None:
    """Move a timeline's tail, if it has one, to a new branch, and return that. Turns up to `seen_turn` stay."""
    entries, moved = session.timeline(timeline).entries, _turns_from(session, timeline, position, seen_turn)
    if position >= len(entries) and not (seen_turn is not None and undone_by(session.timeline(timeline), moved)):
        return None
    named = (turn.thread for turn in reversed(moved))
    thread = next(named, entries[-1].thread if entries else None)
    if thread is None:
        thread = next(row.row for row in reversed(session.thread_rows.values()) if row.timeline == timeline)
    branch = session.thread_id(start_branch(session, session.thread_at[thread], timeline, position, seen_turn))
    move(session, timeline, position, branch, moved)
    return branch


def take_out(session: Session, turn: TurnRow) -> ThreadRow:
    """Move one turn from the middle of its timeline to a new branch, and return its thread's row there."""
    thread, start = session.thread_at[turn.thread], turn.position or 0
    timeline = thread.timeline or MAIN
    entries, row = session.timeline(timeline).entries, start_branch(session, thread, timeline, start)
    count = sum(1 for _ in takewhile(lambda entry: entry.turn == turn.row, entries[start:]))
    later = [other for other in _turns_from(session, timeline, start) if other.row > turn.row]
    if count == 0 or start + count == len(entries):
        move(session, timeline, start if count else len(entries), session.thread_id(row), [turn])
        for other in later if count else ():
            session.change(other, position=start)
    else:
        move(session, timeline, start, session.thread_id(row), [turn, *later])
        move(session, session.thread_id(row), count, timeline, later)
    return row


def move(session: Session, source: str, position: int, target: str, moved: list[TurnRow] | None = None) -> None:
    """Move a timeline's items from this position on to the end of another, with their turns or the `moved` ones."""
    timeline, start = session.timeline(source), len(session.timeline(target).entries)
    is_whole_tail, shift = moved is None, start - position
    moved = _turns_from(session, source, position) if moved is None else moved
    _let_go(session, source, ends_turns=is_whole_tail and not is_superseded(session, target), position=position)
    rows = {turn.row for turn in moved}
    for entry in timeline.entries[position:]:
        session.change(entry, timeline=target, position=(entry.position or 0) + shift)
    for summary in (each for equal in timeline.summaries.values() for each in equal if each.turn in rows):
        session.change(summary, timeline=target, stands_for=summary.stands_for and summary.stands_for + shift)
    for turn in moved:
        begun = (entry.position for entry in session.by_turn().entries[turn.row] if entry.timeline == target)
        hand_over(
            session,
            turn,
            target,
            min([max((turn.position or 0) + shift, start), *(at for at in begun if at is not None)]),
        )
    event = ItemsRetracted(
        timeline=source,
        position=position,
        reason="superseded",
        undone_compactions=undone_by(timeline, moved),
        turn_ids=[turn.public_id for turn in moved if turn.public_id],
        moved_to=target,
        moved_position=start,
    )
    session.emit("items", event)
    session.output.rules.append("moved what the timeline's writer has not seen")
    if (holder := session.holders.get(source)) and holder.settled is not None:
        session.change(holder, settled=None)
    session.output.audit_from = 0
    session.derive_again()
    carry_marks(session, moved, source, target)


def carry_marks(session: Session, moved: list[TurnRow], source: str, target: str) -> None:
    """Let the reasons for which turns made their timeline incomplete go with them to another."""
    if any(turn.out_of_order for turn in moved):
        session.mark_incomplete(target, "out_of_order")
    if any(turn.gap for turn in moved):
        session.mark_incomplete(target, "missing_raw_items")
        if not any(turn.gap and not turn.gone for turn in session.timeline(source).turns):
            session.emit("items", TimelineFilled(timeline=source, reason="missing_raw_items"))


def _let_go(session: Session, timeline: str, *, position: int, ends_turns: bool) -> None:
    """Release the threads and the writer of a timeline whose tail is about to move.

    Whoever writes a branch that loses its tail goes on from its last item, wherever that is then.
    """
    if (holder := session.holders.get(timeline)) and holder.lost:
        seen = last_entry(session, timeline) if holder.last_entry is None else holder.last_entry
        session.change(holder, holds=None, last_entry=seen, writes_as=holder.thread)
        del session.holders[timeline]
    for thread in session.active.on(timeline):
        if ends_turns and (running := thread.state.turn):
            turns.presume_dead(session, thread, is_replaced=True)
            session.change(session.turn_at[running.row], cut_off=True)
        turns.put_aside_away(session, thread)
        thread.cursor.stay_within(position)
        close_calls(session, thread.cursor.calls)


def hand_over(session: Session, turn: TurnRow, timeline: str, position: int) -> None:
    """Make a turn part of another timeline. If it is running, it runs on there."""
    old = session.thread_at[turn.thread]
    new, thread = row_on(session, old, timeline), session.active.get(old.name)
    if thread and thread.state.aside and thread.state.aside.row == turn.row:
        turns.put_aside_away(session, thread)
    session.change(turn, thread=new.row, position=position)
    if thread and (running := thread.state.turn) and running.row == turn.row:
        session.active.set_turn(thread, None)
        threads.release_if_idle(session, thread)
        heir = threads.use_thread(session, new.name)
        turns.release_turn(session, heir, "turn_ended")
        session.active.set_turn(heir, running)


def end_with(session: Session, timeline: str, entry_row: int, seen_turn: int | None = None) -> bool:
    """Make a timeline the history that leads up to this entry. Return False if that is no longer known."""
    path: list[ItemRow] = []
    entry = entry_of(session, entry_row)
    while entry and entry.timeline != timeline:
        if entry.position is None or not is_superseded(session, entry.timeline) or len(path) > len(session.rows):
            return False
        path.append(entry)
        before = entry_before(session, entry.timeline, 0)
        entry = entry_of(session, before)
    if entry and entry.position is None:
        return False
    move_away(session, timeline, (entry.position or 0) + 1 if entry else 0, seen_turn)
    for last in reversed(path):
        move_away(session, last.timeline, (last.position or 0) + 1, seen_turn)
        move(session, last.timeline, 0, timeline)
    return True


def follow_rollout(session: Session, timeline: str, last: TurnRow, items: int | None, settled: int | None) -> bool:
    """Put the turns up to this one in the order of their rollout, which two servers may have written by turns.

    Those up to the turn `settled` are in that order already.
    """
    chain, seen = [last], {last.row}
    while chain[-1].row != settled and (before := chain[-1].after) is not None and before not in seen:
        chain.append(session.turn_at[before])
        seen.add(before)
    if any(turn.gone for turn in chain):
        return False
    counts = [items, *(turn.after_items for turn in chain)]
    parts = [_entries_of(session, turn, items) for turn, items in zip(chain, counts, strict=False)]
    for earlier, later in pairwise(entry for part in reversed(parts) for entry in part):
        if not _follows(session, later, earlier):
            if not end_with(session, timeline, with_its_pause(session, earlier)) or later.timeline == timeline:
                return False
            move(session, later.timeline, later.position or 0, timeline)
    return True


def _entries_of(session: Session, turn: TurnRow, items: int | None) -> list[ItemRow]:
    by_turn = session.by_turn()
    if items is not None and items > turn.rollout_items:  # No rollout has come that far, so its items have no steps.
        items = None
    own = (entry for entry in (*by_turn.entries[turn.row], *by_turn.pauses[turn.row]) if entry.position is not None)
    return [entry for entry in own if items is None or (entry.step is not None and entry.step < items)]


def _follows(session: Session, entry: ItemRow, earlier: ItemRow) -> bool:
    """Whether nothing but injected items, or those of threads that only share the session, come between the two."""
    own = thread_of(session, entry) or thread_of(session, earlier)
    while (before := entry_before(session, entry.timeline, entry.position or 0)) not in (NOTHING, earlier.row):
        thread = thread_of(session, entry := session.entry_at[before])
        if entry.position is None or (thread and own and (thread.rebuilt or thread.provider_id == own.provider_id)):
            return False
    return before == earlier.row


def thread_of(session: Session, entry: ItemRow) -> ThreadRow | None:
    return None if entry.turn is None else session.thread_at[session.turn_at[entry.turn].thread]


def with_its_pause(session: Session, entry: ItemRow) -> int:
    """Return the last of the entries that follow this one outside any turn, or else this one."""
    return _end_of_pause(session, entry.timeline, (entry.position or 0) + 1, (None, entry.turn, entry.pause))


def _end_of_pause(session: Session, timeline: str, position: int, own: tuple[int | None, ...]) -> int:
    entries = session.timeline(timeline).entries
    while position < len(entries) and entries[position].turn is None and entries[position].pause in own:
        position += 1
    return entry_before(session, timeline, position)


def end_of_turn(session: Session, turn: TurnRow, items: int | None = None) -> int:
    """Return the last entry of a turn and the pause after it, or of their first so many items in the rollout."""
    own = _entries_of(session, turn, items)
    if not own:
        timeline = session.thread_at[turn.thread].timeline or MAIN
        return _end_of_pause(session, timeline, turn.position or 0, () if items == 0 else (None, turn.thread))
    has_more = items is None or (own[-1].step or 0) + 1 < items
    return with_its_pause(session, own[-1]) if has_more else own[-1].row
