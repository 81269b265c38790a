"""Counting the tokens of a session that has been erased, and keeps running.

A meter is a session of its own, under a digest, that is given only the messages that usage depends on. So it counts by
the same rules, under the same keys, and holds nothing but the ids of threads and turns, their models and their tiers.
"""

from msgspec.structs import replace

from itemfold.core.codex.reading import REPLY, Incoming
from itemfold.core.lifecycle import threads
from itemfold.core.model.open_work import Turn
from itemfold.core.model.session import Session
from itemfold.core.turn.responses import end_response
from itemfold.wire.codex import methods
from itemfold.wire.events import MAIN, Event, ResponseCompleted, ResponseMetered, Topic

_HOUR_MS = 3_600_000
_OF_A_THREAD = ("model", "service_tier", "tier_for_next_turn", "total_tokens", "source", "connection")
_OF_A_TURN = ("announced", "model", "served_by", "service_tier", "usage_counted", "total_tokens", "followed")
_ABOUT_TURNS = frozenset({methods.TURN_STARTED, methods.TURN_COMPLETED})
_METERED = _ABOUT_TURNS | {
    REPLY,
    methods.THREAD_STARTED,
    methods.START_TURN,
    methods.SAMPLE,
    methods.SETTINGS_UPDATED,
    methods.SERVICE_TIERS,
    methods.MODEL_REROUTED,
    methods.FOLLOWING,
    methods.RAW_RESPONSE,
    methods.TOKEN_USAGE,
}


def without_content(incoming: Incoming) -> Incoming | None:
    """Return the message with nothing that was said in it, or None if usage does not depend on it."""
    if incoming.method in _ABOUT_TURNS:
        incoming.params.item = incoming.params.run = incoming.params.turn.items = None
    elif incoming.method == methods.START_TURN:
        incoming.params.additional_context = None
    return incoming if incoming.method in _METERED else None


def running_turns(session: Session) -> list[Turn]:
    return [replace(thread.state.turn) for thread in session.active.all() if thread.state.turn]


def hand_over(erased: Session, running: list[Turn], meter: Session) -> None:
    """Give a meter what it needs to go on counting where an erased session stopped."""
    meter.head.service_tiers |= erased.head.service_tiers
    for connection in erased.connections.values():
        if connection.name not in meter.connections:
            meter.add(replace(connection, row=len(meter.rows), older=(0, 0)))
    for old in (row for row in erased.thread_rows.values() if not row.stands_in):
        meter.change(
            threads.thread_row(meter, old.provider_id), timeline=MAIN, **{n: getattr(old, n) for n in _OF_A_THREAD}
        )
    for turn in running:
        row = erased.turn_at[turn.row]
        thread = threads.use_thread(meter, erased.thread_at[row.thread].provider_id)
        row = meter.add(
            replace(row, row=len(meter.rows), thread=thread.row.row, public_id=None, position=0, after=None)
        )
        meter.active.set_turn(thread, Turn(row.row, **{name: getattr(turn, name) for name in _OF_A_TURN}))


def end_counted_responses(meter: Session) -> None:
    """End each response whose usage is known.

    A meter can emit only while it folds a record, so no response waits for what follows it.
    """
    for thread in meter.active.running(lambda _, turn: turn.response_usage):
        assert thread.state.turn is not None
        end_response(meter, thread, thread.state.turn)


def metered(
    meter: Session, events: list[tuple[Topic, Event]], session_id: str, labels: dict[str, str]
) -> list[tuple[Topic, Event]]:
    """Keep, of what a meter has emitted, the usage."""
    kept: list[tuple[Topic, Event]] = []
    for _, event in events:
        if isinstance(event, ResponseCompleted) and event.usage and event.key:
            seq = meter.head.seq.get("metered", 0)
            meter.head.seq["metered"] = seq + 1
            usage = ResponseMetered(
                session=session_id,
                epoch=event.epoch,
                seq=seq,
                time_ms=event.time_ms and event.time_ms // _HOUR_MS * _HOUR_MS,
                key=event.key,
                status=event.status,
                model=event.model,
                usage=event.usage,
                service_tier=event.service_tier,
                labels=labels,
            )
            kept.append(("items", usage))
    return kept
