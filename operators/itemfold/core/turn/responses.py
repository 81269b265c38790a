"""Where a model reply begins and ends, and its usage, counted once however often it is reported."""

from hashlib import sha256

from msgspec.structs import astuple

from itemfold.core.model.active import Thread
from itemfold.core.model.open_work import Turn, push
from itemfold.core.model.rows import TurnRow
from itemfold.core.model.session import Session
from itemfold.wire.events import MAIN, ResponseCompleted, Usage
from itemfold.wire.positions import RolloutPosition
from itemfold.wire.shapes import UUID_LENGTH

_STANDARD_TIER = "default"
_MARK_BYTES = 6
_MOST_TOKENS = 2**63 - 1


def current_response(session: Session, thread: Thread, turn: Turn) -> str | None:
    """Return the response that a new model item belongs to. One that comes after its turn belongs to none."""
    if turn is not thread.state.turn and turn is not thread.state.aside:
        return None
    if turn.after_output:
        end_response(session, thread, turn)
    return _open_response(session, turn)


def _open_response(session: Session, turn: Turn) -> str:
    if turn.response_id is None:
        turn.response_id = session.mint(f"response {session.turn_at[turn.row].provider_id}")
        session.output.gauges.open_responses += 1
    return turn.response_id


def end_response(
    session: Session, thread: Thread, turn: Turn, *, confirmed: bool = False, provider_id: str | None = None
) -> None:
    turn.after_output = False
    if turn.response_id is None:
        return
    turn_row, usage = session.turn_at[turn.row], turn.response_usage
    # Only its end tells the provider's id for it, so its mapping follows its items.
    session.announce("response", turn.response_id, provider_id, thread.row.provider_id, turn_row.provider_id)
    repeat = turn.response_repeat if usage else _count(session, turn_row, None)
    event = ResponseCompleted(
        timeline=thread.timeline.name,
        thread_id=session.thread_id(thread.row),
        turn_id=session.turn_id(turn_row),
        response_id=turn.response_id,
        status="completed" if confirmed or usage else "incomplete",
        model=turn.served_by or turn.model or thread.row.model,
        usage=usage,
        service_tier=sent_tier(session, turn.model or thread.row.model, turn.service_tier),
        key=response_key(thread.row.provider_id, turn_row.provider_id, turn_row.run, repeat, usage),
        labels=session.head.labels,
    )
    session.emit("items", event)
    session.output.gauges.open_responses -= 1
    turn.usage = total_usage(turn.usage, usage)
    turn.response_id = turn.response_usage = None


def total_usage(one: Usage | None, other: Usage | None) -> Usage | None:
    return Usage(*map(sum, zip(astuple(one), astuple(other), strict=True))) if one and other else one or other


def sent_tier(session: Session, model: str | None, tier: str | None) -> str | None:
    """Return the tier that went to the provider. Codex leaves out one that its model list does not give the model."""
    offered = session.head.service_tiers.get(model or "")
    return tier if offered is None or tier in offered or tier == _STANDARD_TIER else None


def count_sample(
    session: Session, turn: TurnRow, provider_id: str, request: str, usage: Usage, model: str | None, tier: str | None
) -> None:
    """Emit the usage of a `thread/sample`. It names the turn that it was taken after, and is no part of it."""
    thread = session.thread_at[turn.thread]
    event = ResponseCompleted(
        timeline=thread.timeline or MAIN,
        thread_id=session.thread_id(thread),
        turn_id=session.turn_id(turn),
        response_id=session.assign("response", provider_id, thread.provider_id, turn.provider_id),
        status="completed",
        model=model,
        usage=usage,
        service_tier=sent_tier(session, model, tier),
        key=sha256(f"sample {thread.provider_id} {provider_id} {request}".encode()).hexdigest()[:32],
        labels=session.head.labels,
    )
    session.emit("items", event)


def _mark(usage: Usage | None) -> bytes:
    """Return what a response is known again by. Most rollouts, and threads without raw events, have no id for it."""
    counts = f"{usage.input_tokens} {usage.output_tokens} {usage.total_tokens}" if usage else ""
    return sha256(counts.encode()).digest()[:_MARK_BYTES]


_NO_USAGE = _mark(None)


def response_key(thread: str, turn: str, run: int, repeat: int, usage: Usage | None) -> str:
    """Return the key by which a response is billed once, in whichever session and however often it is folded."""
    # A fork's rollout repeats its parent's turns, so a turn id that is unique by itself stands alone.
    scope = "" if len(turn) >= UUID_LENGTH else thread
    return sha256(f"{scope} {turn} {run} {repeat} ".encode() + _mark(usage)).hexdigest()[:32]


