"""Lifecycle messages, passed on with every thread, turn, item and call id replaced by its public id.

Only the fields that wire/messages.py names are touched. Users' text and tools' data never are.
"""

from typing import Any
from zlib import crc32

from msgspec import UNSET

from itemfold.core.codex import reviews
from itemfold.core.codex.links import Linker
from itemfold.core.codex.reading import Incoming
from itemfold.core.history import compactions
from itemfold.core.history.context import note_hook
from itemfold.core.lifecycle import threads, turns
from itemfold.core.model.active import Thread
from itemfold.core.model.cursor import Cursor
from itemfold.core.model.open_work import ReplayPosition, ThreadState, Turn
from itemfold.core.model.rows import Request
from itemfold.core.model.session import Session
from itemfold.core.model.timeline import Timeline
from itemfold.core.turn import gaps
from itemfold.core.turn.server_requests import settle, wait_for_answer
from itemfold.wire.codex import methods, views
from itemfold.wire.codex.context import text_of
from itemfold.wire.codex.messages import AnyActivity, TurnInfo, View
from itemfold.wire.events import Activity
from itemfold.wire.shapes import MAX_ID_LENGTH

_LONGEST_NAME = 200


def fold_activity(session: Session, incoming: Incoming) -> None:
    method, ids = incoming.method, incoming.params
    if method == methods.TURN_STARTED:
        threads.branch_if_concurrent(session, ids.thread_id)
    thread = session.active.get(ids.thread_id or "") or _idle_thread(session, method, ids.thread_id or "")
    if method == methods.TURN_STARTED:
        _start_turn(session, thread, incoming)
        return
    turn = _turn_of(session, thread, method, ids)
    if turn.review and ids.item and ids.item.type == views.REVIEW_EXITED:
        reviews.end_review(session, thread, turn)
    if method == methods.TURN_COMPLETED:
        _complete_turn(session, thread, turn, incoming)
    else:
        pass_on(session, thread, turn, incoming)
    if thread.state.turn is None and thread.row.timeline:
        threads.release_if_idle(session, thread)


def _idle_thread(session: Session, method: str, provider_id: str) -> Thread:
    if methods.is_hook(method) and (row := threads.thread_row(session, provider_id)).timeline is None:
        # A sub-agent's hooks can run before its parent names it, so they say nothing about its timeline.
        return Thread(row, ThreadState(row.row, ReplayPosition()), Cursor(Timeline("")))
    return threads.use_thread(session, provider_id)


def _start_turn(session: Session, thread: Thread, incoming: Incoming) -> None:
    provider_id = incoming.params.turn_id or incoming.params.turn.id
    known = session.turn_rows.get((thread.row.row, provider_id))
    came_from_rollout = known is not None and known.rollout_only
    reviewed = next((t for t in (thread.state.turn, thread.state.aside) if t and t.review == "entered"), None)
    if reviewed and session.turn_at[reviewed.row].provider_id != provider_id:
        speaker, turn = reviews.start_review(session, thread, reviewed, provider_id)
    else:
        speaker, turn = thread, turns.start_turn(session, thread, provider_id)
    if writer := session.writers.get((session.thread_rows[thread.row.provider_id].row, incoming.connection)):
        session.change(session.turn_at[turn.row], writer=writer.row)
    if not came_from_rollout:
        session.change(session.turn_at[turn.row], after_items=incoming.items_before)
    if speaker.row.may_inherit:
        session.change(speaker.row, may_inherit=False)
        session.mark_incomplete(speaker.timeline.name, "unknown_beginning")
    if not came_from_rollout:
        _emit(Linker(session, speaker, turn), thread, turn, incoming)
    if speaker.row.source == "nowhere" and gaps.expects_raw_items(session, speaker, turn):
        gaps.mark_gap(session, speaker, turn)


def _complete_turn(session: Session, thread: Thread, turn: Turn, incoming: Incoming) -> None:
    row, ended = session.turn_at[turn.row], incoming.params.turn
    if turn.reviewer is not None:
        reviews.end_review(session, thread, turn, ended.status)
    if not (row.completed and row.whole) or (row.presumed_dead and ended.status != turns.INTERRUPTED):
        pass_on(session, thread, turn, incoming)
    turns.complete_turn(session, thread, turn, ended.status, ended.cause)


def pass_on(session: Session, thread: Thread, turn: Turn, incoming: Incoming) -> None:
    _emit(Linker(session, *reviews.speaker(session, thread, turn)), thread, turn, incoming)


