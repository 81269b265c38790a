"""Keeps one AG-UI client up to date with a timeline. Each turn is a run.

The events are the difference between the transcript and what the client has, so a client that followed a turn and one
that came later hold the same messages. What cannot be said by adding to them is said with a new snapshot.
"""

from collections.abc import Iterator
from itertools import dropwhile
from typing import Any, NamedTuple

from msgspec.structs import replace

from itemfold.cache.activity import text_at
from itemfold.cache.ag_ui.messages import Message, messages_of
from itemfold.cache.transcript.conversation import Block, TranscriptBuilder
from itemfold.cache.transcript.model import RUNNING, UNFINISHED, Turn
from itemfold.wire.codex import methods, views
from itemfold.wire.events import MAIN, Activity
from itemfold.wire.jsontext import encode

Event = dict[str, Any]
SNAPSHOT_BYTES = 4 * 1024 * 1024
"""The official client refuses an event of 10 MiB. Messages past this come empty, and are then filled."""
DELTA_LENGTH = 256 * 1024
_OWNS_ACTIVITY = {"@ag-ui/client": {"authoritativeActivityTypes": None}}
"""Without this metadata, the client keeps activity that a snapshot has dropped."""
_NO_REASONING = Message("no-reasoning", "reasoning")
"""The client keeps all its reasoning unless a snapshot has some."""
_FAILURES = {"failed": "The turn failed.", UNFINISHED: "The turn was cut off, and its end never came."}


class _Run(NamedTuple):
    """A turn without its entries, and its messages with those from outside any turn that follow it."""

    turn: Turn
    messages: list[Message]


