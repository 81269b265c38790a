"""A thread has at most one open turn. An event of any other turn gets a stand-in that is not kept."""

from typing import Literal

from itemfold.core import injections
from itemfold.core.held import close_calls
from itemfold.core.progress import Turn
from itemfold.core.responses import end_response
from itemfold.core.rows import ThreadRow, TurnRow
from itemfold.core.session import Session, Thread
from itemfold.core.views import lacks_raw_items
from itemfold.core.waiting import settle
from itemfold.wire.events import TurnCompleted


def turn_row(session: Session, thread: ThreadRow, provider_id: str) -> TurnRow:
    known = session.turn_rows.get((thread.row, provider_id))
    return known or session.add(TurnRow(len(session.rows), thread.row, provider_id))


def turn_for(session: Session, thread: Thread, provider_id: str) -> Turn:
    """The turn that an event names. Where `turn/started` was missed, the event opens it."""
    turn = thread.state.turn
    if turn and session.rows[turn.row].provider_id == provider_id:
        return turn
    row = turn_row(session, thread.row, provider_id)
    if row.completed or (turn and (turn.announced or row.row < turn.row)):
        return Turn(row.row)
    return _open(session, thread, row)


def start_turn(session: Session, thread: Thread, provider_id: str) -> Turn:
    row, turn = turn_row(session, thread.row, provider_id), thread.state.turn
    if row.completed:
        row = session.add(TurnRow(len(session.rows), thread.row.row, provider_id))
    if turn is None or turn.row != row.row:
        turn = _open(session, thread, row)
    turn.announced = True
    return turn


def _open(session: Session, thread: Thread, row: TurnRow) -> Turn:
    if thread.state.turn:
        release_turn(session, thread, "turn_ended")
        injections.note_turn_end(session, thread)
    if row.position is None:
        row.position = len(thread.timeline.entries)
        session.changed(row)
    if thread.row.fresh:
        thread.row.fresh = False
        session.changed(thread.row)
    thread.state.turn = Turn(row.row, total_tokens=thread.row.total_tokens)
    session.output.gauges.open_turns += 1
    return thread.state.turn


def complete_turn(session: Session, thread: Thread, turn: Turn, status: str | None) -> None:
    row = session.rows[turn.row]
    if row.completed:
        return
    if turn is thread.state.turn:
        end_response(session, thread, turn, confirmed=status == "completed")
        release_turn(session, thread, "turn_ended")
        injections.note_turn_end(session, thread)
    row.completed = True
    session.changed(row)
    event = TurnCompleted(
        timeline=thread.timeline.name,
        thread_id=session.thread_id(thread.row),
        turn_id=session.turn_id(row),
        status=status,
        model=turn.model or thread.row.model,
        usage=turn.usage,
    )
    session.emit("items", event)


def release_turn(session: Session, thread: Thread, why: Literal["turn_ended", "thread_ended"]) -> None:
    """Let go of the open turn and all that it holds, whether or not the server said that it ended."""
    turn = thread.state.turn
    if turn is None:
        return
    end_response(session, thread, turn)
    if lacks_raw_items(session, turn):
        session.mark_incomplete(thread.timeline.name, "missing_raw_items", turn)
    settle(session, turn, why, lambda _: True)
    close_calls(session, turn.calls)
    close_calls(session, thread.state.place.calls)
    thread.row.total_tokens = turn.total_tokens
    session.changed(thread.row)
    thread.state.turn = None
    session.output.gauges.open_turns -= 1
