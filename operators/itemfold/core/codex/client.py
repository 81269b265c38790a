"""The client's requests, and the server's replies to them."""

from typing import Any

from itemfold.core.codex.addressing import name_for, note_opening
from itemfold.core.codex.reading import Incoming
from itemfold.core.history.context import note_application_tags
from itemfold.core.lifecycle import client_requests, threads, turns
from itemfold.core.lifecycle.cuts import items_at_fork
from itemfold.core.lifecycle.takeovers import before_fork
from itemfold.core.lifecycle.threads import Opening
from itemfold.core.lifecycle.writers import is_outranked
from itemfold.core.model.open_work import ClientRequest
from itemfold.core.model.pending import Ask, RequestKey
from itemfold.core.model.rows import ThreadRow
from itemfold.core.model.session import Session
from itemfold.core.turn import server_requests
from itemfold.core.turn.responses import count_sample
from itemfold.wire.codex.messages import Sampled, ThreadOpened, looks_like_an_answer, spawned_by
from itemfold.wire.events import Usage


def _key(incoming: Incoming) -> RequestKey:
    return incoming.message.id, incoming.connection


def start_turn(session: Session, incoming: Incoming) -> None:
    params, row = incoming.params, session.thread_rows.get(incoming.params.thread_id)
    session.pending.note_id_in_use(_key(incoming), Ask.TURN)
    note_application_tags(session, list(params.additional_context or ()))
    mode = params.collaboration_mode and params.collaboration_mode.settings
    model = (mode and mode.model) or params.model
    if row and (model or params.service_tier or params.service_tier_for_turn):
        client_requests.choose_model(
            session, _key(incoming), row, model, params.service_tier, params.service_tier_for_turn
        )


def sample(session: Session, incoming: Incoming) -> None:
    row = threads.thread_row(session, incoming.params.thread_id)
    settings = incoming.params.model or row.model, row.service_tier
    session.await_reply(_key(incoming), Ask.SAMPLE, row).earlier_settings = settings


def inject(session: Session, incoming: Incoming) -> None:
    thread = threads.use_thread(session, incoming.params.thread_id)
    client_requests.inject(session, _key(incoming), thread, incoming.copies, incoming.inherited)


def revert(session: Session, incoming: Incoming) -> None:
    thread = threads.use_thread(session, incoming.params.thread_id)
    client_requests.revert(session, _key(incoming), thread, incoming.params.before_turn_id)


def rollback(session: Session, incoming: Incoming) -> None:
    row = threads.thread_row(session, incoming.params.thread_id)
    session.await_reply(_key(incoming), Ask.ROLLBACK, row, incoming.params.num_turns)


def fork(session: Session, incoming: Incoming) -> None:
    params = incoming.params
    source = threads.thread_row(session, params.thread_id)
    before_fork(session, source)
    position, undone = threads.fork_point(session, source, params.before_turn_id, params.last_turn_id)
    if position and (rollout := incoming.message.rollout):
        names_turn = bool(params.before_turn_id or params.last_turn_id)
        position = min(position, items_at_fork(session, source, rollout, names_turn=names_turn))
    session.await_reply(_key(incoming), Ask.FORK, source, position).undone_compactions = undone


def open_thread(session: Session, incoming: Incoming, *, is_new: bool) -> ThreadRow:
    """Open a thread, and put it on a timeline.

    `is_new` says that the wire begins the thread, which a backfill may have given already.
    """
    opened: ThreadOpened = incoming.params
    info = opened.thread
    note_opening(session, incoming, is_new=is_new)
    if is_new:
        threads.rewind(session, info.id)
    parent, source = (
        name_for(session, thread, incoming.connection)
        for thread in (info.parent_thread_id or spawned_by(info.source), info.forked_from_id)
    )
    if source in session.thread_rows and threads.thread_row(session, info.id).timeline is None:
        before_fork(session, session.thread_rows[source])
    opening = Opening(info.id, opened.model or info.model, parent, source, info.agent_role, info.agent_nickname)
    row = threads.open_thread(session, opening)
    if opened.model:
        session.change(row, service_tier=opened.service_tier)
    threads.place_thread(session, row, opening)
    return row


def reply(session: Session, incoming: Incoming) -> None:
    message, direction = incoming.message, incoming.direction
    if message.id is None:
        return
    if direction == "client" or (direction is None and looks_like_an_answer(message.result)):
        server_requests.note_direct_answer(session, message.id, incoming.connection)
        return
    if type(incoming.params) is ThreadOpened:
        _thread_loaded(session, incoming, message.result["thread"])
    elif type(message.result) is dict and "userAgent" in message.result:  # A new server greets its client.
        session.pending.forget_connection(incoming.connection)
    while request := session.pending.take_answered(_key(incoming)):
        if request.method == Ask.SAMPLE:
            _count_sample(session, request, incoming.params)
        elif message.error is not None:
            client_requests.refuse(session, request)
        elif _may_confirm_a_cut(message.result):
            client_requests.confirm(session, request)


def _count_sample(session: Session, request: ClientRequest, result: object) -> None:
    if isinstance(result, Sampled) and request.earlier_settings:
        used, made = result.input_tokens or 0, result.output_tokens or 0
        usage = Usage(used, result.cached_input_tokens or 0, made, total_tokens=used + made)
        turn = turns.turn_row(session, session.thread_at[request.thread], result.source_turn_id)
        name = f"{request.connection} {request.rpc_id}"
        count_sample(session, turn, result.response_id, name, usage, *request.earlier_settings)


def _thread_loaded(session: Session, incoming: Incoming, thread: dict[str, Any]) -> None:
    # A tap says that a thread is new. A server shows it only by having no prompt to preview.
    row = open_thread(session, incoming, is_new=thread.get("isNew") is True or thread.get("preview") == "")
    if is_outranked(session, session.writers[row.row, incoming.connection]):
        return
    threads.note_loaded(session, row, incoming.connection, is_idle=thread.get("status") == {"type": "idle"})


def _may_confirm_a_cut(result: Any) -> bool:
    """Whether this may be the reply to a revert or a rollback.

    The server sends the thread back, and a tap leaves that out.
    """
    return not result or (type(result) is dict and "thread" in result and "model" not in result)