class Runs:
    """Follows a timeline for good or, given a turn's public id or the provider's, until that turn has ended."""

    def __init__(self, thread_id: str, timeline: str | None, turn: str | None) -> None:
        self._thread_id, self._timeline, self._wanted = thread_id, timeline, turn
        self._past: list[object] = []
        """The stamps of the turns before the latest."""
        self._latest: str | None = None
        self._sent: dict[str, Message] = {}
        """What the client has of the latest turn."""
        self._roles: dict[str, str] = {}
        """The ids of all that the client has, in its order."""
        self._streaming: dict[str, Message] = {}
        self._running: Turn | None = None
        self._has_failed = False
        self.is_over = False
        self.is_unsettled = False
        """Whether, at the last update, a turn's id or a part of its end had still to come from another topic."""

    @property
    def has_begun(self) -> bool:
        return self._latest is not None

    @property
    def is_running(self) -> bool:
        return self._running is not None

    def pass_on(self, activity: list[Activity]) -> list[Event] | None:
        """Return the events for these fragments, or None if they need an `update`, which plans the whole session."""
        deltas = []
        for event in activity:
            is_elsewhere = (self._timeline or MAIN) == MAIN and event.timeline not in (None, MAIN)
            if methods.is_fragment(event.method) and (is_elsewhere or event.method == methods.OUTPUT_DELTA):
                continue
            name, text = text_at(event.params, "itemId") or "", text_at(event.params, "delta")
            if event.method != methods.ANSWER_DELTA or name not in self._streaming or text is None or event.blobs:
                return None
            deltas.append((name, text))
        grown = (replace(self._sent[name], text=self._sent[name].text + text) for name, text in deltas)
        return [event for message in grown for event in self._advance(message)]

    def update(self, builder: TranscriptBuilder, *, if_settled: bool) -> Iterator[Event]:
        """Yield the events that bring the client up to date."""
        blocks, wanted = builder.blocks(), builder.turn_ids(self._wanted) if self._wanted else set()
        found = next((block for block in reversed(blocks) if block.turn_id in wanted), None)
        if self._wanted and not self.has_begun:
            if found is None:
                return
            self._timeline = found.timeline
        groups = _by_turn([block for block in blocks if block.timeline == (self._timeline or MAIN)])
        if not (groups or self.has_begun):
            return
        stamps: list[object] = [[(block.id, block.stamp) for block in group] for group in groups]
        start = len(self._past)
        goes_on = start < len(groups) and stamps[:start] == self._past and _name(groups[start]) == self._latest
        recent = [_build(group) for group in groups[start if goes_on else -1 :]]
        self.is_unsettled = any(turn.ending or (turn.turn_id and not turn.provider_turn_id) for turn, _ in recent)
        if self.is_unsettled and if_settled:
            return
        if goes_on and self._can_add(recent[0]):
            yield from self._add(recent)
        else:
            yield from self._start_over([*map(_build, groups[: -len(recent) or None]), *recent], wanted)
        self._past, self._latest = stamps[:-1], _name(groups[-1]) if groups else ""

    def fail(self, code: str, message: str) -> Iterator[Event]:
        """Yield the events that say why the feed ends."""
        if self._has_failed:  # Only a new run may follow an error.
            yield {"type": "RUN_STARTED", "threadId": self._thread_id, "runId": code}
        yield {"type": "RUN_ERROR", "code": code, "message": message}

    def _can_add(self, run: _Run) -> bool:
        """Return whether events can make this of what the client has. The order is put right at the turn's end."""
        now = {message.id: message for message in run.messages}
        if not all(name in now and _may_follow(old, now[name]) for name, old in self._sent.items()):
            return False
        return run.turn.status == RUNNING or not self._misplaced(run.messages)

    def _misplaced(self, messages: list[Message]) -> set[str]:
        """Return the ids from the first on that the client has, or would add, in the wrong place.

        A plan has no place of its own, so it stays where the client first got it.
        """
        wanted = dict.fromkeys(message.id for message in messages if message.name != views.TODO_LIST)
        had = (name for name in self._roles | wanted if name in wanted)
        return {name for name, _ in dropwhile(lambda pair: pair[0] == pair[1], zip(wanted, had, strict=True))}

    def _add(self, runs: list[_Run]) -> Iterator[Event]:
        for index, (turn, messages) in enumerate(runs):
            if index:
                self._sent = {}
            events = [event for message in messages for event in self._advance(message)]
            # A command can end after its turn, which then runs once more.
            if index or events or self._running or turn.status == RUNNING:
                yield from self._start(turn)
                yield from events
                if turn.status != RUNNING:
                    yield from self._finish(turn)
            if self.is_over:
                return

    def _start_over(self, runs: list[_Run], wanted: set[str]) -> Iterator[Event]:
        gone = Turn(turn_id=None, timeline=MAIN, id="empty", status="interrupted")
        turns = {run.turn.turn_id: run.turn for run in runs}
        if self._wanted:
            turn = next((turns[name] for name in wanted if name in turns), None)
            turn = turn or replace(self._running or gone, status=gone.status)
        else:
            turn = runs[-1].turn if runs else gone
        yield from self._stop_streaming()
        if self._running and self._running.turn_id != turn.turn_id:
            yield from self._finish(turns.get(self._running.turn_id) or replace(self._running, status=gone.status))
        yield from self._start(turn)
        messages = [message for run in runs for message in run.messages]
        # A snapshot does not move the messages that a client has, so those that are out of place go first.
        if misplaced := self._misplaced(messages):
            yield self._snapshot([message for message in messages if message.id not in misplaced])
        yield self._snapshot(messages)
        for message in messages:
            yield from self._advance(message)
        self._sent = {message.id: message for run in runs[-1:] for message in run.messages}
        if turn.status != RUNNING:
            yield from self._finish(turn)

    def _snapshot(self, messages: list[Message]) -> Event:
        if "reasoning" in self._roles.values() and not any(message.role == "reasoning" for message in messages):
            messages = [*messages, _NO_REASONING]
        roles = {message.id: message.role for message in messages}
        self._roles = {name: role for name, role in (self._roles | roles).items() if name in roles}
        self._sent, room = {}, SNAPSHOT_BYTES
        for message in messages:
            room -= len(encode(message))
            self._sent[message.id] = message if room > 0 else Message(message.id, message.role, name=message.name)
        listed = [each for message in self._sent.values() for each in message.in_snapshot()]
        return {"type": "MESSAGES_SNAPSHOT", "messages": listed, "metadata": _OWNS_ACTIVITY}

    def _advance(self, new: Message) -> Iterator[Event]:
        if (old := self._sent.get(new.id)) and _is_ahead(old, new):
            return
        self._sent[new.id], self._roles[new.id] = new, new.role
        if new.role == "activity":
            if new != old:
                yield {
                    "type": "ACTIVITY_SNAPSHOT",
                    "messageId": new.id,
                    "activityType": new.name,
                    "content": new.details,
                }
            return
        opening, delta, closing = _streamed_as(new)
        more = new.text[len(old.text) if old else 0 :]
        if new.id not in self._streaming and (old is None or more or new.is_open):
            self._streaming[new.id] = new
            yield from opening
        for start in range(0, len(more), DELTA_LENGTH):
            yield delta | {"delta": more[start : start + DELTA_LENGTH]}
        if not new.is_open and new.id in self._streaming:
            del self._streaming[new.id]
            yield from closing
        if new.result is not None and new != old:
            yield {"type": "TOOL_CALL_RESULT", "messageId": new.result_id, **new.as_result()}

    def _stop_streaming(self) -> Iterator[Event]:
        while self._streaming:
            yield from _streamed_as(self._streaming.popitem()[1])[2]

    def _start(self, turn: Turn) -> Iterator[Event]:
        if self._running is None:
            self._running, self._has_failed = turn, False
            yield {"type": "RUN_STARTED", **self._run_ids(), "metadata": {"turnId": turn.turn_id}}

    def _finish(self, turn: Turn) -> Iterator[Event]:
        yield from self._stop_streaming()
        if failure := _FAILURES.get(turn.status or ""):
            code, message = (turn.error.code, turn.error.message) if turn.error else (None, None)
            yield {"type": "RUN_ERROR", "code": code or turn.status, "message": message or failure}
        else:
            outcome = {"type": "cancelled" if turn.status == "interrupted" else "success"}
            yield {"type": "RUN_FINISHED", **self._run_ids(), "outcome": outcome}
        self._running, self._has_failed, self.is_over = None, bool(failure), bool(self._wanted)

    def _run_ids(self) -> Event:
        assert self._running
        return {"threadId": self._thread_id, "runId": self._running.provider_turn_id or self._running.id}