def _emit(linker: Linker, thread: Thread, turn: Turn, incoming: Incoming) -> None:
    session, method, ids, params = linker.session, incoming.method, incoming.params, incoming.message.params or {}
    request, timeline = None, linker.thread.row.timeline
    if incoming.message.id is not None and (
        method == methods.ELICITATION or ids.call_id is not None or ids.item_id is not None
    ):
        request = _issue_request(linker, incoming)
        if request is None:
            session.output.rules.append("this request has been issued already")
            return
    if ids.thread_id is not None:
        params["threadId"] = session.thread_id(thread.row)
    if ids.turn_id is not None:
        params["turnId"] = session.turn_id(session.turn_at[turn.row])
    if ids.item_id is not None:
        named = request if ids.call_id is None else None
        params["itemId"] = named.public_call_id if named else _mention(linker, method, ids.item_id, params)
    if request and (ids.call_id is not None or method == methods.ELICITATION):
        params["callId"] = request.public_call_id
    elif ids.call_id is not None:
        params["callId"] = _mention(linker, method, ids.call_id, params)
    if ids.target_item_id is not None:
        params["targetItemId"] = _mention(linker, method, ids.target_item_id, params)
    if ids.review_id is not None:
        params["reviewId"] = linker.apart("item", "approvalReview", ids.review_id).public_id
    if ids.item:
        _replace_in_item(linker, method, ids.item, params["item"])
    if ids.turn:
        _replace_in_turn(linker, turn, ids.turn, params["turn"])
    if ids.run and ids.run.id is not None:
        # A hook's id has the provider's call id inside it.
        link = linker.started if method == methods.HOOK_STARTED else linker.completed
        params["run"]["id"] = link(views.HOOK, ids.run.id, {}).public_id
    if method == methods.HOOK_COMPLETED and ids.run:
        _note_hook(linker.turn, params["run"])
    elif ids.item and not incoming.message.rollout:
        _note_view(linker, ids.item.type, has_ended=method == methods.ITEM_COMPLETED)
    request_id, blobs = request.row if request else None, incoming.message.blobs or UNSET
    event = Activity(method=method, params=params, request_id=request_id, timeline=timeline, blobs=blobs)
    session.emit("activity", event)


def announce_answer(session: Session, thread: Thread, turn: Turn, rpc_id: int | str) -> None:
    """Say that an approval or a question no longer waits. A tool's own result says as much of a call."""
    if (request := session.requests_by_rpc_id.get((turn.row, rpc_id))) and request.method != methods.TOOL_CALL:
        params = {"threadId": session.thread_id(thread.row), "turnId": session.turn_id(session.turn_at[turn.row])}
        resolved, timeline = params | {"requestId": request.row}, reviews.speaker(session, thread, turn)[0].row.timeline
        session.emit("activity", Activity(method=methods.REQUEST_RESOLVED, params=resolved, timeline=timeline))


def announce_name(session: Session, incoming: Incoming) -> None:
    """Pass on a thread's new name. That of a thread which the session does not have is dropped."""
    row, name = session.thread_rows.get(incoming.params.thread_id), (incoming.params.thread_name or "")[:_LONGEST_NAME]
    if row and row.timeline and row.title != (checksum := crc32(name.encode())):
        session.change(row, title=checksum)
        params = {"threadId": session.thread_id(row), "threadName": name or None}
        session.emit("activity", Activity(method=methods.THREAD_NAMED, params=params, timeline=row.timeline))


def _note_hook(turn: Turn, run: dict[str, Any]) -> None:
    entries = run["entries"] if type(run.get("entries")) is list else []
    notes = [text_of([entry]) for entry in entries if type(entry) is dict and entry.get("kind") == "context"]
    note_hook(turn, notes, at_start=run.get("eventName") in ("sessionStart", "subagentStart"))


def _note_view(linker: Linker, view_type: str, *, has_ended: bool) -> None:
    session, thread, turn = linker.session, linker.thread, linker.turn
    if view_type == views.COMPACTION:
        turn.compacting, turn.compactions = not has_ended, turn.compactions or 0
        if has_ended:
            compactions.note_compaction_view(session, thread, turn)
    elif view_type == views.REVIEW_ENTERED and turn.review is None:
        turn.review = "entered"
    elif view_type in views.OF_RAW_ITEMS:
        turn.compacting &= view_type not in views.MESSAGES  # A summary is never shown.
        # A prompt comes raw before it is shown, and anything else before the next thing starts.
        if (view_type == views.PROMPT) if has_ended else not turn.has_raw_items:
            gaps.check_views(session, thread, turn)


def _turn_of(session: Session, thread: Thread, method: str, ids: AnyActivity) -> Turn:
    provider_id = ids.turn.id if ids.turn and ids.turn_id is None else ids.turn_id
    if provider_id is None:
        return thread.state.turn or Turn(turns.turn_row(session, thread.row, "").row)
    if thread.state.turn is None and methods.is_hook(method):
        # Hooks also run between turns, under ids that no `turn/completed` will end.
        return Turn(turns.turn_row(session, thread.row, provider_id).row)
    return turns.turn_for(session, thread, provider_id)


def _mention(linker: Linker, method: str, provider_id: str, params: dict[str, Any]) -> str:
    return linker.mentioned(views.view_named_by(method), provider_id, params).public_id


