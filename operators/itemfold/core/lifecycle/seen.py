"""What a writer's model has seen, from the rollout that it loaded, its replay or its own turns."""

from itemfold.core.history.matching import common_start
from itemfold.core.item.incoming import IncomingItem
from itemfold.core.lifecycle import moves
from itemfold.core.lifecycle.writers import has_had_turns, has_standing_turns, loaded_turn, timeline_of, with_stand_ins
from itemfold.core.model.active import Thread
from itemfold.core.model.rows import CUT, NOTHING, ItemRow, ThreadRow, TurnRow, WriterRow
from itemfold.core.model.session import Session
from itemfold.core.model.timeline import by_content
from itemfold.wire.events import MAIN


def last_seen(session: Session, writer: WriterRow) -> int | None:
    """Return the last entry that the writer's model saw, if that may not be the last of its timeline."""
    if writer.loaded and (turn := loaded_turn(session, writer)):
        return moves.end_of_turn(session, turn, None if writer.loaded[2] == CUT else writer.loaded[2])
    if writer.loaded and not writer.loaded[0]:  # Its rollout ends before the first turn.
        thread, writers = session.thread_at[writer.thread], session.writers_of[writer.thread]
        if thread.opening_end is not None:
            return thread.opening_end
        first = next((each for each in writers if each.is_rollout), writers[0])
        if first.lost and first.holds and not has_standing_turns(session, thread):
            return moves.last_entry(session, first.holds)
    return _end_of_own_turn(session, writer)


def _end_of_own_turn(session: Session, writer: WriterRow) -> int | None:
    """Return the writer's last entry, or a later one of its own last turn that a rollout has told since."""
    if (seen := writer.last_entry) is None or not writer.lost:
        return seen
    own = (turn.row for turn in session.turn_rows.values() if turn.writer == writer.row and not turn.rollout_only)
    if (last := max(own, default=None)) is None:
        return seen
    return max([seen, *(entry.row for entry in session.by_turn().standing(last))])


def take_late_echo(session: Session, writer: WriterRow, copy: IncomingItem) -> ItemRow | None:
    """Find the item that an echo repeats, if the timeline was lost or went on before its writer's rebuild was over."""
    own = session.thread_at[writer.writes_as]
    if not writer.lost:
        if not writer.has_injected or session.is_expecting(own.row) or not _is_behind_its_rollout(session, writer):
            return None
        return session.timeline(timeline_of(session, writer)).latest(by_content, (copy.digest, copy.call_id))
    seen = own.origin if writer.holds else writer.last_entry
    if seen is None or seen == NOTHING or (writer.holds and session.is_expecting(own.row)):
        return None
    if not writer.has_injected and has_had_turns(session, own):
        return None
    last = session.entry_at[seen]
    timeline, end = session.timeline(last.timeline), (last.position or 0) + 1
    positions = timeline.positions(by_content, (copy.digest, copy.call_id))
    if end in positions and not (writer.holds or writer.has_injected):
        session.change(writer, last_entry=timeline.entries[end].row)
        return timeline.entries[end]
    if positions and positions[0] < end:
        return timeline.entries[positions[0]]
    original = session.timeline(timeline_of(session, writer)).latest(by_content, (copy.digest, copy.call_id))
    return original if writer.has_injected else None


def late_rebuild(session: Session, writer: WriterRow, copies: list[IncomingItem]) -> dict[int, ItemRow]:
    """Find the items, by index, that a thread's first injection repeats because a copy of its rollout came first."""
    thread = session.thread_at[writer.thread]
    if writer.has_injected or thread.injected or session.writers_of[thread.row][0] is not writer:
        return {}
    if not any(row.rebuilt and row.has_rollout for row in with_stand_ins(session, thread)):
        return {}
    if has_had_turns(session, thread):
        seen = thread.opening_end if _is_behind_its_rollout(session, writer) else None
    elif (seen := writer.last_entry) is None and (active := rebuilding(session, writer)):
        return common_start(filter(active.cursor.holds, active.timeline.entries), copies)
    if seen is None or seen == NOTHING:
        return {}
    last = session.entry_at[seen]
    parts = moves.ancestry(session, last.timeline, (last.position or 0) + 1)
    return common_start((entry for part, length in parts for entry in part.entries[:length]), copies)


def extend_rebuild(session: Session, thread: ThreadRow, copy: IncomingItem) -> None:
    """Let a replay that stopped short reach an item which a restore has given its thread from the history."""
    active = rebuilding(session, session.writers_of[thread.row][0]) if session.writers_of.get(thread.row) else None
    if active and (entry := active.cursor.find(by_content, (copy.digest, copy.call_id), anywhere=False)):
        active.cursor.match(entry)


def after_dead_turn(session: Session, writer: WriterRow, copies: list[IncomingItem]) -> dict[int, ItemRow]:
    """Find the items, by index, that an injection repeats because a backfill took them for the end of a killed turn.

    The rollouts of Codex 0.133 do not show where such a turn ends. The server that loaded the file does.
    """
    turn, loaded = loaded_turn(session, writer), writer.loaded
    if not (turn and turn.presumed_dead and loaded) or (items := loaded[2]) in (None, CUT):
        return {}
    if writer.lost or not session.thread_at[writer.thread].is_ahead:
        return {}
    later = (entry for entry in session.by_turn().standing(turn.row) if entry.rollout_only)
    told = common_start((entry for entry in later if (entry.step or 0) >= (items or 0)), copies)
    if told:
        session.change(writer, loaded=(*loaded[:2], (told[len(told) - 1].step or 0) + 1))
    return told


