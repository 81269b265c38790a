"""Choosing among copies of one rollout, such as a backup, by their content."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime

from msgspec.json import decode

from itemfold.capture.rollouts.files import Rollout
from itemfold.wire.codex.rollouts import UNREADABLE, RolloutLine


def distinct_copies(rollouts: Iterable[Rollout]) -> tuple[list[Rollout], list[list[Rollout]]]:
    """Return the latest copy of each file, oldest file first, and the other ways that the family has gone.

    Each other way is the same list, with one file replaced by an earlier copy that has lines of its own.
    """
    by_file: dict[tuple[datetime, str], list[Rollout]] = {}
    for rollout in rollouts:
        by_file.setdefault(rollout.key, []).append(rollout)
    latest, diverged = [], []
    for _, copies in sorted(by_file.items()):
        *others, last = _longest(copies) if len(copies) > 1 else copies
        latest.append(last)
        diverged += others
    if not diverged:
        return latest, []
    ways = [[old if old.key == file.key else file for file in latest] for old in diverged]
    return _without_merged(latest), list(map(_without_merged, ways))


def _without_merged(files: list[Rollout]) -> list[Rollout]:
    """Leave out the files of a reverted thread that a restore has merged into one."""
    merged = {file.header.id: (file, until) for file in files if (until := file.header.itemfold_merged_until)}
    return [f for f in files if (m := merged.get(f.header.id)) is None or f is m[0] or f.header.timestamp > m[1]]


def _longest(copies: list[Rollout]) -> list[Rollout]:
    """Leave out each copy that another begins with, and sort the rest by the time of their last lines."""
    kept: list[Rollout] = []
    # Of equal copies, the first is kept: Codex appends only to a plain file in its home.
    for copy in sorted(copies, key=lambda copy: (copy.home is None, copy.path.suffix == ".zst")):
        if not any(_begins_with(other, copy) for other in kept):
            kept = [*(other for other in kept if not _begins_with(copy, other)), copy]
    return sorted(kept, key=_last_written) if len(kept) > 1 else kept


def _begins_with(whole: Rollout, part: Rollout) -> bool:
    with suppress(OSError):  # It comes again when the file is read.
        lines = whole.lines()
        return all(next(lines, (0, b""))[1].startswith(text) for _, text, _ in part.lines())
    return False


def _last_written(copy: Rollout) -> datetime:
    latest = copy.header.timestamp
    with suppress(OSError):
        for _, text, _ in copy.lines():
            with suppress(*UNREADABLE):
                latest = decode(text, type=RolloutLine).timestamp
    return latest
