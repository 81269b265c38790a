"""Server requests that wait for an answer, and the results that settle them."""

from collections.abc import Callable
from typing import Any

from msgspec import UNSET, Struct

from itemfold.core.model.open_work import Turn, push
from itemfold.core.model.rows import Request, RequestState
from itemfold.core.model.session import Session
from itemfold.core.model.timeline import by_call_id
from itemfold.wire.events import RejectReason, ResultAccepted, ResultRejected


class Answer(Struct, gc=False):
    call_id: str
    request_id: int | None
    result: Any
    answer_id: str | None
    has_blobs: bool


def wait_for_answer(session: Session, turn: Turn, request: Request) -> None:
    session.add(request)
    session.output.gauges.waiting_calls += 1
    if (oldest := push(turn.waiting, request.row)) is not None:
        _close(session, session.request_at[oldest], "resolved")


def settle(session: Session, turn: Turn, state: RequestState, concerns: Callable[[Request], bool]) -> bool:
    """Stop waiting for the turn's requests that this concerns, and say whether there were any."""
    settled = [request for row in turn.waiting if concerns(request := session.request_at[row])]
    for request in settled:
        turn.waiting.remove(request.row)
        _close(session, request, state)
    return bool(settled)


def _close(session: Session, request: Request, state: RequestState) -> None:
    session.change(request, state=state)
    session.output.gauges.waiting_calls -= 1


def note_output(session: Session, turn: Turn, public_call_id: str | None, state: RequestState) -> None:
    """Settle the tool request that an output answers. An approval can outlast it, as for a command that runs on."""
    if turn.waiting:
        settle(session, turn, state, lambda r: r.public_call_id == public_call_id and r.asks_for_an_output)


def note_direct_answer(session: Session, rpc_id: int | str, connection: str | None) -> None:
    def is_answered(request: Request) -> bool:
        return request.rpc_id == rpc_id and (
            request.connection == connection or None in (request.connection, connection)
        )

    # Latest first: a dead server's turn may still wait on the same request id.
    for thread in session.active.running(lambda _, turn: turn.waiting):
        if thread.state.turn and settle(session, thread.state.turn, "answered_directly", is_answered):
            session.output.rules.append("the harness answered a request directly")
            return


def fold_result(session: Session, answer: Answer) -> None:
    requests = session.requests_by_call.get(answer.call_id, [])
    requests = [request for request in requests if answer.request_id in (None, request.row)]
    waiting = next((request for request in requests if request.state == "waiting"), None)
    if waiting and waiting.takes(answer.result):
        _accept(session, waiting, answer)
        return
    reason: RejectReason = "wrong_shape"
    if not waiting:
        reason = _why_settled(session, requests[-1]) if requests else _why_unknown(session, answer.call_id)
    session.output.counts["results", reason] += 1
    session.output.rules.append(f"result rejected: {reason}")
    session.emit("results", ResultRejected(call_id=answer.call_id, reason=reason, answer_id=answer.answer_id))


def _accept(session: Session, request: Request, answer: Answer) -> None:
    turn_row = session.turn_at[request.turn]
    thread = session.active.get(session.thread_at[turn_row.thread].name)
    assert thread and thread.state.turn is not None
    settle(session, thread.state.turn, "already_answered", lambda other: other is request)
    event = ResultAccepted(
        call_id=request.public_call_id,
        provider_thread_id=thread.row.provider_id,
        provider_turn_id=turn_row.provider_id,
        provider_call_id=request.call_id,
        connection=request.connection,
        reply={"id": request.rpc_id, "result": answer.result},
        request_id=request.row,
        answer_id=answer.answer_id,
        blobs=answer.has_blobs or UNSET,
    )
    session.output.counts["results", "accepted"] += 1
    session.output.rules.append("result accepted")
    session.emit("results", event)


def _why_settled(session: Session, request: Request) -> RejectReason:
    if request.state == "resolved" or request.state == "waiting":
        return "turn_ended" if session.turn_at[request.turn].completed else "answered_directly"
    return request.state


def _why_unknown(session: Session, call_id: str) -> RejectReason:
    timelines = session.timelines.values()
    if call_id in session.requests_by_call or any(timeline.call_with(call_id) for timeline in timelines):
        return "not_waiting"
    # A forked or resumed thread has no raw calls: its calls are known only as they were shown.
    shown = session.active.running(lambda _, turn: (turn.row, call_id) in session.links)
    if shown or any(timeline.positions(by_call_id, call_id) for timeline in timelines):
        return "provider_id"
    return "unknown_id"
