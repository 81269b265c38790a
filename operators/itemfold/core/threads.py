"""Which timeline a thread belongs to, and when its state is released."""

from typing import Any
from zlib import crc32

from itemfold.core import injections
from itemfold.core.compactions import undone_by
from itemfold.core.held import close_calls
from itemfold.core.retractions import start_of, turns_from
from itemfold.core.rows import ThreadRow
from itemfold.core.session import Session, Thread
from itemfold.core.turns import put_aside_away, release_turn
from itemfold.wire.events import MAIN, BranchReason, TimelineStarted
from itemfold.wire.messages import MAX_ID_LENGTH, Fork, ThreadOpened

_CUTS = ("thread/revert", "thread/rollback")
_OUTLIVE_THEIR_THREAD = ("thread/fork", "thread/rollback")


def thread_row(session: Session, provider_id: str) -> ThreadRow:
    known = session.thread_rows.get(provider_id)
    return known or session.add(ThreadRow(len(session.rows), provider_id, opening=True, injected=False))


def use_thread(session: Session, provider_id: str) -> Thread:
    """The thread that a message is about. One that nothing has shown to be a branch belongs to `main`."""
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


def open_thread(session: Session, opened: ThreadOpened) -> None:
    info = opened.thread
    row = thread_row(session, info.id)
    session.thread_id(row)
    row.model = opened.model or info.model or row.model
    if opened.model:
        row.service_tier = opened.service_tier
    session.changed(row)
    if row.timeline is not None:
        return
    if parent := info.parent_thread_id or _spawning_thread(info.source):
        source = session.thread_rows.get(parent)
        start_branch(session, row, "sub_agent", source, role=info.agent_role, name=info.agent_nickname)
    elif info.forked_from_id:
        _start_fork(session, row, session.thread_rows.get(info.forked_from_id))
    else:
        session.place(row, MAIN)


def reopen_thread(session: Session, opened: ThreadOpened, result: dict[str, Any], connection: str | None) -> None:
    """The reply to starting, forking or resuming a thread. If it is idle, what is still open died with its server."""
    open_thread(session, opened)
    row, checksum = session.thread_rows[opened.thread.id], crc32(connection.encode()) if connection else None
    if checksum != row.connection:
        # A server that loads a thread from disk sends no raw items for it.
        row.source, row.connection = "wire" if None in (checksum, row.connection) else "nowhere", checksum
    if result["thread"].get("status") != {"type": "idle"}:
        return
    _forget_cuts(session, {row.row})
    if thread := session.active.get(row.provider_id):
        thread.state.revert_before = None
        release_turn(session, thread, "thread_ended")
        release_if_idle(session, thread)


def rewind(session: Session, provider_id: str) -> None:
    """The wire starts a thread that a backfill has told, so what it injects is there to be found again."""
    row = session.thread_rows.get(provider_id)
    if row and row.told and not row.injected and row.timeline:
        row.injected = True
        session.changed(row)
        thread = use_thread(session, provider_id)
        close_calls(session, thread.state.place.calls)
        thread.replay.start_over()
        release_if_idle(session, thread)


def _forget_cuts(session: Session, threads: set[int]) -> None:
    """A request that outlived its server must not take the reply to another that reuses its id."""
    requests = session.head.requests
    requests[:] = [r for r in requests if r.thread not in threads or r.method not in _CUTS]


def _spawning_thread(source: Any) -> str | None:
    match source:
        case {"subAgent": {"thread_spawn": {"parent_thread_id": str(parent)}}} if len(parent) <= MAX_ID_LENGTH:
            return parent
    return None


def fork_point(session: Session, source: ThreadRow, fork: Fork) -> tuple[int | None, list[str]]:
    """How many of its source's items a fork begins with, if that is known, and the compactions that it leaves out."""
    timeline = session.timeline(source.timeline or MAIN)
    named = fork.before_turn_id or fork.last_turn_id
    if named is None:
        return len(timeline.entries), []
    turn = session.turn_rows.get((source.row, named))
    if turn is None or turn.position is None:
        return None, []
    left_out = turns_from(session, timeline, turn)[0 if fork.before_turn_id else 1 :]
    position = start_of(session, timeline, left_out[0]) if left_out else len(timeline.entries)
    return position, undone_by(timeline, left_out)


def _start_fork(session: Session, row: ThreadRow, source: ThreadRow | None) -> None:
    position, undone = None, list[str]()
    row.opening = False
    if source and source.timeline:
        requests = session.head.requests
        request = next((r for r in requests if r.method == "thread/fork" and r.thread == source.row), None)
        position = request.count if request else len(session.timeline(source.timeline).entries)
        if request:
            undone = request.undone_compactions
            requests.remove(request)
        row.total_tokens = source.total_tokens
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
        row.parent_timeline, row.model = parent.timeline, row.model or parent.model
        row.service_tier = row.service_tier or parent.service_tier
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
    _forget_cuts(session, {r.thread for r in session.head.requests if session.rows[r.thread].timeline == name})
    for other in list(session.active.values()):
        if other is not thread and name in (other.row.timeline, other.row.parent_timeline or MAIN):
            release_thread(session, other)


def note_heard_replay(session: Session, thread: Thread) -> None:
    """The rollout has the same items, after the same turn."""
    note_replay(session, thread)
    own = (turn for turn in reversed(thread.timeline.turns) if turn.thread == thread.row.row)
    row = next((turn for turn in own if turn.position is not None), thread.row)
    if not row.injected:
        row.injected = True
        session.changed(row)


def release_if_idle(session: Session, thread: Thread) -> None:
    """Between turns, a thread that has had no replay needs nothing but its row in the index."""
    state = thread.state
    busy = state.turn or state.aside or state.revert_before or state.reverted_early or thread.replay.bits.values
    if not busy and not injections.is_expecting(session, thread):
        _deactivate(session, thread)


def release_thread(session: Session, thread: Thread) -> None:
    release_turn(session, thread, "thread_ended")
    put_aside_away(session, thread)
    injections.end_expectation(session, thread)
    requests = session.head.requests
    requests[:] = [r for r in requests if r.thread != thread.row.row or r.method in _OUTLIVE_THEIR_THREAD]
    # If it is resumed, it still has all that was injected: the same words again are a new item.
    place = thread.state.place
    place.last_live = len(thread.timeline.entries) - 1 if place.after_new else max(place.last_live, place.last_match)
    _deactivate(session, thread)


def _deactivate(session: Session, thread: Thread) -> None:
    close_calls(session, thread.state.place.calls)
    if thread.row.last_position != thread.state.place.last_live:
        thread.row.last_position = thread.state.place.last_live
        session.changed(thread.row)
    session.deactivate(thread)
