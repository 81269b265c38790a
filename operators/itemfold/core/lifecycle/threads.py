"""Which timeline a thread belongs to, and when its state is released."""

from zlib import crc32

from msgspec import Struct

from itemfold.core.history import injections
from itemfold.core.history.compactions import undone_by
from itemfold.core.history.open_calls import close_calls
from itemfold.core.history.retractions import start_of, turns_from
from itemfold.core.lifecycle.turns import latest_turn, presume_dead, put_aside_away, release_turn
from itemfold.core.model.active import Thread
from itemfold.core.model.pending import Ask
from itemfold.core.model.rows import ThreadRow
from itemfold.core.model.session import Session
from itemfold.wire.events import MAIN, BranchReason, TimelineStarted

_CUTS = (Ask.REVERT, Ask.ROLLBACK)
_END_WITH_THEIR_THREAD = (Ask.TURN, Ask.INJECTION, Ask.REVERT)


class Opening(Struct, gc=False):
    """What the server says of a thread as it starts, resumes or forks it."""

    provider_id: str
    model: str | None
    spawned_by: str | None
    forked_from: str | None
    role: str | None
    name: str | None


def thread_row(session: Session, provider_id: str) -> ThreadRow:
    known = session.thread_rows.get(provider_id)
    return known or session.add(ThreadRow(len(session.rows), provider_id, opening=True, injected=False))


def use_thread(session: Session, provider_id: str) -> Thread:
    """Return the thread that a message is about. One that nothing has shown to be a branch belongs to `main`."""
    if thread := session.active.get(provider_id):
        return thread
    row = thread_row(session, provider_id)
    if row.timeline is None:
        session.place(row, MAIN)
    return session.activate(row)


def is_placed(session: Session, provider_id: str) -> bool:
    row = session.thread_rows.get(provider_id)
    return row is not None and row.timeline is not None


def timeline_of(session: Session, provider_id: str | None) -> str:
    row = session.thread_rows.get(provider_id) if provider_id else None
    return (row and row.timeline) or MAIN


def timelines_of(session: Session, provider_id: str | None) -> list[str]:
    """List every timeline that a thread may be writing."""
    branches = (row.timeline or MAIN for row in session.stand_ins.get(provider_id or "", ()))
    return list(dict.fromkeys([timeline_of(session, provider_id), *branches]))


def open_thread(session: Session, opening: Opening) -> ThreadRow:
    row = thread_row(session, opening.provider_id)
    session.thread_id(row)
    session.change(row, model=opening.model or row.model)
    return row


def place_thread(session: Session, row: ThreadRow, opening: Opening) -> None:
    if row.timeline is not None:
        return
    if opening.spawned_by:
        parent = session.thread_rows.get(opening.spawned_by)
        start_branch(session, row, "sub_agent", parent, role=opening.role, name=opening.name)
    elif opening.forked_from:
        _start_fork(session, row, session.thread_rows.get(opening.forked_from))
    else:
        session.place(row, MAIN)


def note_loaded(session: Session, row: ThreadRow, connection: str | None, *, is_idle: bool) -> None:
    """Note that a server has loaded the thread. If it is idle, what is still open died with an earlier one."""
    checksum = crc32(connection.encode()) if connection else None
    is_elsewhere = checksum != row.connection and None not in (checksum, row.connection)
    if checksum != row.connection:
        # A server that loads a thread from disk sends no raw items for it.
        session.change(row, source="nowhere" if is_elsewhere else "wire", connection=checksum)
    if not is_idle:
        return
    # A request that outlived its server must not take the reply to another that reuses its id.
    session.pending.forget(_CUTS, lambda thread: thread == row.row)
    if thread := session.active.get(row.name):
        thread.state.revert_before = None
        if is_elsewhere:
            presume_dead(session, thread, is_replaced=False)
        release_turn(session, thread, "thread_ended")
        release_if_idle(session, thread)


def rewind(session: Session, provider_id: str) -> None:
    """Rewind a backfilled thread that the wire now starts, so that what it injects is found again."""
    row = session.thread_rows.get(provider_id)
    if row and row.has_rollout and not row.injected and row.timeline:
        session.change(row, injected=True)
        thread = use_thread(session, provider_id)
        close_calls(session, thread.cursor.calls)
        thread.cursor.start_over()
        release_if_idle(session, thread)


