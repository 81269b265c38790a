"""Choosing what to publish of one connection's traffic. Only what is listed leaves the machine."""

import logging
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.json import encode

from itemfold.wire.methods import NOTIFICATIONS, OPENING_REQUESTS, TRACKED_REQUESTS, is_activity
from itemfold.wire.records import Direction

log = logging.getLogger("itemfold")

RequestId = int | str
RAW_ITEM = "rawResponseItem/completed"
INJECTION = "thread/inject_items"
THREAD_OPENERS = OPENING_REQUESTS | {"thread/fork"}
UNREADABLE = (msgspec.DecodeError, RecursionError, UnicodeDecodeError)

KEPT_PARAMS = {
    "turn/start": ("threadId", "model"),
    "thread/fork": ("threadId", "lastTurnId", "beforeTurnId"),
}
"""These requests can also carry configuration, and so tokens."""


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

    @property
    def parent(self) -> str | None:
        return self.parent_thread_id or spawned_by(self.source) or self.forked_from_id


class Opened(Struct, omit_defaults=True):
    thread: Thread | None = None
    model: str | None = None


class _Item(Struct, rename="camel"):
    receiver_thread_ids: list[str] | None = None
    agent_thread_id: str | None = None


class _Subject(Struct, rename="camel"):
    thread_id: str | None = None
    item: _Item | None = None


class Selected(Struct):
    """A message to publish, and what it says about whose it is."""

    direction: Direction
    value: bytes
    method: str | None
    thread: str | None
    announced: bool = False
    """Whether it introduces its thread, with `parent` if that has one."""
    parent: str | None = None
    children: tuple[str, ...] = ()


def spawned_by(source: Any) -> str | None:
    """The parent that a sub-agent's `source` names, as the wire or a rollout spells it."""
    match source:
        case {"subAgent": {"thread_spawn": {"parent_thread_id": str(parent)}}}:
            return parent
        case {"subagent": {"thread_spawn": {"parent_thread_id": str(parent)}}}:
            return parent
    return None


class Traffic:
    """Remembers each side's open requests, since only its request says what a reply is."""

    def __init__(self) -> None:
        self._client_requests: dict[RequestId, tuple[str, str | None]] = {}
        self._server_requests: dict[RequestId, str | None] = {}

    @property
    def opening_thread(self) -> bool:
        return any(method in THREAD_OPENERS for method, _ in self._client_requests.values())

    def select(self, direction: Direction, line: bytes) -> Selected | None:
        line = line.strip()
        try:
            message = msgspec.json.decode(line, type=Message)
            return self._from_client(message, line) if direction == "client" else self._from_server(message, line)
        except UNREADABLE:
            if direction == "server" and RAW_ITEM.encode() in line[:64]:
                return Selected(direction, line, RAW_ITEM, None)  # The operator makes a dead letter of it.
            if line:
                # It could be anything, such as a login.
                log.warning("not publishing a line of %d bytes from the %s: it is not JSON-RPC", len(line), direction)
            return None

    def _from_client(self, message: Message, line: bytes) -> Selected | None:
        method = message.method
        if method is None:
            if message.id not in self._server_requests:
                return None
            return Selected("client", line, None, self._server_requests.pop(message.id))
        if message.id is None or not (method in TRACKED_REQUESTS or method in OPENING_REQUESTS):
            return None
        thread = _subject(message).thread_id
        self._client_requests[message.id] = method, thread
        if method in OPENING_REQUESTS or thread is None:
            return None
        if kept := KEPT_PARAMS.get(method):
            params = msgspec.json.decode(message.params, type=dict[str, Raw])
            trimmed = {name: params[name] for name in kept if name in params}
            line = encode({"id": message.id, "method": method, "params": trimmed})
        return Selected("client", line, method, thread)

    def _from_server(self, message: Message, line: bytes) -> Selected | None:
        method = message.method
        if method is None:
            return self._reply(message)
        if method == "thread/started":
            opened = msgspec.json.decode(message.params, type=Opened)
            message.params = Raw(encode(opened))
            return _announcement(message, opened)
        if method not in NOTIFICATIONS and not is_activity(method, has_id=message.id is not None):
            return None
        subject = _subject(message)
        if message.id is not None:
            self._server_requests[message.id] = subject.thread_id
        return Selected("server", line, method, subject.thread_id, children=_children(subject.item))

    def _reply(self, reply: Message) -> Selected | None:
        if reply.id not in self._client_requests:
            return None
        method, thread = self._client_requests.pop(reply.id)
        if method in THREAD_OPENERS and reply.result:
            opened = msgspec.json.decode(reply.result, type=Opened)
            reply.result = Raw(encode(opened))
            return _announcement(reply, opened)
        if method in OPENING_REQUESTS or thread is None:
            return None
        # An error's text can quote the request, and the result of a revert repeats the whole thread.
        outcome = {"result": {}} if reply.result else {"error": {"code": _error_code(reply), "message": ""}}
        return Selected("server", encode({"id": reply.id, **outcome}), None, thread)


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
    return Selected("server", encode(message), message.method, thread.id, announced=True, parent=thread.parent)


def _error_code(reply: Message) -> Raw | None:
    return msgspec.json.decode(reply.error, type=dict[str, Raw]).get("code")


class _Injected(Struct, rename="camel"):
    thread_id: str
    items: list[Raw]


def split_injection(line: bytes, limit: int) -> Iterator[bytes]:
    """Consecutive injections with the same items and request id. Only a part of one item can pass the limit."""
    message = msgspec.json.decode(line, type=Message)
    injected = msgspec.json.decode(message.params, type=_Injected)

    def part(items: list[Raw]) -> bytes:
        return encode({"id": message.id, "method": INJECTION, "params": _Injected(injected.thread_id, items)})

    room = limit - len(part([]))
    items: list[Raw] = []
    size = 0
    for item in injected.items:
        if items and size + len(item) > room:
            yield part(items)
            items, size = [], 0
        items.append(item)
        size += len(item) + len(",")
    yield part(items)
