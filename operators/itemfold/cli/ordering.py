"""Chooses, by the headers of rollouts alone, which sessions to read and in what order."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path

from itemfold.capture.files import as_rollout
from itemfold.capture.owners import OwnerError
from itemfold.capture.rollouts.families import Family, OwnerOptions, find_families
from itemfold.capture.rollouts.files import Rollout
from itemfold.wire.session_ids import requested_id

Order = Callable[[list[Path]], list[list[Path]]]
"""Puts files into groups, which are read one after another."""


def newest_first(paths: list[Path]) -> list[list[Path]]:
    """Group each session's rollouts, the newest session first. Files with no header come last.

    The latest written alternate with the latest begun: a session can be resumed, and a copy loses its files' times.
    """
    sessions, others = by_session(paths)
    files = {session: rollouts_of(families) for session, families in sessions.items()}
    begun = sorted(files, key=lambda session: max(file.key for file in files[session]), reverse=True)
    written = sorted(begun, key=lambda session: max(map(_written_at, files[session])), reverse=True)
    merged = dict.fromkeys(chain.from_iterable(zip(written, begun, strict=True)))
    return [*([file.path for file in files[session]] for session in merged), others]


def only_session(session: str) -> Order:
    """Return an order that leaves out the rollouts of all other sessions."""

    def order(paths: list[Path]) -> list[list[Path]]:
        sessions, others = by_session(paths)
        own = (family for name in {session, requested_id(session)} for family in sessions.get(name, ()))
        return [[file.path for file in rollouts_of(own)] + others]

    return order


def rollouts_of(families: Iterable[Family]) -> list[Rollout]:
    return [rollout for family in families for rollout in family.rollouts]


def by_session(paths: list[Path]) -> tuple[dict[str, list[Family]], list[Path]]:
    """Return each session's families, oldest first, and the other files."""
    rollouts = {path: as_rollout(path) for path in paths}
    sessions: dict[str, list[Family]] = defaultdict(list)
    for family in find_families(filter(None, rollouts.values())):
        sessions[_session_of(family)].append(family)
    return sessions, [path for path in paths if rollouts[path] is None]


def _session_of(family: Family) -> str:
    with suppress(OwnerError):  # It is reported when the family is read.
        return family.owner(OwnerOptions()).session
    return family.root.header.id


def _written_at(rollout: Rollout) -> float:
    with suppress(OSError):
        return rollout.path.stat().st_mtime
    return 0
