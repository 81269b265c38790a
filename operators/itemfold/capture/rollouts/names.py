"""Reads the names that people gave their threads. Codex keeps them in the home's index, and not in the rollouts."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from msgspec import Struct
from msgspec.json import decode, encode

from itemfold.capture.lines import read_lines
from itemfold.capture.rollouts.files import Rollout, home_around
from itemfold.wire.codex import methods

_LONGEST_LINE = 64 * 1024


class _Named(Struct):
    id: str
    thread_name: str


def name_message(rollout: Rollout) -> bytes | None:
    """Return the notification that gives a rollout's thread its latest name, if it has one."""
    home, header = rollout.home or home_around(rollout.path), rollout.header
    with suppress(OSError):
        if home and (name := _names(index := home / "session_index.jsonl", index.stat().st_mtime_ns).get(header.id)):
            params, time_ms = {"threadId": header.id, "threadName": name}, round(header.timestamp.timestamp() * 1000)
            return encode({"method": methods.THREAD_NAMED, "params": params, "emittedAtMs": max(time_ms, 0)})
    return None


@lru_cache(maxsize=4)
def _names(index: Path, _changed_at: int) -> dict[str, str]:
    names = {}
    with index.open("rb") as file:
        for _, line, _ in read_lines(file, _LONGEST_LINE):
            with suppress(ValueError, RecursionError):
                named = decode(line, type=_Named)
                names[named.id] = named.thread_name
    return names
