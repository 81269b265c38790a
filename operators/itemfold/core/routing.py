"""Which rule each method goes to."""

from collections.abc import Callable

from itemfold.core import injections, retractions, threads, turns, waiting
from itemfold.core.held import close_calls
from itemfold.core.items import Arrival
from itemfold.core.live import Live
from itemfold.core.pages import Pages
from itemfold.core.progress import ClientRequest, Place, push
from itemfold.core.reading import REPLY, Incoming
from itemfold.core.replacement import replace_history
from itemfold.core.replay import Replay
from itemfold.core.replayed import fold_replayed
from itemfold.core.responses import complete_response, note_token_usage
from itemfold.core.rows import ThreadRow
from itemfold.core.session import Session
from itemfold.core.stated import fold_stated
from itemfold.wire.events import Origin

REPLAY_TURN_PREFIX = "auto-compact-"

Rule = Callable[[Session, Incoming], None]


def _raw_item(session: Session, incoming: Incoming) -> None:
    params, copy = incoming.params, incoming.copies[0]
    thread = threads.use_thread(session, params.thread_id)
    in_replay = params.turn_id.startswith(REPLAY_TURN_PREFIX)
    if injections.take_expected_echo(session, thread, copy, in_replay=in_replay):
        return
    if in_replay:
        threads.note_replay(session, thread)
        fold_replayed(Arrival(session, thread.timeline, "provider", params.thread_id), thread.replay, copy)
    else:
        Live(session, thread, turns.turn_for(session, thread, params.turn_id)).fold(copy)
    if thread.state.turn is None and not in_replay:
        threads.release_if_idle(session, thread)


def _raw_response(session: Session, incoming: Incoming) -> None:
    thread = threads.use_thread(session, incoming.params.thread_id)
    complete_response(session, thread, turns.turn_for(session, thread, incoming.params.turn_id), incoming.params)
    threads.release_if_idle(session, thread)


def _token_usage(session: Session, incoming: Incoming) -> None:
    params = incoming.params
    thread = session.active.get(params.thread_id)
    turn = thread.state.turn if thread else None
    if thread and turn and params.turn_id in (None, session.rows[turn.row].provider_id):
        note_token_usage(session, thread, turn, params.token_usage)
    elif row := session.thread_rows.get(params.thread_id):
        # A resumed or forked thread reports the total that it begins with.
        row.total_tokens = params.token_usage.total.total_tokens
        session.changed(row)


def _thread_started(session: Session, incoming: Incoming) -> None:
    threads.open_thread(session, incoming.params)


def _thread_closed(session: Session, incoming: Incoming) -> None:
    if thread := session.active.get(incoming.params.thread_id):
        threads.release_thread(session, thread)


def _thread_reverted(session: Session, incoming: Incoming) -> None:
    thread = threads.use_thread(session, incoming.params.thread_id)
    retractions.note_reverted(session, thread)
    threads.release_if_idle(session, thread)


def _model_rerouted(session: Session, incoming: Incoming) -> None:
    thread = session.active.get(incoming.params.thread_id)
    if thread and thread.state.turn:
        thread.state.turn.model = incoming.params.to_model


def _request_resolved(session: Session, incoming: Incoming) -> None:
    thread = session.active.get(incoming.params.thread_id)
    if thread and thread.state.turn:
        waiting.settle(session, thread.state.turn, "resolved", lambda r: r.rpc_id == incoming.params.request_id)


def _start_turn(session: Session, incoming: Incoming) -> None:
    row = session.thread_rows.get(incoming.params.thread_id)
    if row and incoming.params.model:
        row.model = incoming.params.model
        session.changed(row)


def _await_reply(session: Session, incoming: Incoming, thread: ThreadRow, count: int | None = None) -> ClientRequest:
    request = ClientRequest(incoming.message.id, incoming.connection, incoming.method, thread.row, count)
    push(session.head.requests, request)
    return request


def _inject(session: Session, incoming: Incoming) -> None:
    thread = threads.use_thread(session, incoming.params.thread_id)
    threads.note_replay(session, thread)
    injections.inject(session, thread, _await_reply(session, incoming, thread.row), incoming.copies)


def _revert(session: Session, incoming: Incoming) -> None:
    thread = threads.use_thread(session, incoming.params.thread_id)
    thread.state.revert_before = incoming.params.before_turn_id
    _await_reply(session, incoming, thread.row)


