"""A transcript's shape. Its items are Codex's own views, as on `activity`, also where they are made from history."""

from typing import Any, Literal

from msgspec import Struct

from itemfold.wire.events import TurnError, Usage

SUPERSEDED = (
    "Another writer took over the parent timeline. These turns were written by the one that lost it, "
    "and the parent's model did not see them."
)
RUNNING, UNFINISHED = "inProgress", "unfinished"
EntryStatus = Literal["running", "waiting", "completed", "failed", "declined", "abandoned"]


class Request(Struct):
    """An approval or a question. `activity` has no answers, so the outcome is what the item then showed, or null."""

    request_id: int
    method: str
    params: dict[str, Any]
    outcome: Literal["waiting", "accepted", "declined", "answered"] | None = "waiting"


class Entry(Struct):
    """One item of a turn. Until it is `done`, the item holds what has streamed so far.

    `id` is unique on its timeline. An `abandoned` entry had not ended when its turn did. `timelines` are those of
    the sub-agents that it started or addressed. `repairs` name what a repaired history changes of it. `diffs` has one
    for each of an edit's `changes`, with a sign before every line.
    """

    item: dict[str, Any]
    done: bool = False
    requests: list[Request] = []
    id: str = ""
    status: EntryStatus = "running"
    timelines: list[str] = []
    repairs: list[str] = []
    diffs: list[str] = []


class Gap(Struct):
    """A reason why a history is incomplete. It lies after the entry `after`, or else at the start of its turn."""

    reason: str
    timeline: str
    after: str | None = None
    file: str | None = None
    line: int | None = None


class Turn(Struct, kw_only=True):
    """A turn, or its part on one timeline. One with no `turn_id` holds items from outside any turn.

    `id` is unique in the transcript, and `number` counts the turns of its timeline. The status is `unfinished` where
    the turn's end never came and nothing runs it any more. `provider_turn_id` is the id that Codex gave its client.
    A turn is `ending` while only one of `items` and `activity` has its end, so that its entries may still change.
    """

    turn_id: str | None
    timeline: str
    provider_turn_id: str | None = None
    id: str = ""
    number: int | None = None
    title: str = ""
    source: Literal["activity", "items"] = "activity"
    status: str | None = None
    ending: bool = False
    started_ms: int | None = None
    ended_ms: int | None = None
    model: str | None = None
    usage: Usage | None = None
    dollars: float | None = None
    error: TurnError | None = None
    echoes: int = 0
    saved_bytes: int = 0
    plan: Any = None
    gaps: list[Gap] = []
    entries: list[Entry] = []


class Branch(Struct):
    """A timeline. It goes on from its parent's turn `after_turn`, where that is known.

    `turns` counts its own. The verdict and the reasons are those of its history.
    """

    timeline: str
    reason: str | None = None
    parent: str | None = None
    after_turn: str | None = None
    role: str | None = None
    name: str | None = None
    explanation: str | None = None
    turns: int = 0
    verdict: str | None = None
    reasons: list[str] = []


class TurnSpending(Struct):
    """What the responses of one turn used. A `reverted` turn was paid for, and is not in the transcript."""

    turn_id: str
    timeline: str
    reverted: bool
    usage: Usage
    dollars: float | None
    number: int | None = None


class Spending(Struct):
    """What all of a session's responses used, as `itemfold usage` counts it. `turns` add up to it.

    `dollars` leaves out the models in `unpriced`, and is null if no response has a price.
    """

    responses: int
    usage: Usage
    dollars: float | None
    unpriced: list[str]
    turns: list[TurnSpending]


class Transcript(Struct):
    """What a person saw. The feed goes on from `cursor`, which is null where there is no feed.

    `requested_id` is set where the session was kept apart, because another owner had that id. `spending` is null
    where no usage was recorded. `gaps` are those that belong to no turn.
    """

    session: str
    labels: dict[str, str]
    cursor: str | None
    timelines: list[Branch]
    requested_id: str | None = None
    title: str = ""
    folder: str | None = None
    closed: str | None = None
    spending: Spending | None = None
    gaps: list[Gap] = []
    turns: list[Turn] = []
