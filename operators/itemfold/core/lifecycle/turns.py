"""A thread has at most one open turn, and one that is being told again. Any other gets a stand-in that is not kept."""

from typing import Literal

from itemfold.core.history import injections
from itemfold.core.history.open_calls import close_calls
from itemfold.core.model.active import Thread
from itemfold.core.model.open_work import MAX_OPEN, Turn
from itemfold.core.model.rows import ThreadRow, TurnRow
from itemfold.core.model.session import Session
from itemfold.core.turn import gaps
from itemfold.core.turn.responses import end_response, end_responses, sent_tier
from itemfold.core.turn.server_requests import settle
from itemfold.core.turn.shown import views_without_items
from itemfold.wire.events import MAIN, TurnCompleted, TurnError


def turn_row(session: Session, thread: ThreadRow, provider_id: str) -> TurnRow:
    return session.turn_rows.get((thread.row, provider_id)) or new_turn_row(session, thread, provider_id, 0)


def new_turn_row(session: Session, thread: ThreadRow, provider_id: str, run: int) -> TurnRow:
    return session.add(TurnRow(len(session.rows), thread.row, provider_id, responses=b"", injected=False, run=run))


def turn_for(session: Session, thread: Thread, provider_id: str) -> Turn:
    """The turn that an event on the wire names. Where `turn/started` was missed, the event opens it."""
    turn = thread.state.turn
    if turn and (row := session.turn_at[turn.row]).provider_id == provider_id and not row.unheard:
        return turn
    row, aside = turn_row(session, thread.row, provider_id), thread.state.aside
    if row.unheard:
        return _hear(session, thread, row)
    if aside and aside.row == row.row:
        return aside
    if row.gap and row.completed and session.head.holes:  # Its items may be late, and not lost.
        return revisit(session, thread, row)
    if row.completed or (turn and (turn.announced or row.row < turn.row)):
        return Turn(row.row)
    return open_turn(session, thread, row)


def start_turn(session: Session, thread: Thread, provider_id: str) -> Turn:
    row, turn = turn_row(session, thread.row, provider_id), thread.state.turn
    if row.unheard:
        return _hear(session, thread, row)
    if row.completed:
        row = new_turn_row(session, thread.row, provider_id, row.run + 1)
    if turn is None or turn.row != row.row:
        turn = open_turn(session, thread, row)
    turn.announced = True
    return turn


def _hear(session: Session, thread: Thread, row: TurnRow) -> Turn:
    """The wire comes to a turn that a rollout told first."""
    session.change(row, unheard=False)
    turn = thread.state.turn
    if turn is None or turn.row != row.row:
        turn = revisit(session, thread, row) if row.completed else open_turn(session, thread, row)
    entries = session.by_turn().entries[row.row]
    spoken = (entry for entry in entries if entry.position is not None or row.gone)
    turn.unshown = [e.row for e in spoken if e.type in ("message", "reasoning") and not e.instructs][:MAX_OPEN]
    turn.prompts, turn.announced, turn.followed = [], True, thread.row.source == "rollout"
    return turn


def open_turn(session: Session, thread: Thread, row: TurnRow) -> Turn:
    if thread.state.turn:
        release_turn(session, thread, "turn_ended")
        injections.note_turn_end(session, thread)
    put_aside_away(session, thread)
    if row.position is None and not row.gone:
        session.change(row, position=len(thread.timeline.entries))
    own = thread.row
    if own.fresh and thread.timeline.name == MAIN:
        _note_if_unrelated(session, thread)
    turn = Turn(row.row, model=own.model, usage=row.usage, total_tokens=own.total_tokens)
    session.active.set_turn(thread, turn)
    turn.service_tier = own.tier_for_next_turn or own.service_tier
    turn.followed = own.source == "rollout" and not row.unheard
    if own.fresh or own.tier_for_next_turn:
        session.change(own, fresh=False, tier_for_next_turn=None)
    session.output.gauges.open_turns += 1
    return turn


def _note_if_unrelated(session: Session, thread: Thread) -> None:
    """A new thread that was given none of the history does not go on with it."""
    others = (turn for turn in thread.timeline.turns if turn.thread != thread.row.row and turn.position is not None)
    if thread.timeline.entries and any(others):
        session.output.counts["unrelated_threads",] += 1
        session.output.mixed_sessions.append(session.id)


def revisit(session: Session, thread: Thread, row: TurnRow) -> Turn:
    """Take up a turn that is not the open one, with the views that still wait for their items."""
    aside = thread.state.aside
    if aside is None or aside.row != row.row:
        put_aside_away(session, thread)
        shown = [link.row for link in views_without_items(session, row.row)[:MAX_OPEN]]
        aside = thread.state.aside = Turn(row.row, usage=row.usage, shown=shown)
        aside.prompted = bool(session.by_turn().entries[row.row])
        aside.total_tokens = thread.row.total_tokens
    return aside


def put_aside_away(session: Session, thread: Thread) -> None:
    if aside := thread.state.aside:
        end_response(session, thread, aside)
        _keep_usage(session, aside)
        close_calls(session, aside.calls)
        thread.state.aside = None
        if aside.total_tokens != thread.row.total_tokens and aside.announced:
            session.change(thread.row, total_tokens=aside.total_tokens)


def _keep_usage(session: Session, turn: Turn) -> None:
    row = session.turn_at[turn.row]
    if not row.completed and turn.usage != row.usage:
        session.change(row, usage=turn.usage)


def complete_turn(
    session: Session, thread: Thread, turn: Turn, status: str | None, error: TurnError | None = None
) -> None:
    row = session.turn_at[turn.row]
    was_completed = row.completed
    session.change(row, completed=True, usage=None)
    if turn is thread.state.turn:
        end_responses(session, thread, turn, confirmed=status == "completed")
        release_turn(session, thread, "turn_ended")
        injections.note_turn_end(session, thread)
    elif turn is thread.state.aside:
        end_response(session, thread, turn, confirmed=status == "completed")
        put_aside_away(session, thread)
    if was_completed:
        return
    event = TurnCompleted(
        timeline=thread.timeline.name,
        thread_id=session.thread_id(thread.row),
        turn_id=session.turn_id(row),
        status=status,
        model=turn.served_by or turn.model or thread.row.model,
        usage=turn.usage,
        service_tier=sent_tier(session, turn.model or thread.row.model, turn.service_tier),
        error=error,
        labels=session.head.labels,
        session_echoes=session.head.echoes,
        session_saved_bytes=session.head.saved_bytes,
    )
    session.emit("items", event)


def release_turn(session: Session, thread: Thread, why: Literal["turn_ended", "thread_ended"]) -> None:
    """Let go of the open turn and all that it holds, whether or not the server said that it ended."""
    turn = thread.state.turn
    if turn is None:
        return
    if turn.reviewer is not None and (reviewer := session.active.get(session.thread_at[turn.reviewer].provider_id)):
        release_turn(session, reviewer, why)
    end_responses(session, thread, turn)
    _keep_usage(session, turn)
    gaps.check_end(session, thread, turn)
    settle(session, turn, why, lambda _: True)
    close_calls(session, turn.calls)
    close_calls(session, thread.cursor.calls)
    session.change(thread.row, total_tokens=turn.total_tokens)
    session.active.set_turn(thread, None)
    session.output.gauges.open_turns -= 1
