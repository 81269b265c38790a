"""Saying at once that a tap on standard input will see nothing."""

import logging
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

log = logging.getLogger("itemfold")

_FOLLOW = "`itemfold publish --follow CODEX_HOME` publishes from Codex's files"
_SOCKETS = "`itemfold tap --listen URL --upstream URL` stands in front of a socket"


def check_command(command: Sequence[str]) -> None:
    words = [part for word in command for part in (word.split("=", 1) if word.startswith("--listen=") else [word])]
    if "app-server" in words:
        listens = any(flag == "--listen" and not url.startswith("stdio") for flag, url in pairwise(words))
        if listens or {"proxy", "daemon"} & set(words):
            log.error("NOT CAPTURING: this server's traffic is no JSON on standard input. %s", _SOCKETS)
    elif any(Path(word).name.startswith("codex") for word in words):
        log.error("NOT CAPTURING: this command is no `codex app-server`. %s", _FOLLOW)


def is_other_protocol(start: bytes) -> bool:
    """Whether a client's first bytes are an HTTP request, as a WebSocket begins with. No more of it is lines."""
    if found := start.startswith(b"GET "):
        log.error("NOT CAPTURING: the client speaks WebSocket. %s", _SOCKETS)
    return found
