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
    """An approval or a question.

    - `request_id`, `method`, `params`: As on `activity`.
    - `outcome`: It goes from `waiting` to `answered`, and then to `accepted` or `declined` if the item shows which. It
      is null if no answer came.
    """

    request_id: int
    method: str
    params: dict[str, Any]
    outcome: Literal["waiting", "accepted", "declined", "answered"] | None = "waiting"


class Entry(Struct):
    """One item of a turn.

    - `item`: Codex's own view of the item, as on `activity`.
    - `done`: False while the item holds only what has streamed so far.
    - `requests`: The approvals and questions about the item.
    - `id`: An id that is unique on the timeline.
    - `status`: `abandoned` if the turn ended before the item did.
    - `timelines`: The sub-agents that the item started or addressed.
    - `repairs`: What a repaired history changes of the item.
    - `diffs`: A diff for each of an edit's `changes`, with a sign before every line.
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
    """A place where a history may lack items.

    - `reason`, `timeline`: Why the history is incomplete, and on which timeline.
    - `after`: The entry that the gap follows. It is null at the start of a turn.
    - `file`, `line`: The damaged line that caused the gap, if one did.
    """

    reason: str
    timeline: str
    after: str | None = None
    file: str | None = None
    line: int | None = None


class Turn(Struct, kw_only=True):
    """A turn of a transcript.

    If a server lost `main` to another in the middle of a turn, the turn is listed twice, and each of its items once.
    The part on `main` is `interrupted`. The part on the branch has the turn's last status and all its usage.

    - `turn_id`: The turn's public id. It is null for a group of items from outside any turn.
    - `timeline`, `number`: The timeline, and the turn's number on it. Items from outside any turn have no number.
    - `provider_turn_id`: The id that Codex, or OpenAI's SDK, gave its client.
    - `id`: An id that is unique in the transcript.
    - `title`: The start of the turn's request.
    - `source`: `items` if the turn has no activity, and was made from its history.
    - `status`: Codex's status, or `unfinished` if the turn's end never came and nothing runs it any more.
    - `ending`: True while only a part of the turn's end has reached the cache, so that its entries may still change.
    - `started_ms`, `ended_ms`: When the turn began and ended, in milliseconds since 1970.
    - `model`, `usage`, `dollars`: The model, the tokens and the cost.
    - `error`: Why the turn failed, if it did.
    - `echoes`, `saved_bytes`: How many echoes were dropped since the turn before ended, and their size.
    - `plan`: The agent's latest plan in this turn.
    - `gaps`: Where the history may lack items.
    - `entries`: The turn's items, in order.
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
    """A timeline of a transcript.

    - `timeline`, `reason`, `parent`, `role`, `name`: As in `timeline.started`.
    - `after_turn`: The parent's turn that the branch goes on from, if that is known.
    - `explanation`: For a `superseded` branch, what happened, in words.
    - `turns`: How many turns of its own the timeline has.
    - `verdict`, `reasons`: Those of the timeline's history.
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
    """What the responses of one turn used.

    - `turn_id`, `timeline`, `number`: Which turn it is.
    - `reverted`: True if the turn was taken back. It was paid for, but is not in the transcript.
    - `usage`, `dollars`: The turn's tokens and cost.
    """

    turn_id: str
    timeline: str
    reverted: bool
    usage: Usage
    dollars: float | None
    number: int | None = None


class Spending(Struct):
    """What all of a session's responses used, as `itemfold usage` counts it.

    - `responses`, `usage`: How many responses there were, and their tokens.
    - `dollars`, `unpriced`: The cost, and the models that it leaves out. The cost is null if no response has a price.
    - `turns`: Each turn's part of the total.
    """

    responses: int
    usage: Usage
    dollars: float | None
    unpriced: list[str]
    turns: list[TurnSpending]


class Transcript(Struct):
    """What a person saw of a session.

    - `session`, `labels`, `requested_id`, `title`, `folder`, `closed`: As in the list of sessions.
    - `cursor`: Where the activity feed goes on from. It is null if there is no feed.
    - `timelines`: `main` and its branches.
    - `spending`: The session's usage and cost. It is null if no usage was recorded.
    - `gaps`: The gaps that belong to no turn.
    - `turns`: The turns of all timelines. Reverted turns are left out, and a branch has only its own.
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