def _is_behind_its_rollout(session: Session, writer: WriterRow) -> bool:
    """Whether a rollout has told turns of the writer's thread, though the writer's own records have begun none."""
    thread = session.thread_at[writer.thread]
    turns = (turn for row in with_stand_ins(session, thread) for turn in session.timeline(row.timeline or MAIN).turns)
    return has_had_turns(session, thread) and not any(t.writer == writer.row and not t.rollout_only for t in turns)


def note_what_it_saw(session: Session, holder: WriterRow) -> None:
    """Note the last item that a timeline's writer has seen.

    Call this before anyone else adds to the holder's timeline.
    """
    if holder.last_entry is None and holder.holds:
        thread = rebuilding(session, holder)
        unseen = unseen_by_replay(thread) if thread else range(0)
        entries = session.timeline(holder.holds).entries
        is_short = unseen and unseen.stop == len(entries)
        seen = entries[unseen.start - 1].row if is_short else moves.last_entry(session, holder.holds)
        session.change(holder, last_entry=seen)
        if thread:
            session.change(thread.row, opening_end=seen)


def has_seen(session: Session, holder: WriterRow | None, turn: TurnRow) -> bool:
    seen = last_seen(session, holder) if holder else None
    entry = moves.entry_of(session, seen)
    return seen is None or (entry is not None and (entry.position or 0) >= (turn.position or 0))


def differs(session: Session, thread: ThreadRow, entry_row: int, timeline: str, stop: int | None = None) -> bool:
    """Whether a timeline, up to `stop`, does not end with this entry. Unrelated threads do not count."""
    entries = session.timeline(timeline).entries
    if moves.entry_before(session, timeline, len(entries) if stop is None else stop) == entry_row:
        return False
    entry = moves.entry_of(session, entry_row)
    if entry and (
        entry.timeline != timeline or entry.position is None or (stop is not None and entry.position >= stop)
    ):
        return True
    rest = entries[(entry.position or 0) + 1 if entry else 0 : stop]
    if any(each.turn is not None and session.turn_at[each.turn].out_of_order for each in rest):
        return False
    others = (moves.thread_of(session, each) for each in rest if not each.harness_supplied)
    return any(other is None or are_related(session, thread, other) for other in others)


def before_late_injections(
    session: Session, writer: WriterRow, seen: int | None, turn: TurnRow | None, items: int
) -> int | None:
    """Take from the end of a writer's history what another server was given after the writer had loaded its rollout.

    That rollout ends after so many `items` of the turn, or of the thread's opening.
    """
    timeline = session.timeline(timeline_of(session, writer))
    last = moves.entry_of(session, seen)
    if seen is not None and (last is None or last.timeline != timeline.name or last.position is None):
        return seen

    def is_late(entry: ItemRow) -> bool:
        if entry.row < writer.row or entry.turn is not None or entry.harness_supplied:
            return False
        if entry.step is None:  # An item that follows nothing is from a snapshot, which no server was given.
            return (entry.follows, entry.pause) != (None, None)
        return entry.step >= items and (turn is None or entry.pause in (None, turn.row))

    stop = end = (last.position or 0) + 1 if last else len(timeline.entries)
    while stop and is_late(timeline.entries[stop - 1]):
        stop -= 1
    return seen if stop == end else moves.entry_before(session, timeline.name, stop)


def is_compacted_after(session: Session, thread: ThreadRow, turn_row: int) -> bool:
    """Whether the thread was compacted after this turn. A turn that only compacts has no item to show it by."""
    turns = (session.turn_at[link.turn] for link in session.timeline(thread.timeline or MAIN).compactions[-1:])
    return any(turn.row > turn_row and turn.thread == thread.row and not turn.gone for turn in turns)


def are_related(session: Session, thread: ThreadRow, other: ThreadRow) -> bool:
    """Whether the other thread is the same one, a rebuild, or one that this thread was rebuilt after."""
    is_source = thread.rebuilt and session.thread_rows[other.provider_id].row < thread.row
    return other.provider_id == thread.provider_id or other.rebuilt or is_source


def rebuilding(session: Session, writer: WriterRow) -> Thread | None:
    """Return the writer's thread, if it has had a replay and no turn."""
    thread = session.active.get(session.thread_at[writer.writes_as].name)
    return thread if thread and thread.cursor.has_replayed and not has_had_turns(session, thread.row) else None


def unseen_by_replay(thread: Thread) -> range:
    """Find the positions that a replay stopped short of. After them can come what it has added itself."""
    entries, cursor = thread.timeline.entries, thread.cursor
    stop = len(entries)
    while stop > cursor.last_match + 1 and cursor.holds(entries[stop - 1]) and entries[stop - 1].turn is None:
        stop -= 1
    start = stop
    while start > cursor.last_match + 1 and not cursor.holds(entries[start - 1]):
        start -= 1
    # A served history leaves out reasoning that nothing follows, and a stated item may be ahead of its provider's copy.
    if cursor.last_match < 0 or all(
        entry.harness_supplied or entry.type == "reasoning" for entry in entries[start:stop]
    ):
        return range(0)
    is_ambiguous = any(entry.digest == entries[start - 1].digest for entry in entries[start:stop])
    if is_ambiguous and not all(cursor.holds(entry) or entry.type == "reasoning" for entry in entries[:start]):
        return range(0)  # It may be a replay of the last few turns, which were taken for equal earlier ones.
    return range(start, stop)
