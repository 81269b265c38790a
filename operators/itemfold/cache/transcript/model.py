"""A transcript's shape. Its items are Codex's own views, as on `activity`, so one renderer serves it and the feed."""

from typing import Any, Literal

from msgspec import Struct

from itemfold.wire.events import TurnError, Usage

SUPERSEDED = (
    "Another writer took over the parent timeline. These turns were written by the one that lost it, "
    "and the parent's model did not see them."
)


class Request(Struct):
    """An approval or a question. `activity` has no answers, so the outcome is what the item then showed, or null."""

    request_id: int
    method: str
    params: dict[str, Any]
    outcome: Literal["waiting", "accepted", "declined"] | None = "waiting"


class Entry(Struct):
    """One item of a turn. Until it is `done`, the item holds what has streamed so far."""

    item: dict[str, Any]
    done: bool = False
    requests: list[Request] = []


class Turn(Struct, kw_only=True):
    """A turn, or its part on one timeline. One with no id holds items from outside any turn, such as injected ones."""

    turn_id: str | None
    timeline: str
    source: Literal["activity", "items"] = "activity"
    status: str | None = None
    started_ms: int | None = None
    ended_ms: int | None = None
    model: str | None = None
    usage: Usage | None = None
    error: TurnError | None = None
    echoes: int = 0
    saved_bytes: int = 0
    plan: Any = None
    entries: list[Entry] = []


class Branch(Struct):
    """A timeline. It goes on from its parent's turn `after_turn`, where that is known."""

    timeline: str
    reason: str | None = None
    parent: str | None = None
    after_turn: str | None = None
    role: str | None = None
    name: str | None = None
    explanation: str | None = None


class Transcript(Struct):
    """What a person saw. The feed goes on from `cursor`, which is null where there is no feed.

    `requested_id` is set where the session was kept apart, because another owner had that id.
    """

    session: str
    labels: dict[str, str]
    cursor: str | None
    timelines: list[Branch]
    requested_id: str | None = None
    turns: list[Turn] = []