def _issue_request(linker: Linker, incoming: Incoming) -> Request | None:
    """Start waiting for the answer to a server request. A second delivery of one gives None."""
    session, turn, ids, params = linker.session, linker.turn, incoming.params, incoming.message.params
    rpc_id, view_type = incoming.message.id, views.view_named_by(incoming.method)
    assert rpc_id is not None
    call_id = ids.item_id if ids.call_id is None else ids.call_id
    earlier = session.requests_by_rpc_id.get((turn.row, rpc_id))
    if incoming.method == methods.ELICITATION:
        if earlier and earlier.method == methods.ELICITATION:
            return None
        link = linker.eliciting_call(params)
        return _wait(linker, incoming, link.public_id, link.provider_id)
    if earlier and (earlier.call_id, earlier.method) != (call_id, incoming.method):
        earlier = None
    if earlier and earlier.state == "waiting":
        return None
    public_call_id = linker.requested(view_type, call_id, params)
    if earlier and public_call_id in (None, earlier.public_call_id):
        return None
    return _wait(linker, incoming, public_call_id or linker.new_call(view_type, call_id, params), call_id)


def _wait(linker: Linker, incoming: Incoming, public_call_id: str, call_id: str) -> Request:
    session, turn, rpc_id = linker.session, linker.turn, incoming.message.id
    assert rpc_id is not None
    request = Request(
        len(session.rows), turn.row, rpc_id, incoming.connection, incoming.method, public_call_id, call_id
    )
    if turn is linker.thread.state.turn:
        wait_for_answer(session, turn, request)
    else:
        session.change(session.add(request), state="turn_ended")
    return request


def _replace_in_turn(linker: Linker, current: Turn, ids: TurnInfo, turn: dict[str, Any]) -> None:
    session, thread = linker.session, linker.thread.row
    row = session.turn_at[current.row]
    turn["id"] = session.turn_id(row if row.provider_id == ids.id else turns.turn_row(session, thread, ids.id))
    if (root_id := ids.root_turn_id) is not None:
        # A sub-agent's root turn is another thread's.
        root = session.turn_rows.get((thread.row, root_id)) or session.turn_rows.get((None, root_id))
        turn["rootTurnId"] = session.turn_id(root or turns.turn_row(session, thread, root_id))
    for index, view in enumerate(ids.items or ()):
        _replace_in_item(linker, "", view, turn["items"][index])


def _replace_in_item(linker: Linker, method: str, ids: View, item: dict[str, Any]) -> None:
    session, turn = linker.session, linker.turn
    view_type = views.ASYNC_ANSWER if ids.delivery == "async" else ids.type
    if ids.id is not None:
        if method == methods.ITEM_STARTED:
            link = linker.started(view_type, ids.id, item)
        elif method == methods.ITEM_COMPLETED:
            link = linker.completed(view_type, ids.id, item)
            if turn.waiting:
                settle(session, turn, "resolved", lambda request: request.public_call_id == link.public_id)
        else:
            link = linker.mentioned(view_type, ids.id, item)
        item["id"] = link.public_id
    _replace_threads(linker, ids, item)
    for index, fragment in enumerate(ids.fragments or ()):
        if fragment.hook_run_id is not None:
            item["fragments"][index]["hookRunId"] = linker.mentioned(views.HOOK, fragment.hook_run_id, {}).public_id


def _replace_threads(linker: Linker, ids: View, item: dict[str, Any]) -> None:
    session = linker.session
    if ids.sender_thread_id is not None:
        item["senderThreadId"] = _public_thread(session, ids.sender_thread_id)
    if ids.receiver_thread_ids:
        item["receiverThreadIds"] = [_public_agent(linker, ids, agent) for agent in ids.receiver_thread_ids]
    if ids.agent_thread_id is not None:
        item["agentThreadId"] = _public_agent(linker, ids, ids.agent_thread_id)
    if ids.agents_states:
        item["agentsStates"] = {_public_thread(session, agent): state for agent, state in ids.agents_states.items()}
    if ids.memory_citation and (cited := ids.memory_citation.thread_ids):
        item["memoryCitation"]["threadIds"] = [_public_thread(session, thread) for thread in cited]


def _public_thread(session: Session, provider_id: str) -> str:
    return session.thread_id(threads.thread_row(session, provider_id))


def _public_agent(linker: Linker, view: View, provider_id: str) -> str:
    session = linker.session
    row = threads.thread_row(session, provider_id)
    if row.timeline is None or row.model is None:
        session.change(row, model=_label(view.model) or row.model)
    if row.timeline is None:
        if row.source == "wire" and session.turn_at[linker.turn.row].gap and not linker.turn.has_raw_items:
            session.change(row, source="nowhere")
        threads.start_branch(session, row, "sub_agent", linker.thread.row, name=_label(view.agent_path))
        session.change(row, may_inherit=view.type == views.SUB_AGENT)
    return session.thread_id(row)


def _label(value: Any) -> str | None:
    return value if type(value) is str and 0 < len(value) <= MAX_ID_LENGTH else None
