"""When a partition commits, and when a commit also moves the group's offset. It reads no clock."""

import math
from dataclasses import dataclass

from itemfold.wire.events import (
    TURN_ENDED_METHOD,
    Activity,
    BarrierReached,
    Event,
    ResultAccepted,
    ResultRejected,
    SessionClosed,
    TurnCompleted,
)

AT_ONCE, NEVER = -math.inf, math.inf

_AWAITED = frozenset({BarrierReached, ResultAccepted, ResultRejected, SessionClosed, TurnCompleted})


def is_awaited(event: Event) -> bool:
    """Return whether someone waits on this: a tool's request, an approval, a result, a barrier, or an end."""
    if type(event) is Activity:
        return event.request_id is not None or event.method == TURN_ENDED_METHOD
    return type(event) in _AWAITED


@dataclass(slots=True, kw_only=True)
class Progress:
    """What a partition has done since its last commit. Times are in seconds, on any one clock."""

    committed_at: float = -math.inf
    offset_committed_at: float = -math.inf
    is_offset_stale: bool = False
    """The group's offset trails the last commit."""
    folded_at: float | None = None
    """When it last folded a record, or None if it has folded none since the commit."""
    busy_seconds: float = 0.0
    size_bytes: int = 0
    is_awaited: bool = False
    is_behind: bool = False
    was_behind: bool = False


@dataclass(frozen=True)
class CommitPolicy:
    interval_seconds: float
    max_bytes: int = 4 * 1024 * 1024
    offset_seconds: float = 3
    idle_seconds: float = 0.5

    def due_at(self, progress: Progress) -> float:
        """Return when the next commit is due, if no more records come."""
        interval = self.interval_seconds
        if progress.folded_at is None:
            return progress.committed_at + self.idle_seconds if progress.is_offset_stale else NEVER
        if progress.size_bytes >= self.max_bytes or progress.busy_seconds >= interval:
            return AT_ONCE
        if progress.is_behind:
            # With a backlog, `busy_seconds` decides. By the clock, many busy partitions would each commit after very
            # little work. So this deadline matters only if the input stalls.
            return progress.folded_at + interval
        if progress.is_awaited or progress.committed_at == -math.inf:
            return AT_ONCE
        # All partitions commit on one tick, so the brokers and every reader handle their commits together.
        return (progress.committed_at // interval + 1) * interval

    def commits_offset(self, progress: Progress, now: float) -> bool:
        """Return whether a commit moves the group's offset, which takes two more requests and only shows the lag."""
        is_idle = progress.folded_at is None
        return is_idle or progress.was_behind or now - progress.offset_committed_at >= self.offset_seconds
