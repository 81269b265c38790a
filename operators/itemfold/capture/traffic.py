"""Choosing what to publish of one connection's traffic. Only what is listed leaves the machine."""

import logging
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType
from msgspec.json import encode

from itemfold.capture.bindings import Binding, binding_in
from itemfold.capture.catalogue import STANDARD, Catalogue, asks_for_all_models
from itemfold.capture.homes import thread_named_by
from itemfold.capture.markers import loss_marker, methods_named_in, thread_named_in
from itemfold.capture.sent import SentMark
from itemfold.wire.codex import methods
from itemfold.wire.codex.messages import Sampled, spawned_by
from itemfold.wire.codex.methods import NOTIFICATIONS, OPENING_REQUESTS, TRACKED_REQUESTS, is_activity
from itemfold.wire.codex.rollouts import UNREADABLE
from itemfold.wire.records import Direction

log = logging.getLogger("itemfold")

RequestId = int | str
THREAD_OPENERS = OPENING_REQUESTS | {methods.FORK}

KEPT_PARAMS = {
    methods.START_TURN: ("threadId", "model", "serviceTier", "serviceTierForTurn"),
    methods.FORK: ("threadId", "lastTurnId", "beforeTurnId"),
    methods.SAMPLE: ("threadId", "model"),
}
"""These requests can also carry configuration, and so tokens, or a prompt that is no part of a history."""


class Message(Struct, rename="camel", omit_defaults=True):
    id: RequestId | None = None
    method: str | None = None
    params: Raw = Raw()
    result: Raw = Raw()
    error: Raw = Raw()
    emitted_at_ms: Raw = Raw()


class Thread(Struct, rename="camel", omit_defaults=True):
    """The fields of a thread that are published. The rest name paths and Git remotes."""

    id: str
    forked_from_id: str | None = None
    parent_thread_id: str | None = None
    source: Any = None
    model: str | None = None
    status: Any = None
    agent_role: str | None = None
    agent_nickname: str | None = None
    is_new: bool = False

    @property
    def parent(self) -> str | None:
        return self.parent_thread_id or spawned_by(self.source) or self.forked_from_id


class Opened(Struct, rename="camel", omit_defaults=True):
    thread: Thread | None = None
    model: str | None = None
    service_tier: str | None = None


class _Settings(Struct, rename="camel", omit_defaults=True):
    model: str | None = None
    service_tier: str | None = None


class _SettingsUpdated(Struct, rename="camel"):
    thread_id: str
    thread_settings: _Settings


class _Mode(Struct, omit_defaults=True):
    settings: _Settings | None = None


class _TurnOptions(Struct, rename="camel", omit_defaults=True):
    collaboration_mode: _Mode | None = None
    additional_context: dict[str, Any] | None = None


class _Stored(Struct):
    path: str | UnsetType | None = UNSET


class _Local(Struct, rename="camel"):
    """What a reply says about this machine. It is used, and never published."""

    thread: _Stored | None = None
    codex_home: str | None = None
    user_agent: str = ""


class _Named(Struct):
    id: Any = None


class _Item(Struct, rename="camel"):
    type: Any = None
    id: Any = None
    receiver_thread_ids: list[str] | None = None
    agent_thread_id: str | None = None


class _Subject(Struct, rename="camel"):
    thread_id: str | None = None
    item: _Item | None = None
    turn_id: Any = None
    turn: _Named | None = None
    call_id: Any = None
    item_id: Any = None
    experimental_raw_events: Any = None
    request_id: Any = None
    path: Any = None
    service_tier: Any = None
    binding: Any = None

    @property
    def source(self) -> str | None:
        """The thread to resume or fork. A rollout's path comes before an id."""
        return (type(self.path) is str and thread_named_by(self.path.rpartition("/")[2])) or self.thread_id


class Opening(Struct):
    """How a thread was opened, or went on in a new file."""

    method: str
    path: str | UnsetType | None
    """Its rollout. None for an ephemeral thread."""
    wants_raw_events: bool = False
    is_idle: bool = False


