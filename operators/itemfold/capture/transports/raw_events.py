"""Asking for raw events on a client's behalf, which takes a change to two of its requests."""

import logging
from contextlib import suppress
from typing import Any

from msgspec.json import decode, encode

from itemfold.capture.traffic import Message
from itemfold.wire.codex import methods
from itemfold.wire.codex.rollouts import UNREADABLE

log = logging.getLogger("itemfold")


def with_raw_events(line: bytes) -> bytes:
    """Return a client's line, changed only if it would leave raw events off."""
    with suppress(*UNREADABLE, AttributeError, TypeError):  # A request of the wrong shape is the server's to refuse.
        method = decode(line, type=Message).method
        if method in (methods.INITIALIZE, methods.START_THREAD):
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
    """Says once that a client leaves raw events off."""

    def __init__(self) -> None:
        self._warned = False

    def check(self, line: bytes) -> None:
        if not self._warned and with_raw_events(line) != line:
            self._warned = True
            log.warning("with --no-rollouts and no raw events, histories will have no items: pass --raw-events")
