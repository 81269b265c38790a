"""The tap's own request for the server's model list. Few clients ask for it, and none sees the answer."""

import time
import uuid

from msgspec.json import encode

from itemfold.capture.holding import IsReady
from itemfold.capture.publisher import Publisher
from itemfold.wire.codex import methods

WAIT_SECONDS = 2.0
FRESH_SECONDS = 600


class ModelListRequest:
    """Asks when a service tier is in play, and recognizes the answer."""

    def __init__(self, publisher: Publisher) -> None:
        self._publisher, self._next_at = publisher, 0.0
        self._open: set[bytes] = set()

    @property
    def is_open(self) -> bool:
        return bool(self._open)

    def before(self, line: bytes) -> bytes | None:
        """Return the request to send ahead of this line of a client's, if a service tier calls for one."""
        if not self._publisher.needs_model_list or time.monotonic() < self._next_at or b'"threadId"' not in line:
            return None
        self._next_at, request_id = time.monotonic() + FRESH_SECONDS, f"itemfold-{uuid.uuid4()}"
        self._open = self._open | {request_id.encode()}
        return encode(
            {"id": request_id, "method": methods.LIST_MODELS, "params": {"includeHidden": True, "limit": 1000}}
        )

    def hold(self, is_ready: IsReady | None) -> IsReady:
        """Make the client's line wait a moment for the answer too, so that it comes ahead of the turn's usage."""
        asked, deadline = set(self._open), time.monotonic() + WAIT_SECONDS
        return lambda: (not is_ready or is_ready()) and (asked.isdisjoint(self._open) or time.monotonic() > deadline)

    def take_answer(self, line: bytes) -> bool:
        """Return whether this line of the server's is the answer."""
        if not self._open:
            return False
        answered = {request_id for request_id in tuple(self._open) if request_id in line}
        self._open = self._open - answered
        return bool(answered)
