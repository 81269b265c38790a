"""The client's requests, and the replies that say whether they took effect."""

from typing import Any

from itemfold.core import injections, retractions, threads, waiting
from itemfold.core.classes import note_application_tags
from itemfold.core.progress import ClientRequest, push
from itemfold.core.reading import Incoming
from itemfold.core.rows import ThreadRow
from itemfold.core.session import Session

_INJECTION = "thread/inject_items"


def _forget_same_id(session: Session, incoming: Incoming) -> None:
    """An id that comes again belongs to a new server. Only the parts of a split injection share one."""
    requests, key = session.head.requests, (incoming.message.id, incoming.connection)
    if requests and incoming.message.id is not None:
        requests[:] = [
            r for r in requests if (r.rpc_id, r.connection) != key or r.method == incoming.method == _INJECTION
        ]


def _await_reply(session: Session, incoming: Incoming, thread: ThreadRow, count: int | None = None) -> ClientRequest:
    _forget_same_id(session, incoming)
    request = ClientRequest(incoming.message.id, incoming.connection, incoming.method, thread.row, count)
    push(session.head.requests, request)
    return request


def start_turn(session: Session, incoming: Incoming) -> None:
    params, row = incoming.params, session.thread_rows.get(incoming.params.thread_id)
    _forget_same_id(session, incoming)
    note_application_tags(session, list(params.additional_context or ()))
    mode = params.collaboration_mode and params.collaboration_mode.settings
    model = (mode and mode.model) or params.model
    if row is None or not (model or params.service_tier or params.service_tier_for_turn):
        return
    if incoming.is_backfill:
        # A rollout names a turn's model after its start.
        if (thread := session.active.get(row.provider_id)) and thread.state.turn:
            thread.state.turn.model = model
    else:
        _await_reply(session, incoming, row).earlier_settings = row.model, row.service_tier
    row.model, row.service_tier = model or row.model, params.service_tier or row.service_tier
    row.tier_for_next_turn = params.service_tier_for_turn
    session.changed(row)


def inject(session: Session, incoming: Incoming) -> None:
    thread = threads.use_thread(session, incoming.params.thread_id)
    threads.note_heard_replay(session, thread)
    request = _await_reply(session, incoming, thread.row)
    injections.inject(session, thread, request, incoming.copies, is_taken_back=retractions.is_in_told_cut(thread))


def revert(session: Session, incoming: Incoming) -> None:
    thread = threads.use_thread(session, incoming.params.thread_id)
    thread.state.revert_before = incoming.params.before_turn_id
    _await_reply(session, incoming, thread.row)


def rollback(session: Session, incoming: Incoming) -> None:
    _await_reply(session, incoming, threads.thread_row(session, incoming.params.thread_id), incoming.params.num_turns)


def fork(session: Session, incoming: Incoming) -> None:
    source = threads.thread_row(session, incoming.params.thread_id)
    position, undone = threads.fork_point(session, source, incoming.params)
    _await_reply(session, incoming, source, position).undone_compactions = undone


def reply(session: Session, incoming: Incoming) -> None:
    message, direction, requests = incoming.message, incoming.direction, session.head.requests
    if message.id is None:
        return
    if direction == "client" or (direction is None and waiting.looks_like_an_answer(message.result)):
        waiting.note_direct_answer(session, message.id, incoming.connection)
        return
    if incoming.params:
        if _is_new(message.result["thread"]):
            threads.rewind(session, incoming.params.thread.id)
        threads.reopen_thread(session, incoming.params, message.result, incoming.connection)
    elif type(message.result) is dict and "userAgent" in message.result:  # A new server greets its client.
        requests[:] = [request for request in requests if request.connection != incoming.connection]
    # Latest first: the parts of a split injection share an id, and are undone in reverse.
    for request in [r for r in reversed(requests) if (r.rpc_id, r.connection) == (message.id, incoming.connection)]:
        if request in requests:
            requests.remove(request)
            if message.error is not None:
                _refused(session, request)
            elif _may_confirm_a_cut(message.result):
                _confirmed(session, request)


def _is_new(thread: dict[str, Any]) -> bool:
    """A tap says so. A server shows it only by having no prompt to preview."""
    return thread.get("isNew") is True or thread.get("preview") == ""


def _may_confirm_a_cut(result: Any) -> bool:
    """The server sends the thread back, and a tap leaves that out."""
    return not result or (type(result) is dict and "thread" in result and "model" not in result)


def _confirmed(session: Session, request: ClientRequest) -> None:
    if request.method not in ("thread/revert", "thread/rollback"):
        return
    thread = threads.use_thread(session, session.rows[request.thread].provider_id)
    if request.method == "thread/revert":
        retractions.note_revert_confirmed(session, thread)
    else:
        retractions.roll_back(session, thread, request.count or 0)
    threads.release_if_idle(session, thread)


def _refused(session: Session, request: ClientRequest) -> None:
    row: ThreadRow = session.rows[request.thread]
    if request.earlier_settings:
        (row.model, row.service_tier), row.tier_for_next_turn = request.earlier_settings, None
        session.changed(row)
    elif request.method in ("thread/revert", _INJECTION):
        thread = threads.use_thread(session, row.provider_id)
        if request.method == _INJECTION:
            injections.cancel(session, thread, request)
        else:
            thread.state.revert_before = None
        threads.release_if_idle(session, thread)