def _by_turn(blocks: list[Block]) -> list[list[Block]]:
    groups: list[list[Block]] = []
    for block in blocks:
        if block.turn_id or not groups:
            groups.append([])
        groups[-1].append(block)
    return groups


def _name(group: list[Block]) -> str:
    return group[0].turn_id or group[0].id


def _build(group: list[Block]) -> _Run:
    first, *others = (block.build() or Turn(turn_id=None, timeline=block.timeline, id=block.id) for block in group)
    return _Run(replace(first, entries=[]), [message for turn in (first, *others) for message in messages_of(turn)])


def _is_ahead(old: Message, new: Message) -> bool:
    """Return whether the client has all of a message from `items`, that `activity` is only now streaming."""
    return (new.is_open and not old.is_open and old.text.startswith(new.text) and bool(old.text)) or (
        new.result is None and old.result is not None
    )


def _may_follow(old: Message, new: Message) -> bool:
    is_same_kind = (old.role, old.name) == (new.role, new.name)
    return _is_ahead(old, new) or (is_same_kind and new.text.startswith(old.text))


def _streamed_as(message: Message) -> tuple[list[Event], Event, list[Event]]:
    """Return the events that open a message's text, add to it and close it."""
    if message.role == "tool":
        call = {"toolCallId": message.id}
        start = {"type": "TOOL_CALL_START", **call, "toolCallName": message.name}
        return [start], {"type": "TOOL_CALL_ARGS", **call}, [{"type": "TOOL_CALL_END", **call}]
    kind = "REASONING" if message.role == "reasoning" else "TEXT"
    start, delta, end = ({"type": f"{kind}_MESSAGE_{s}", "messageId": message.id} for s in ("START", "CONTENT", "END"))
    start["role"] = message.role
    if kind == "TEXT":
        return [start], delta, [end]
    before, after = ({"type": f"REASONING_{stage}", "messageId": message.id} for stage in ("START", "END"))
    return [before, start], delta, [end, after]
