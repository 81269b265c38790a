"""Where a model reply begins and ends, and its usage, counted once."""

from msgspec.structs import astuple

from itemfold.core.progress import Turn
from itemfold.core.session import Session, Thread
from itemfold.wire.events import ResponseCompleted, Usage
from itemfold.wire.messages import RawResponse, TokenCounts, TokenUsage


def current_response(session: Session, thread: Thread, turn: Turn) -> str | None:
    """The response that a new model item belongs to. One that comes after its turn belongs to none."""
    if turn is not thread.state.turn:
        return None
    if turn.after_output:
        end_response(session, thread, turn)
    return _open_response(session, turn)


def _open_response(session: Session, turn: Turn) -> str:
    if turn.response_id is None:
        turn.response_id = session.mint(f"response {session.rows[turn.row].provider_id}")
        session.output.gauges.open_responses += 1
    return turn.response_id


def end_response(
    session: Session, thread: Thread, turn: Turn, *, confirmed: bool = False, provider_id: str | None = None
) -> None:
    turn.after_output = False
    if turn.response_id is None:
        return
    turn_row, usage = session.rows[turn.row], turn.response_usage
    # Only its end tells the provider's id for it, so its mapping follows its items.
    session.announce("response", turn.response_id, provider_id, thread.row.provider_id, turn_row.provider_id)
    event = ResponseCompleted(
        timeline=thread.timeline.name,
        thread_id=session.thread_id(thread.row),
        turn_id=session.turn_id(turn_row),
        response_id=turn.response_id,
        status="completed" if confirmed or usage else "incomplete",
        model=turn.model or thread.row.model,
        usage=usage,
    )
    session.emit("items", event)
    session.output.gauges.open_responses -= 1
    if usage:
        turn.usage = Usage(*map(sum, zip(astuple(usage), astuple(turn.usage or Usage()), strict=True)))
    turn.response_id = turn.response_usage = None


def complete_response(session: Session, thread: Thread, turn: Turn, response: RawResponse) -> None:
    if turn.response_id is None and response.response_id and response.response_id == turn.last_provider_response_id:
        session.output.rules.append("this response has ended already")
        return
    response_id = _open_response(session, turn)
    for call in turn.calls:
        call.response_id = call.response_id or response_id
    turn.last_provider_response_id = response.response_id
    if response.usage:
        turn.response_usage, turn.usage_counted = _usage(response.usage), True
    end_response(session, thread, turn, confirmed=True, provider_id=response.response_id)


def note_token_usage(session: Session, thread: Thread, turn: Turn, usage: TokenUsage) -> None:
    """The only word on usage from servers and threads that send no `rawResponse/completed`."""
    if usage.total.total_tokens == turn.total_tokens:
        return
    turn.total_tokens = usage.total.total_tokens
    if turn.usage_counted:
        turn.usage_counted = False
        return
    if turn.response_usage:
        end_response(session, thread, turn)
    _open_response(session, turn)
    turn.response_usage = _usage(usage.last)


def _usage(counts: TokenCounts) -> Usage:
    return Usage(
        input_tokens=counts.input_tokens or 0,
        cached_input_tokens=counts.cached_input_tokens or 0,
        output_tokens=counts.output_tokens or 0,
        reasoning_output_tokens=counts.reasoning_output_tokens or 0,
        total_tokens=counts.total_tokens or 0,
    )
