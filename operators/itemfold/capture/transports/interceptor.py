"""What the tap does with each line of one client's connection, whichever transport carries it."""

import logging
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from msgspec.json import decode, encode

from itemfold.capture.holding import IsReady
from itemfold.capture.owners import OwnerError
from itemfold.capture.pipeline import Pipeline
from itemfold.capture.transports.outlet import NO_THREAD
from itemfold.wire.codex import methods
from itemfold.wire.codex.envelopes import RequestId, envelope_of, subject_of
from itemfold.wire.codex.rollouts import UNREADABLE
from itemfold.wire.records import Direction

log = logging.getLogger("itemfold")

INVALID_PARAMS = -32602
REMEMBERED_REQUESTS = 1024
MAX_LINE_BYTES = 1024 * 1024 * 1024
MODEL_LIST_WAIT_SECONDS, MODEL_LIST_FRESH_SECONDS = 2.0, 600

Offer = Callable[[Direction, bytes], IsReady | None]
Editor = Callable[[bytes], bytes]


class Wires(NamedTuple):
    """The functions through which a gate sends lines. They block, so it calls them from a thread of its own."""

    forward: Callable[[bytes], None]
    """Takes a client's line that was held, as if it came now."""
    to_server: Callable[[bytes], None]
    to_client: Callable[[bytes], None]


class Gate(Protocol):
    """Stands in front of an interceptor, and may keep a client's line while it talks to the server itself."""

    def holds(self, line: bytes) -> bool:
        """Return whether it has taken this line of the client's."""

    def hides(self, line: bytes) -> bool:
        """Return whether this line of the server's is for the gate alone."""

    def drain(self) -> None:
        """Wait until it holds no line."""


NewGate = Callable[[Wires], Gate]


class Refusal(Exception):
    """A request must not reach the server, and the client gets this reply in its place."""

    def __init__(self, reply: bytes) -> None:
        self.reply = reply


class Interceptor:
    """Offers each line for publishing, and asks the server for its model list when a service tier is in play."""

    def __init__(self, pipeline: Pipeline, edit: Editor | None = None, offer: Offer | None = None) -> None:
        """Prepare for one client. `edit` may change its lines, and `offer` replaces the pipeline's method."""
        self._pipeline, self._edit, self._offer = pipeline, edit, offer or pipeline.offer
        self._threads: dict[RequestId | None, str] = {}
        """The thread of each of the client's latest requests."""
        self._next_asking = 0.0
        self._own_requests: frozenset[bytes] = frozenset()
        """The ids of the tap's own requests that are unanswered. No client sees their replies."""

    def from_client(self, line: bytes) -> tuple[bytes | None, bytes, IsReady | None]:
        """Return any request of the tap's own to send first, the line to send, and when. Raises Refusal."""
        line = self._edit(line) if self._edit else line
        if (request := envelope_of(line)).method and request.id is not None:
            self._threads.pop(request.id, None)
            self._threads[request.id] = subject_of(request).named_thread or NO_THREAD
            if len(self._threads) > REMEMBERED_REQUESTS:
                del self._threads[next(iter(self._threads))]
        is_ready, now = self.offer("client", line), time.monotonic()
        if not (self._pipeline.needs_model_list and now >= self._next_asking and b'"threadId"' in line):
            return None, line, is_ready
        self._next_asking, own_id = now + MODEL_LIST_FRESH_SECONDS, f"itemfold-{uuid.uuid4()}"
        self._own_requests |= {own_id.encode()}
        own = encode({"id": own_id, "method": methods.LIST_MODELS, "params": {"includeHidden": True, "limit": 1000}})
        self.offer("client", own)

        def is_listed() -> bool:  # The list should come ahead of the turn's usage.
            return own_id.encode() not in self._own_requests or time.monotonic() > now + MODEL_LIST_WAIT_SECONDS

        return own, line, lambda: (not is_ready or is_ready()) and is_listed()

    def offer(self, direction: Direction, line: bytes) -> IsReady | None:
        """Offer a line as it is. Raises Refusal for a request that must not be passed on."""
        if len(line) > MAX_LINE_BYTES:
            log.error("not capturing a line of more than %d bytes", MAX_LINE_BYTES)
            line = line[:1024]  # Its start is enough to tell the operator of the loss.
        try:
            return self._offer(direction, line)
        except OwnerError as error:
            log.error("refusing a request: %s", error)
            refusal = {"code": INVALID_PARAMS, "message": f"itemfold refused the request: {error}"}
            raise Refusal(encode({"id": envelope_of(line).id, "error": refusal})) from None
        except Exception as error:  # The agent goes on, whatever happens to its recording.
            log.error("could not capture a line of %d bytes: %s", len(line), type(error).__name__)
        return None

    def is_own_reply(self, line: bytes) -> bool:
        """Return whether a line of the server's answers a request of the tap's own."""
        if answered := self._own_requests and {own_id for own_id in self._own_requests if own_id in line}:
            self._own_requests -= answered
        return bool(answered)

    def thread_of_client_line(self, line: bytes) -> str:
        message = envelope_of(line)
        return (message.method and subject_of(message).named_thread) or NO_THREAD

    def thread_of_server_line(self, line: bytes) -> str | None:
        """Name the thread of a server's line. A reply is about that of its request."""
        message = envelope_of(line)
        return subject_of(message).named_thread or (None if message.method else self._threads.get(message.id))


def with_raw_events(line: bytes) -> bytes:
    """Return a client's line, changed only if it would leave raw events off."""
    with suppress(*UNREADABLE, AttributeError, TypeError):  # A request of the wrong shape is the server's to refuse.
        if (method := envelope_of(line).method) in (methods.INITIALIZE, methods.START_THREAD):
            request = decode(line)
            params = request.get("params") or {}
            wanted = _initialize(params) if method == methods.INITIALIZE else params | {"experimentalRawEvents": True}
            if wanted != params:
                return encode(request | {"params": wanted}) + b"\n"
    return line


def _initialize(params: dict[str, Any]) -> dict[str, Any]:
    capabilities: dict[str, Any] = (params.get("capabilities") or {}) | {"experimentalApi": True}
    if muted := capabilities.get("optOutNotificationMethods"):
        capabilities["optOutNotificationMethods"] = [name for name in muted if not name.startswith("rawResponse")]
    return params | {"capabilities": capabilities}


class RawEventsWarning:
    """An editor that changes nothing, and says once that a client leaves raw events off."""

    _has_warned = False

    def __call__(self, line: bytes) -> bytes:
        if not self._has_warned and with_raw_events(line) != line:
            self._has_warned = True
            log.warning("with --no-rollouts and no raw events, histories will have no items: pass --raw-events")
        return line