class Selected(Struct):
    """A message to publish, and what it says about whose it is."""

    direction: Direction
    value: bytes
    method: str | None
    thread: str | None
    announced: bool = False
    """Whether it introduces its thread, with `parent` if that has one."""
    parent: str | None = None
    is_sub_agent: bool = False
    source: str | None = None
    """For a reply, the thread that the client asked to resume or fork."""
    children: tuple[str, ...] = ()
    turn: str | None = None
    view: str | None = None
    """The type of the item that it shows."""
    call: str | None = None
    """The id of that item, or of the call that a request is about."""
    opening: Opening | None = None
    binding: Binding | None = None
    mark: SentMark | None = None


class Traffic:
    """Selects what to publish. It remembers open requests, since only its request says what a reply is."""

    def __init__(self, bind: Callable[[str | None, Binding | None], None]) -> None:
        """`bind` is asked about each request that opens a thread, and may refuse it by raising."""
        self._bind = bind
        self._client_requests: dict[RequestId, tuple[str, _Subject]] = {}
        self._server_requests: dict[RequestId, tuple[str, str | None, str | None]] = {}
        self.codex_home: str | None = None
        self.version: str | None = None
        self.was_asked_for_a_tier = False
        """The reply does not repeat a tier that the model lacks, but the rollout does."""
        self.catalogue: Catalogue | None = None
        """The server's whole model list, once it has sent one."""

    @property
    def opening_thread(self) -> bool:
        return any(method in THREAD_OPENERS for method, _ in self._client_requests.values())

    @property
    def binding_thread(self) -> bool:
        return any(request.binding for _, request in self._client_requests.values())

    def claim(self, rpc_id: RequestId, thread: str, call: str) -> bool:
        """Take the answering of a request of the server's, if it is about this call and still waits."""
        method, *about = self._server_requests.get(rpc_id, (None, None, None))
        if is_waiting := about == [thread, None if method == methods.ELICITATION else call]:
            del self._server_requests[rpc_id]
        return is_waiting

    def select(self, direction: Direction, line: bytes, binding: Binding | None = None) -> Selected | None:
        line = line.strip()
        try:
            message = msgspec.json.decode(line, type=Message)
            if direction == "client":
                return self._from_client(message, line, binding)
            return self._from_server(message, line)
        except UNREADABLE:
            if line:
                # It could be anything, such as a login.
                log.warning("not publishing a line of %d bytes from the %s: it is not JSON-RPC", len(line), direction)
            return _loss_of(direction, line)

    def _from_client(self, message: Message, line: bytes, binding: Binding | None) -> Selected | None:
        method = message.method
        if method is None:
            if message.id not in self._server_requests:
                return None
            asked, thread, _ = self._server_requests.pop(message.id)
            if asked == methods.ELICITATION and message.result:  # What a person filled in may be a password.
                action = msgspec.json.decode(message.result, type=dict[str, Raw]).get("action")
                line = encode({"id": message.id, "result": {"action": action}})
            return Selected("client", line, None, thread)
        if message.id is None or not (
            method in TRACKED_REQUESTS
            or method in OPENING_REQUESTS
            or method == methods.INITIALIZE
            or (method == methods.LIST_MODELS and asks_for_all_models(message.params))
        ):
            return None
        subject = _subject(message)
        subject.binding = (binding or binding_in(message.params)) if method in THREAD_OPENERS else None
        if method in THREAD_OPENERS:
            if method == methods.START_THREAD:
                subject.thread_id = subject.path = None
            self._bind(subject.source, subject.binding)
            self.was_asked_for_a_tier |= subject.service_tier not in STANDARD
        self._client_requests[message.id], thread = (method, subject), subject.thread_id
        if method in OPENING_REQUESTS or thread is None:
            return None
        if kept := KEPT_PARAMS.get(method):
            params = msgspec.json.decode(message.params, type=dict[str, Raw])
            trimmed = {name: params[name] for name in kept if name in params}
            more = _turn_options(message) if method == methods.START_TURN else {}
            line = encode({"id": message.id, "method": method, "params": trimmed | more})
        return Selected("client", line, method, thread)

    def _from_server(self, message: Message, line: bytes) -> Selected | None:
        method = message.method
        if method is None:
            return self._reply(message)
        if method == methods.THREAD_STARTED:
            opened = msgspec.json.decode(message.params, type=Opened)
            message.params = Raw(encode(opened))
            return _announcement(message, opened)
        if method not in NOTIFICATIONS and not is_activity(method, has_id=message.id is not None):
            return None
        if method == methods.SETTINGS_UPDATED:
            message.params = Raw(encode(msgspec.json.decode(message.params, type=_SettingsUpdated)))
            line = encode(message)
        subject = _subject(message)
        selected = Selected("server", line, method, subject.thread_id, children=_children(subject.item))
        selected.turn = _text(subject.turn_id or (subject.turn and subject.turn.id))
        if message.id is not None:
            selected.call = _text(subject.call_id or subject.item_id)
            self._server_requests[message.id] = method, subject.thread_id, selected.call
        elif method == methods.REQUEST_RESOLVED and isinstance(subject.request_id, RequestId):
            self._server_requests.pop(subject.request_id, None)
        elif subject.item and method != methods.RAW_ITEM:
            selected.view, selected.call = _text(subject.item.type), _text(subject.item.id)
        return selected

    def _reply(self, reply: Message) -> Selected | None:
        if reply.id not in self._client_requests:
            return None
        method, request = self._client_requests.pop(reply.id)
        if method == methods.LIST_MODELS:
            self.catalogue = Catalogue.from_reply(reply.result, self.version) or self.catalogue
        thread, local = request.thread_id, _local(reply)
        self.codex_home = local.codex_home or self.codex_home
        self.version = local.user_agent.partition("/")[2].partition(" ")[0] or self.version
        opening = local.thread and Opening(method, local.thread.path, request.experimental_raw_events is True)
        if method in THREAD_OPENERS and reply.result:
            opened = msgspec.json.decode(reply.result, type=Opened)
            if opened.thread:
                opened.thread.is_new = method == methods.START_THREAD
            reply.result = Raw(encode(opened))
            if (selected := _announcement(reply, opened)) and opened.thread:
                selected.binding, selected.source, selected.opening = request.binding, request.source, opening or None
                if opening:
                    opening.is_idle = opened.thread.status == {"type": "idle"}
            return selected
        if method in OPENING_REQUESTS or thread is None:
            return None
        # An error's text can quote the request, and the result of a revert repeats the whole thread.
        result: object = (
            msgspec.json.decode(reply.result, type=Sampled) if method == methods.SAMPLE and reply.result else {}
        )
        outcome = {"result": result} if reply.result else {"error": {"code": _error_code(reply), "message": ""}}
        return Selected("server", encode({"id": reply.id, **outcome}), None, thread, opening=opening or None)


