"""Choosing what to publish of one connection's traffic. Only what is listed leaves the machine."""

import logging
from collections.abc import Callable
from typing import Any

from msgspec import Raw, Struct, UnsetType
from msgspec.json import encode

from itemfold.capture import allowlist
from itemfold.capture.allowlist import only
from itemfold.capture.bindings import Binding, binding_in
from itemfold.capture.catalogue import STANDARD
from itemfold.capture.markers import loss_marker, methods_named_in, thread_named_in
from itemfold.capture.rollouts.files import thread_named_by
from itemfold.capture.sent import SentMark
from itemfold.wire.codex import methods
from itemfold.wire.codex.envelopes import Envelope, RequestId, Subject, decode_envelope, decode_subject, subject_of
from itemfold.wire.codex.methods import NOTIFICATIONS, OPENING_REQUESTS, THREAD_OPENERS, TRACKED_REQUESTS
from itemfold.wire.codex.rollouts import UNREADABLE
from itemfold.wire.records import Direction

log = logging.getLogger("itemfold")

_READ_REQUESTS = TRACKED_REQUESTS | OPENING_REQUESTS | {methods.INITIALIZE, methods.LIST_MODELS}
_NEEDED = NOTIFICATIONS | TRACKED_REQUESTS | {methods.TURN_STARTED, methods.TURN_COMPLETED}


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
    is_interrupted: bool = False
    """Whether it ends that turn as interrupted."""
    view: str | None = None
    """The type of the item that it shows."""
    call: str | None = None
    """The id of that item, or of the call that a request is about."""
    opening: Opening | None = None
    binding: Binding | None = None
    mark: SentMark | None = None


class Request(Struct):
    """A client's request that waits for its reply."""

    method: str
    params: Raw
    subject: Subject
    binding: Binding | None = None
    source: str | None = None
    """The thread to resume or fork."""


