"""Which timeline a thread belongs to, and when its state is released."""

from typing import Any

from itemfold.core import injections
from itemfold.core.held import close_calls
from itemfold.core.rows import ThreadRow
from itemfold.core.session import Session, Thread
from itemfold.core.turns import release_turn
from itemfold.wire.events import MAIN, BranchReason, TimelineStarted
from itemfold.wire.messages import MAX_ID_LENGTH, Fork, ThreadOpened


def thread_row(session: Session, provider_id: str) -> ThreadRow:
    return session.thread_rows.get(provider_id) or session.add(ThreadRow(len(session.rows), provider_id))


def use_thread(session: Session, provider_id: str) -> Thread:
    """The thread that a message is about. One that nothing has shown to be a branch belongs to `main`."""
    if thread := session.active.get(provider_id):
        return thread
    row = thread_row(session, provider_id)
    if row.timeline is None:
        row.timeline = MAIN
        session.changed(row)
    return session.activate(row)


def timeline_of(session: Session, provider_id: str | None) -> str:
    row = session.thread_rows.get(provider_id) if provider_id else None
    return (row and row.timeline) or MAIN


def open_thread(session: Session, opened: ThreadOpened) -> None:
    info = opened.thread
    row = thread_row(session, info.id)
    session.thread_id(row)
    row.model = opened.model or info.model or row.model
    session.changed(row)
    if row.timeline is not None:
        return
    if parent := info.parent_thread_id or _spawning_thread(info.source):
        start_branch(session, row, "sub_agent", session.thread_rows.get(parent))
    elif info.forked_from_id:
        _start_fork(session, row, session.thread_rows.get(info.forked_from_id))
    else:
        row.timeline = MAIN


def reopen_thread(session: Session, opened: ThreadOpened, result: dict[str, Any]) -> None:
    """The reply to starting, forking or resuming a thread. If it is idle, a turn still open died with its server."""
    open_thread(session, opened)
    thread = session.active.get(opened.thread.id)
    if thread and result["thread"].get("status") == {"type": "idle"}:
        release_turn(session, thread, "thread_ended")
        release_if_idle(session, thread)


def _spawning_thread(source: Any) -> str | None:
    match source:
        case {"subAgent": {"thread_spawn": {"parent_thread_id": str(parent)}}} if len(parent) <= MAX_ID_LENGTH:
            return parent
    return None


def fork_point(session: Session, source: ThreadRow, fork: Fork) -> int | None:
    """How many of its source's items a fork begins with, or None if the turn that it names is not known."""
    timeline = session.timeline(source.timeline or MAIN)
    named = fork.before_turn_id or fork.last_turn_id
    if named is None:
        return len(timeline.entries)
    turn = session.turn_rows.get((source.row, named))
    if turn is None or turn.position is None or fork.before_turn_id:
        return turn.position if turn else None
    later = (other.position for other in timeline.turns if other.row > turn.row and other.position is not None)
    return next(later, len(timeline.entries))


def _start_fork(session: Session, row: ThreadRow, source: ThreadRow | None) -> None:
    position = None
    if source and source.timeline:
        requests = session.head.requests
        request = next((r for r in requests if r.method == "thread/fork" and r.thread == source.row), None)
        position = request.count if request else len(session.timeline(source.timeline).entries)
        if request:
            requests.remove(request)
        row.model, row.total_tokens = row.model or source.model, source.total_tokens
    start_branch(session, row, "fork", source, position)
    if position is None:
        session.mark_incomplete(session.thread_id(row), "unknown_fork_point")


def start_branch(
    session: Session, row: ThreadRow, reason: BranchReason, parent: ThreadRow | None, position: int | None = None
) -> None:
    """Give a thread a timeline of its own, named by the thread's public id."""
    row.timeline = session.thread_id(row)
    row.parent_timeline = parent.timeline if parent else None
    session.changed(row)
    session.output.rules.append(f"new branch: {reason}")
    started = TimelineStarted(
        timeline=row.timeline, reason=reason, parent=row.parent_timeline, parent_position=position
    )
    session.emit("items", started)


def branch_if_concurrent(session: Session, provider_id: str) -> None:
    """A thread that starts a turn unannounced, while another's is open, is a sub-agent not yet named."""
    row = thread_row(session, provider_id)
    if row.timeline is None and any(state.turn and state.turn.announced for state in session.head.threads.values()):
        start_branch(session, row, "concurrent", None)


def note_replay(session: Session, thread: Thread) -> None:
    """A replay into a fresh thread rebuilds its timeline, which ends the threads that it replaces."""
    if not thread.row.fresh:
        return
    thread.row.fresh = False
    session.changed(thread.row)
    name = thread.timeline.name
    for other in list(session.active.values()):
        if other is not thread and name in (other.row.timeline, other.row.parent_timeline or MAIN):
            release_thread(session, other)


def release_if_idle(session: Session, thread: Thread) -> None:
    """Between turns, a thread that has had no replay needs nothing but its row in the index."""
    state = thread.state
    reverting = state.revert_before or state.reverted_early
    busy = state.turn or reverting or thread.replay.bits.values or injections.is_expecting(session, thread)
    if not busy:
        _deactivate(session, thread)


def release_thread(session: Session, thread: Thread) -> None:
    release_turn(session, thread, "thread_ended")
    injections.end_expectation(session, thread)
    requests = session.head.requests
    requests[:] = [request for request in requests if request.thread != thread.row.row]
    _deactivate(session, thread)


def _deactivate(session: Session, thread: Thread) -> None:
    close_calls(session, thread.state.place.calls)
    if thread.row.last_position != thread.state.place.last_live:
        thread.row.last_position = thread.state.place.last_live
        session.changed(thread.row)
    session.deactivate(thread)