def _loss_of(direction: Direction, line: bytes) -> Selected | None:
    """Return a marker for a line that cannot be read, unless its bytes show that no history needs it."""
    named = methods_named_in(line)
    needed = methods.NOTIFICATIONS | methods.TRACKED_REQUESTS | {methods.TURN_STARTED, methods.TURN_COMPLETED}
    if not (needed.intersection(named) if named else line.startswith(b"{")):
        return None
    thread = thread_named_in(line)
    return Selected(direction, loss_marker(thread, "unreadable"), None, thread)


def _text(value: Any) -> str | None:
    return value if type(value) is str else None


def _local(reply: Message) -> _Local:
    try:
        return msgspec.json.decode(reply.result or b"{}", type=_Local)
    except msgspec.ValidationError:
        return _Local()


def _turn_options(request: Message) -> dict[str, Any]:
    """Return the model of a collaboration mode, and the names under which the client gives context."""
    try:
        options = msgspec.json.decode(request.params, type=_TurnOptions)
    except msgspec.ValidationError:
        return {}
    if options.additional_context:
        options.additional_context = dict.fromkeys(options.additional_context)
    kept: dict[str, Any] = msgspec.to_builtins(options)
    return kept


def _subject(message: Message) -> _Subject:
    try:
        return msgspec.json.decode(message.params or b"{}", type=_Subject)
    except msgspec.ValidationError:
        return _Subject()


def _children(item: _Item | None) -> tuple[str, ...]:
    return tuple(filter(None, [*(item.receiver_thread_ids or ()), item.agent_thread_id])) if item else ()


def _announcement(message: Message, opened: Opened) -> Selected | None:
    if not (thread := opened.thread):
        return None
    selected = Selected("server", encode(message), message.method, thread.id, announced=True, parent=thread.parent)
    selected.is_sub_agent = bool(thread.parent_thread_id or spawned_by(thread.source))
    return selected


def _error_code(reply: Message) -> Raw | None:
    return msgspec.json.decode(reply.error, type=dict[str, Raw]).get("code")
