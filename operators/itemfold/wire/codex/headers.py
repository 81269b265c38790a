"""Reading a rollout's header, and editing it to be sent or restored."""

import re
from collections.abc import Callable
from contextlib import suppress

from msgspec.json import decode

from itemfold.wire.codex.rollouts import UNREADABLE, Header, RolloutLine
from itemfold.wire.jsontext import decode_object, encode

_CREDENTIALS = re.compile(r"(?<=://)(?!git@)(?:[^/]*@|[^/:]*:(?!\d+/)[^@]*@)|^[^/]*:(?!//)[^/]*@|[?#].*", re.DOTALL)


def as_header(text: bytes | str) -> Header | None:
    with suppress(*UNREADABLE):
        line = decode(text, type=RolloutLine)
        return decode(line.payload, type=Header) if line.type == "session_meta" else None
    return None


def without_credentials(line: bytes) -> bytes:
    """Return a header whose Git URL has no user, password or query."""
    header = decode_object(line)
    match header:
        case {"payload": {"git": {"repository_url": str(url)} as git}} if _CREDENTIALS.search(url):
            git["repository_url"] = _CREDENTIALS.sub("", url)
            return encode(header)
    return line


def as_one_file(first: bytes, last: bytes, cwd: str, provider: Callable[[], str]) -> bytes:
    """Return the header for a file with a whole log, from the thread's first and last headers in that log.

    A header that was made from a history gets this worker's folder and model provider. Codex needs both to resume.
    """
    began, header = decode_object(first), decode_object(last)
    payload = header["payload"] | {"timestamp": began["payload"]["timestamp"]}
    if payload.pop("history_base", None) is None and "cwd" in payload:
        return last
    payload["itemfold_merged_until"] = header["payload"]["timestamp"]
    if "cwd" not in payload:
        payload = {"model_provider": provider()} | payload | {"cwd": cwd}
    ordinal = {"ordinal": 0} if "ordinal" in header else {}
    return encode(header | ordinal | {"timestamp": began["timestamp"], "payload": payload})


def placeholder(header: bytes) -> bytes:
    """Return a line that says nothing, and keeps a later header's ordinal. Codex loads nothing before such a header."""
    return encode(decode_object(header) | {"type": "event_msg", "payload": {"type": "token_count", "info": None}})
