"""Lifecycle messages, passed on with every thread, turn, item and call id replaced by its public id.

Only the fields that wire/messages.py names are touched. Users' text and tools' data never are.
"""

from typing import Any

from itemfold.core import threads, turns
from itemfold.core.links import Linker
from itemfold.core.progress import Turn
from itemfold.core.reading import Incoming
from itemfold.core.rows import Request
from itemfold.core.session import Session, Thread
from itemfold.core.waiting import settle, wait_for_answer
from itemfold.wire.events import Activity
from itemfold.wire.messages import AnyActivity, TurnInfo, View


def fold_activity(session: Session, incoming: Incoming) -> None:
    method, ids, params = incoming.method, incoming.params, incoming.message.params or {}
    if method == "turn/started":
        threads.branch_if_concurrent(session, ids.thread_id)
    thread = threads.use_thread(session, ids.thread_id or "")
    turn = _turn_of(session, thread, method, ids)
    linker = Linker(session, thread, turn)

    request = None
    if incoming.message.id is not None and (ids.call_id is not None or ids.item_id is not None):
        request = _issue_request(linker, incoming)
        if request is None:
            session.output.rules.append("this request has been issued already")
            return
    if ids.thread_id is not None:
        params["threadId"] = session.thread_id(thread.row)
    if ids.turn_id is not None:
        params["turnId"] = session.turn_id(session.rows[turn.row])
    if ids.item_id is not None:
        named = request if ids.call_id is None else None
        params["itemId"] = named.public_call_id if named else _mention(linker, method, ids.item_id, params)
    if ids.call_id is not None:
        params["callId"] = request.public_call_id if request else _mention(linker, method, ids.call_id, params)
    if ids.target_item_id is not None:
        params["targetItemId"] = _mention(linker, method, ids.target_item_id, params)
    if ids.item:
        _replace_in_item(linker, method, ids.item, params["item"])
    if ids.turn:
        _replace_in_turn(linker, ids.turn, params["turn"])
    if ids.run and ids.run.id is not None:
        # A hook's id has the provider's call id inside it.
        link = linker.started if method == "hook/started" else linker.completed
        params["run"]["id"] = link("hook", ids.run.id, {}).public_id

    session.emit("activity", Activity(method=method, params=params, request_id=request.row if request else None))
    if method == "turn/completed":
        turns.complete_turn(session, thread, turn, ids.turn.status)
    if thread.state.turn is None:
        threads.release_if_idle(session, thread)


def _turn_of(session: Session, thread: Thread, method: str, ids: AnyActivity) -> Turn:
    provider_id = ids.turn.id if ids.turn and ids.turn_id is None else ids.turn_id
    if provider_id is None:
        return thread.state.turn or Turn(turns.turn_row(session, thread.row, "").row)
    if method == "turn/started":
        return turns.start_turn(session, thread, provider_id)
    if method.startswith("hook/") and thread.state.turn is None:
        # Hooks also run between turns, under ids that no `turn/completed` will end.
        return Turn(turns.turn_row(session, thread.row, provider_id).row)
    return turns.turn_for(session, thread, provider_id)


def _view_type(method: str) -> str:
    """`item/commandExecution/outputDelta` is about a `commandExecution`."""
    return "dynamicToolCall" if method == "item/tool/call" else method.split("/")[1]


def _mention(linker: Linker, method: str, provider_id: str, params: dict[str, Any]) -> str:
    return linker.mentioned(_view_type(method), provider_id, params).public_id


def _issue_request(linker: Linker, incoming: Incoming) -> Request | None:
    """Start waiting for the answer to a server request. A second delivery of one gives None."""
    session, turn, ids, params = linker.session, linker.turn, incoming.params, incoming.message.params
    rpc_id, view_type = incoming.message.id, _view_type(incoming.method)
    assert rpc_id is not None
    call_id = ids.item_id if ids.call_id is None else ids.call_id
    earlier = session.requests_by_rpc_id.get((turn.row, rpc_id))
    if earlier and (earlier.call_id, earlier.method) != (call_id, incoming.method):
        earlier = None
    if earlier and earlier.state == "waiting":
        return None
    public_call_id = linker.requested(view_type, call_id, params)
    if earlier and public_call_id in (None, earlier.public_call_id):
        return None
    public_call_id = public_call_id or linker.new_call(view_type, call_id, params)
    request = Request(
        len(session.rows), turn.row, rpc_id, incoming.connection, incoming.method, public_call_id, call_id
    )
    if turn is linker.thread.state.turn:
        wait_for_answer(session, turn, request)
    else:
        request.state = "turn_ended"
        session.add(request)
    return request


def _replace_in_turn(linker: Linker, ids: TurnInfo, turn: dict[str, Any]) -> None:
    session, thread = linker.session, linker.thread.row
    turn["id"] = session.turn_id(turns.turn_row(session, thread, ids.id))
    if (root_id := ids.root_turn_id) is not None:
        # A sub-agent's root turn is another thread's.
        root = session.turn_rows.get((thread.row, root_id)) or session.turn_rows.get((None, root_id))
        turn["rootTurnId"] = session.turn_id(root or turns.turn_row(session, thread, root_id))
    for index, view in enumerate(ids.items or ()):
        _replace_in_item(linker, "", view, turn["items"][index])


def _replace_in_item(linker: Linker, method: str, ids: View, item: dict[str, Any]) -> None:
    session, turn = linker.session, linker.turn
    if ids.type == "contextCompaction" and method:
        turn.compacting = method == "item/started"
    if ids.id is not None:
        if method == "item/started":
            link = linker.started(ids.type, ids.id, item)
        elif method == "item/completed":
            link = linker.completed(ids.type, ids.id, item)
            if turn.waiting:
                settle(session, turn, "resolved", lambda request: request.public_call_id == link.public_id)
        else:
            link = linker.mentioned(ids.type, ids.id, item)
        item["id"] = link.public_id
    _replace_threads(linker, ids, item)
    for index, fragment in enumerate(ids.fragments or ()):
        if fragment.hook_run_id is not None:
            item["fragments"][index]["hookRunId"] = linker.mentioned("hook", fragment.hook_run_id, {}).public_id


def _replace_threads(linker: Linker, ids: View, item: dict[str, Any]) -> None:
    session = linker.session
    if ids.sender_thread_id is not None:
        item["senderThreadId"] = _public_thread(session, ids.sender_thread_id)
    if ids.receiver_thread_ids:
        item["receiverThreadIds"] = [_public_agent(linker, agent) for agent in ids.receiver_thread_ids]
    if ids.agent_thread_id is not None:
        item["agentThreadId"] = _public_agent(linker, ids.agent_thread_id)
    if ids.agents_states:
        item["agentsStates"] = {_public_thread(session, agent): state for agent, state in ids.agents_states.items()}
    if ids.memory_citation and (cited := ids.memory_citation.thread_ids):
        item["memoryCitation"]["threadIds"] = [_public_thread(session, thread) for thread in cited]


def _public_thread(session: Session, provider_id: str) -> str:
    return session.thread_id(threads.thread_row(session, provider_id))


def _public_agent(linker: Linker, provider_id: str) -> str:
    session = linker.session
    row = threads.thread_row(session, provider_id)
    if row.timeline is None:
        threads.start_branch(session, row, "sub_agent", linker.thread.row)
    return session.thread_id(row)
