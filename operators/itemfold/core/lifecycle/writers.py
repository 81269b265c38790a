"""Writers: which server holds which thread, and which of two opened it later."""

from collections.abc import Callable

from itemfold.core.lifecycle import moves, turns
from itemfold.core.model.rows import CUT, ThreadRow, TurnRow, WriterRow
from itemfold.core.model.session import Session
from itemfold.wire.events import MAIN
from itemfold.wire.positions import BACKFILL_CONNECTION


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


def lost_main(session: Session, connection: str | None) -> WriterRow | None:
    """Find the writer, if any, by which this connection last wrote `main`."""
    own = reversed(session.writers_of.get(connection, ()))
    return next((writer for writer in own if timeline_of(session, writer) == MAIN), None)


def use_settings_of(session: Session, writer: WriterRow) -> None:
    """Give the thread this writer's settings. Two servers can have one thread under different models."""
    row = session.thread_at[writer.thread]
    if row.writer == writer.row or writer.writes_as != row.row:
        return
    if row.writer is not None:
        settings = row.model, row.service_tier, row.tier_for_next_turn, row.source, row.total_tokens
        session.change(session.writer_at[row.writer], settings=settings)
    names = ("model", "service_tier", "tier_for_next_turn", "source", "total_tokens")
    session.change(row, writer=writer.row, **dict(zip(names, writer.settings or (), strict=False)))


def timeline_of(session: Session, writer: WriterRow) -> str:
    return session.thread_at[writer.thread].timeline or MAIN


def is_outranked(session: Session, writer: WriterRow) -> bool:
    """Whether the timeline's writer opened its thread later. Records can come late, so clocks decide where they can."""
    holder = session.holders.get(timeline_of(session, writer))
    if holder is None or holder is writer or (holder.is_rollout and holder.thread == writer.thread):
        return False
    loaded = loaded_turn(session, writer)
    if writer.rank > holder.rank and loaded and loaded.writer == holder.row:
        return False  # It has seen what the holder wrote, whatever their clocks say.
    for own, other in ((writer.opened_ms, holder.opened_ms), (writer.server_ms, holder.server_ms)):
        if own is not None and other is not None and own != other:
            return own < other
    return writer.rank < holder.rank


def is_running_a_turn(session: Session, writer: WriterRow) -> bool:
    """Whether the writer's thread has an open turn that was seen live."""
    thread = session.active.get(session.thread_at[writer.writes_as].name)
    return bool(thread and (turn := thread.state.turn) and not session.turn_at[turn.row].rollout_only)


def note_loaded(session: Session, writer: WriterRow, place: tuple[str, int, int | None]) -> None:
    """Note how far a tap has come in the rollout that its server loads. A late record moves nothing back."""
    if session.head.missing and writer.loaded:
        turn, reached = find_turn(session, session.thread_at[writer.thread], *place[:2]), loaded_turn(session, writer)
        if turn and reached and (turn.row, place[2] or 0) < (reached.row, writer.loaded[2] or 0):
            return
    if not (session.head.missing and writer.holds and writer.loaded is None):
        session.change(writer, loaded=place)


def is_from_disk(writer: WriterRow) -> bool:
    """Whether all that the writer's model has seen is in the rollout that its server loaded."""
    return writer.loaded is not None and writer.loaded[2] is not None


def loaded_turn(session: Session, writer: WriterRow) -> TurnRow | None:
    """Find the last turn of the rollout that the writer's server loaded."""
    if writer.loaded is None:
        return None
    turn_id, run, items = writer.loaded
    turn = find_turn(session, session.thread_at[writer.thread], turn_id, run) if turn_id else None
    if turn and items == CUT:
        return None if turn.after is None else session.turn_at[turn.after]
    return turn


def find_turn(session: Session, thread: ThreadRow, provider_id: str, run: int | None = None) -> TurnRow | None:
    """Find a turn that has begun, on whichever timeline it is. This row of its thread is tried first."""
    others = session.stand_ins.get(thread.provider_id)
    for row in (thread, session.thread_rows[thread.provider_id], *others) if others else (thread,):
        if run is None:
            turn = session.turn_rows.get((row.row, provider_id))
        else:
            turn = session.by_turn().runs[row.row, provider_id].get(run)
        if turn and (_has_begun(turn) or turn.rollout_items):
            return turn
    return None


def _has_begun(turn: TurnRow) -> bool:
    return turn.position is not None or turn.completed or turn.gone


def with_stand_ins(session: Session, thread: ThreadRow) -> tuple[ThreadRow, ...]:
    return thread, *session.stand_ins.get(thread.provider_id, ())


def has_standing_turns(session: Session, thread: ThreadRow) -> bool:
    return _has_turn(session, thread, lambda turn: turn.position is not None)


def has_had_turns(session: Session, thread: ThreadRow) -> bool:
    return _has_turn(session, thread, _has_begun)


def _has_turn(session: Session, thread: ThreadRow, wanted: Callable[[TurnRow], bool]) -> bool:
    rows = with_stand_ins(session, thread)
    return any(turns.latest_turn(row, session.timeline(row.timeline or MAIN), wanted) for row in rows)
