"""Chooses, by the headers of rollouts alone, which sessions to read and in what order."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from pathlib import Path

from itemfold.capture.owners import OwnerError
from itemfold.capture.rollouts.families import Family, find_families
from itemfold.capture.rollouts.files import Rollout, open_rollout
from itemfold.capture.rollouts.owners import OwnerOptions
from itemfold.wire.records import MAX_RECORD_BYTES
from itemfold.wire.session_ids import requested_id

Order = Callable[[list[Path]], list[list[Path]]]
"""Puts files into groups, which are read one after another."""


def newest_first(paths: list[Path]) -> list[list[Path]]:
    """Group each session's rollouts, the newest session first. Files with no header come last.

    The latest written alternate with the latest begun: a session can be resumed, and a copy loses its files' times.
    """
    sessions, others = _by_session(paths)
    begun = sorted(sessions, key=lambda session: max(file.key for file in sessions[session]), reverse=True)
    written = sorted(begun, key=lambda session: max(map(_written_at, sessions[session])), reverse=True)
    merged = dict.fromkeys(chain.from_iterable(zip(written, begun, strict=True)))
    return [*([file.path for file in sessions[session]] for session in merged), others]


def only_session(session: str) -> Order:
    """Return an order that leaves out the rollouts of all other sessions."""

    def order(paths: list[Path]) -> list[list[Path]]:
        sessions, others = _by_session(paths)
        return [[file.path for name in {session, requested_id(session)} for file in sessions.get(name, ())] + others]

    return order


def _by_session(paths: list[Path]) -> tuple[dict[str, list[Rollout]], list[Path]]:
    """Return each session's rollouts, and the other files."""
    rollouts = {path: _open(path) for path in paths}
    sessions: dict[str, list[Rollout]] = defaultdict(list)
    for family in find_families(filter(None, rollouts.values())):
        sessions[_session_of(family)] += family.rollouts
    return sessions, [path for path in paths if rollouts[path] is None]


def _open(path: Path) -> Rollout | None:
    with suppress(OSError):  # It is reported when the file is read.
        return open_rollout(path, MAX_RECORD_BYTES) if path.is_file() else None
    return None


def _session_of(family: Family) -> str:
    with suppress(OwnerError):  # It is reported when the family is read.
        return family.owner(OwnerOptions()).session
    return family.root.header.id


def _written_at(rollout: Rollout) -> float:
    with suppress(OSError):
        return rollout.path.stat().st_mtime
    return 0