def _count(session: Session, row: TurnRow, usage: Usage | None) -> int:
    """Note a response, and return how many with the same usage came before it."""
    mark, earlier = _mark(usage), row.responses or b""
    session.change(row, responses=earlier + mark)
    return earlier.count(mark)


def has_counted(row: TurnRow, rollout: RolloutPosition) -> bool:
    """Whether the response that a rollout has reached has been counted already."""
    marks = row.responses or b""
    return rollout.response < row.counted_unmarked + len(marks) // _MARK_BYTES - marks.count(_NO_USAGE)


def _take_usage(session: Session, turn: Turn, usage: Usage) -> None:
    if turn.usage and max(astuple(turn.usage)) + max(astuple(usage)) > _MOST_TOKENS:
        raise OverflowError("a turn's usage does not fit in 64 bits")
    _open_response(session, turn)
    turn.response_usage, turn.response_repeat = usage, _count(session, session.turn_at[turn.row], usage)


def _came_from_rollout(session: Session, turn: Turn, usage: Usage) -> bool:
    row = session.turn_at[turn.row]
    if not (row.rollout_only_responses and _mark(usage) in row.rollout_only_responses):
        return False
    session.change(row, rollout_only_responses=row.rollout_only_responses.replace(_mark(usage), b"", 1))
    session.output.rules.append("this response came from a rollout already")
    return True


def complete_response(
    session: Session, thread: Thread, turn: Turn, provider_id: str | None, usage: Usage | None
) -> None:
    if turn.response_id is None and provider_id and provider_id == turn.last_provider_response_id:
        session.output.rules.append("this response has ended already")
        return
    turn.last_provider_response_id = provider_id
    if usage:
        turn.usage_counted = True
        if _came_from_rollout(session, turn, usage):
            return
        _take_usage(session, turn, usage)
    _confirm(session, thread, turn, provider_id)


def _confirm(session: Session, thread: Thread, turn: Turn, provider_id: str | None) -> None:
    response_id = _open_response(session, turn)
    for call in turn.calls:
        call.response_id = call.response_id or response_id
    end_response(session, thread, turn, confirmed=True, provider_id=provider_id)


def is_known_response(row: TurnRow, usage: Usage | None, rollout: RolloutPosition) -> bool:
    if row.counted_unmarked:  # Their usage is not known, so only the order can tell.
        return has_counted(row, rollout)
    return rollout.repeat < (row.responses or b"").count(_mark(usage))


def complete_rollout_response(
    session: Session, thread: Thread, turn: Turn, provider_id: str | None, usage: Usage | None, rollout: RolloutPosition
) -> None:
    if turn.response_usage:
        end_response(session, thread, turn)
    turn.model = rollout.model or turn.model
    if session.turn_at[turn.row].rollout_only or not turn.service_tier:  # A tier for one turn shows only on the wire.
        turn.service_tier = rollout.service_tier
    if usage:
        _take_usage(session, turn, usage)
        row = session.turn_at[turn.row]
        session.change(row, rollout_only_responses=row.rollout_only_responses + _mark(usage))
    _confirm(session, thread, turn, provider_id)


def note_token_usage(session: Session, thread: Thread, turn: Turn, total_tokens: int | None, last: Usage) -> bool:
    """Take usage from a thread that does not say when a response ends, and return whether it is news."""
    if total_tokens == turn.total_tokens:
        return False
    turn.total_tokens = total_tokens
    if turn.usage_counted:
        turn.usage_counted = False
    elif turn.followed:
        push(turn.reported_usage, last)
    else:
        _take_reported(session, thread, turn, last)
    return True


def _take_reported(session: Session, thread: Thread, turn: Turn, usage: Usage) -> None:
    if not _came_from_rollout(session, turn, usage):
        if turn.response_usage:
            end_response(session, thread, turn)
        _take_usage(session, turn, usage)


def end_responses(session: Session, thread: Thread, turn: Turn, *, confirmed: bool = False) -> None:
    """End a turn's responses. Where its rollout fell short, the usage on the wire has to do."""
    reported, turn.reported_usage = turn.reported_usage, []
    for usage in () if session.turn_at[turn.row].whole else reported:
        _take_reported(session, thread, turn, usage)
    end_response(session, thread, turn, confirmed=confirmed)