class Traffic:
    """Selects what to publish. It remembers open requests, since only its request says what a reply is."""

    def __init__(
        self, bind: Callable[[str | None, Binding | None], None], on_reply: Callable[[Request, Raw, Subject], None]
    ) -> None:
        """Prepare to call `bind` for each request that opens a thread. It refuses the request by raising.

        `on_reply` gets each whole result, including the paths and settings that are never published.
        """
        self._bind, self._on_reply = bind, on_reply
        self._client_requests: dict[RequestId | None, Request] = {}
        self._server_requests: dict[RequestId | None, tuple[str, str | None, str | None]] = {}
        self.archived: list[str] = []
        """The threads that the server has unloaded by archiving them, until the pipeline takes note."""
        self.was_asked_for_a_tier = False
        """A client has asked for a service tier. If the model lacks that tier, only the rollout shows it again."""

    def open_requests(self) -> list[Request]:
        """Return the unanswered requests to start, resume or fork a thread."""
        return [request for request in self._client_requests.values() if request.method in THREAD_OPENERS]

    def claim(self, rpc_id: RequestId, thread: str, call: str) -> bool:
        """Return whether a request of the server's about this call is unanswered, and count it as answered."""
        method, *about = self._server_requests.get(rpc_id, (None, None, None))
        if is_waiting := about == [thread, None if method == methods.ELICITATION else call]:
            del self._server_requests[rpc_id]
        return is_waiting

    def select(self, direction: Direction, line: bytes, binding: Binding | None = None) -> Selected | None:
        line = line.strip()
        try:
            message = decode_envelope(line)
            if direction == "client":
                return self._request(message, line, binding) if message.method else self._answer(message, line)
            return self._notification(message, line) if message.method else self._reply(message)
        except UNREADABLE:
            if line:  # It could be anything, such as a login.
                log.warning("not publishing a line of %d bytes from the %s: it is not JSON-RPC", len(line), direction)
            return loss_of(direction, line)

    def _request(self, message: Envelope, line: bytes, binding: Binding | None) -> Selected | None:
        if message.id is None or (method := message.method) not in _READ_REQUESTS:
            return None
        request = Request(method, message.params, subject := subject_of(message))
        if method in THREAD_OPENERS:
            request.binding = binding or binding_in(message.params)
            if method != methods.START_THREAD:  # A rollout's path comes before an id.
                request.source = thread_named_by((_text(subject.path) or "").rpartition("/")[2]) or subject.thread_id
            self._bind(request.source, request.binding)
            self.was_asked_for_a_tier |= subject.service_tier not in STANDARD
        self._client_requests[message.id] = request
        if method not in TRACKED_REQUESTS or subject.thread_id is None:
            return None
        return Selected("client", _trimmed(message, line), method, subject.thread_id)

    def _answer(self, message: Envelope, line: bytes) -> Selected | None:
        if message.id not in self._server_requests:
            return None
        asked, thread, _ = self._server_requests.pop(message.id)
        if asked == methods.ELICITATION and message.result:
            line = encode({"id": message.id, "result": only(message.result, allowlist.ELICITED)})
        return Selected("client", line, None, thread)

    def _notification(self, message: Envelope, line: bytes) -> Selected | None:
        if not methods.is_published(method := message.method or "", has_id=message.id is not None):
            if method == methods.THREAD_ARCHIVED and (thread := subject_of(message).thread_id):
                self.archived.append(thread)
            return None
        if method == methods.THREAD_STARTED:
            return _announcement(_trimmed(message, line), method, decode_subject(message.params))
        item = (subject := subject_of(message)).item
        selected = Selected("server", _trimmed(message, line), method, subject.thread_id)
        selected.turn = _text(subject.named_turn)
        if method == methods.TURN_COMPLETED and subject.turn:
            selected.is_interrupted = subject.turn.status == "interrupted"
        if item:
            selected.children = tuple(filter(None, [*(item.receiver_thread_ids or ()), item.agent_thread_id]))
        if message.id is not None:
            selected.call = _text(subject.call_id or subject.item_id)
            self._server_requests[message.id] = method, subject.thread_id, selected.call
        elif method == methods.REQUEST_RESOLVED and isinstance(subject.request_id, RequestId):
            self._server_requests.pop(subject.request_id, None)
        elif item and method != methods.RAW_ITEM:
            selected.view, selected.call = _text(item.type), _text(item.id)
        return selected

    def _reply(self, reply: Envelope) -> Selected | None:
        if not (request := self._client_requests.pop(reply.id, None)):
            return None
        method, opens = request.method, request.method in THREAD_OPENERS and reply.result
        subject = decode_subject(reply.result) if opens else subject_of(reply)
        self._on_reply(request, reply.result, subject)
        thread, wants_raw_events = subject.thread, request.subject.experimental_raw_events is True
        opening = Opening(method, thread.path, wants_raw_events) if thread else None
        if opens and thread and opening:
            result, opening.is_idle = only(reply.result, allowlist.OPENED), thread.status == {"type": "idle"}
            result["thread"] |= {"isNew": True} if method == methods.START_THREAD else {}
            if selected := _announcement(encode({"id": reply.id, "result": result}), None, subject):
                selected.binding, selected.source, selected.opening = request.binding, request.source, opening
            return selected
        if opens or method not in TRACKED_REQUESTS or request.subject.thread_id is None:
            return None
        if reply.result:  # That of a revert repeats the whole thread.
            outcome = {"result": only(reply.result, allowlist.SAMPLED) if method == methods.SAMPLE else {}}
        else:
            outcome = {"error": only(reply.error, allowlist.ERROR) | {"message": ""}}
        return Selected("server", encode({"id": reply.id, **outcome}), None, request.subject.thread_id, opening=opening)


def _trimmed(message: Envelope, line: bytes) -> bytes:
    if not (fields := allowlist.PARAMS.get(message.method or "")):
        return line
    params = Raw(encode(only(message.params, fields)))
    return encode(Envelope(message.id, message.method, params, emitted_at_ms=message.emitted_at_ms))


def _announcement(value: bytes, method: str | None, subject: Subject) -> Selected | None:
    if not (thread := subject.thread):
        return None
    parent = thread.spawned_by or thread.forked_from_id
    return Selected("server", value, method, thread.id, True, parent, is_sub_agent=bool(thread.spawned_by))


def loss_of(direction: Direction, line: bytes) -> Selected | None:
    """Return a marker for a line that cannot be read, unless its bytes show that no history needs it."""
    named, thread = methods_named_in(line), thread_named_in(line)
    is_needed = _NEEDED.intersection(named) if named else line.startswith(b"{")
    return Selected(direction, loss_marker(thread, "unreadable"), None, thread) if is_needed else None


def _text(value: Any) -> str | None:
    return value if type(value) is str else None