def _rollback(session: Session, incoming: Incoming) -> None:
    _await_reply(session, incoming, threads.thread_row(session, incoming.params.thread_id), incoming.params.num_turns)


def _fork(session: Session, incoming: Incoming) -> None:
    source = threads.thread_row(session, incoming.params.thread_id)
    _await_reply(session, incoming, source, threads.fork_point(session, source, incoming.params))


def _reply(session: Session, incoming: Incoming) -> None:
    message, direction = incoming.message, incoming.direction
    if message.id is None:
        return
    if direction == "client" or (direction is None and waiting.looks_like_an_answer(message.result)):
        waiting.note_direct_answer(session, message.id, incoming.connection)
        return
    if incoming.params:
        threads.reopen_thread(session, incoming.params, message.result)
    requests = session.head.requests
    # Latest first: the parts of a split injection share an id, and are undone in reverse.
    for request in [r for r in reversed(requests) if (r.rpc_id, r.connection) == (message.id, incoming.connection)]:
        if request in requests:
            requests.remove(request)
            _replied(session, request, succeeded=message.error is None)


def _replied(session: Session, request: ClientRequest, *, succeeded: bool) -> None:
    provider_id = session.rows[request.thread].provider_id
    match request.method, succeeded:
        case "thread/revert", True if (thread := session.active.get(provider_id)) and thread.state.revert_before:
            thread.state.revert_confirmed = True
        case "thread/revert", False:
            thread = threads.use_thread(session, provider_id)
            thread.state.revert_before, thread.state.revert_confirmed = None, False
        case "thread/rollback", True:
            thread = threads.use_thread(session, provider_id)
            retractions.roll_back(session, thread, request.count or 0)
        case "thread/inject_items", False:
            thread = threads.use_thread(session, provider_id)
            injections.cancel(session, thread, request)
        case _:
            return
    threads.release_if_idle(session, thread)


def _from_harness(session: Session, incoming: Incoming, origin: Origin) -> Arrival:
    thread_id = incoming.params.thread_id
    return Arrival(session, session.timeline(threads.timeline_of(session, thread_id)), origin, thread_id)


def _harness_item(session: Session, incoming: Incoming) -> None:
    at = _from_harness(session, incoming, "harness")
    running = (t.state.turn for t in reversed(session.active.values()) if t.timeline is at.timeline and t.state.turn)
    turn = next(running, None)
    at.stated, at.turn = True, session.rows[turn.row] if turn else None
    fold_stated(at, turn, incoming.copies[0])


def _snapshot(session: Session, incoming: Incoming) -> None:
    at = _from_harness(session, incoming, "provider")
    replay = Replay(at.timeline, Place(), Pages(), is_snapshot=True)
    for copy in incoming.copies:
        fold_replayed(at, replay, copy)
    close_calls(session, replay.place.calls)


def _history_replaced(session: Session, incoming: Incoming) -> None:
    replace_history(_from_harness(session, incoming, "harness"), incoming.copies)


def _tool_result(session: Session, incoming: Incoming) -> None:
    waiting.fold_result(session, incoming.params)


def _after_reverts(rule: Rule) -> Rule:
    """For what a client does to a history."""

    def apply(session: Session, incoming: Incoming) -> None:
        retractions.apply_confirmed_reverts(session)
        rule(session, incoming)

    return apply


RULES: dict[str, Rule] = {
    "rawResponseItem/completed": _raw_item,
    "rawResponse/completed": _raw_response,
    "thread/tokenUsage/updated": _token_usage,
    "thread/started": _thread_started,
    "thread/closed": _thread_closed,
    "thread/reverted": _thread_reverted,
    "model/rerouted": _model_rerouted,
    "serverRequest/resolved": _request_resolved,
    "turn/start": _after_reverts(_start_turn),
    "thread/inject_items": _after_reverts(_inject),
    "thread/revert": _after_reverts(_revert),
    "thread/rollback": _rollback,
    "thread/fork": _after_reverts(_fork),
    REPLY: _reply,
    "harness/item": _after_reverts(_harness_item),
    "harness/snapshot": _after_reverts(_snapshot),
    "harness/historyReplaced": _after_reverts(_history_replaced),
    "harness/toolResult": _tool_result,
}
"""Any other method that gets this far is activity, or closes the session."""