def fork_point(
    session: Session, source: ThreadRow, before_turn: str | None, last_turn: str | None
) -> tuple[int | None, list[str]]:
    """Return how many of its source's items a fork begins with, if that is known, and the compactions that it leaves
    out.
    """
    timeline = session.timeline(source.timeline or MAIN)
    named = before_turn or last_turn
    if named is None:
        return len(timeline.entries), []
    turn = session.turn_rows.get((source.row, named))
    if turn is None or turn.position is None:
        return None, []
    left_out = turns_from(session, timeline, turn)[0 if before_turn else 1 :]
    position = start_of(session, timeline, left_out[0]) if left_out else len(timeline.entries)
    return position, undone_by(timeline, left_out)


def _start_fork(session: Session, row: ThreadRow, source: ThreadRow | None) -> None:
    position, undone = None, list[str]()
    session.change(row, opening=False)
    if source and source.timeline:
        request = session.pending.take_fork_of(source.row)
        position = request.count if request else len(session.timeline(source.timeline).entries)
        if request:
            undone = request.undone_compactions
        session.change(row, total_tokens=source.total_tokens)
    session.change(row, inherits=position is not None)
    start_branch(session, row, "fork", source, position, undone)
    if position is None:
        session.mark_incomplete(session.thread_id(row), "unknown_fork_point")


def start_branch(
    session: Session,
    row: ThreadRow,
    reason: BranchReason,
    parent: ThreadRow | None,
    position: int | None = None,
    undone_compactions: list[str] | None = None,
    *,
    role: str | None = None,
    name: str | None = None,
) -> None:
    """Give a thread a timeline of its own, named by the thread's public id."""
    timeline = session.thread_id(row)
    session.place(row, timeline)
    if parent:
        session.change(
            row,
            parent_timeline=parent.timeline,
            model=row.model or parent.model,
            service_tier=row.service_tier or (None if reason == "fork" else parent.service_tier),
        )
    session.output.rules.append(f"new branch: {reason}")
    started = TimelineStarted(
        timeline=timeline,
        reason=reason,
        parent=row.parent_timeline,
        parent_position=position,
        role=role,
        name=name,
        undone_compactions=undone_compactions or [],
    )
    session.emit("items", started)
    if position and row.parent_timeline:
        last = session.timeline(row.parent_timeline).entries[position - 1 : position]
        session.output.branched += ((timeline, entry) for entry in last)
    if session.head.missing and position is None and reason != "fork":  # Its first records may be among them.
        session.mark_incomplete(timeline, "records_missing")


def branch_if_concurrent(session: Session, provider_id: str) -> None:
    """Give a thread a branch if it runs beside another.

    A thread that starts a turn unannounced, while another's is open, is a sub-agent not yet named.
    """
    row = thread_row(session, provider_id)
    if row.timeline is None and session.active.has_announced_turn():
        start_branch(session, row, "concurrent", None)


def note_replay(session: Session, thread: Thread) -> None:
    """Note that a thread is given a replay.

    A replay into a fresh thread rebuilds its timeline, which ends the threads that it replaces.
    """
    if not thread.row.fresh:
        return
    session.change(thread.row, fresh=False, rebuilt=True)
    name = thread.timeline.name
    session.pending.forget(_CUTS, lambda other: session.thread_at[other].timeline == name)
    for other in session.active.on_or_under(name):
        if other is not thread and not other.row.stands_in and not thread.row.stands_in:
            presume_dead(session, other, is_replaced=True)
            release_thread(session, other)


def note_live_replay(session: Session, thread: Thread) -> None:
    """Note a replay that was seen live. The rollout has the same items, after the same turn."""
    note_replay(session, thread)
    row = latest_turn(thread.row, thread.timeline, lambda turn: turn.position is not None) or thread.row
    for each in (row, session.thread_rows[thread.row.provider_id]) if row is thread.row else (row,):
        if not each.injected:
            session.change(each, injected=True)


def release_if_idle(session: Session, thread: Thread) -> None:
    """Release a thread that has nothing under way.

    Between turns, a thread that has had no replay needs nothing but its row in the index.
    """
    state = thread.state
    busy = state.turn or state.aside or state.revert_before or thread.cursor.has_replayed
    if not busy and not session.is_expecting(thread.row.row):
        _deactivate(session, thread)


def release_thread(session: Session, thread: Thread) -> None:
    release_turn(session, thread, "thread_ended")
    put_aside_away(session, thread)
    injections.end_expectation(session, thread)
    session.pending.forget(_END_WITH_THEIR_THREAD, lambda other: other == thread.row.row)
    thread.cursor.count_replay_as_live()
    _deactivate(session, thread)


def _deactivate(session: Session, thread: Thread) -> None:
    close_calls(session, thread.cursor.calls)
    if thread.row.last_position != thread.cursor.last_live:
        session.change(thread.row, last_position=thread.cursor.last_live)
    session.deactivate(thread)
