"""Summarises the output of `fold`, so that `matching` can find the turns that the tables have under other ids."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from itemfold.analytics.batch import call_key, is_about_a_call, item_columns, response_key
from itemfold.analytics.masking import MASK, Mask
from itemfold.analytics.table_buffer import Row
from itemfold.wire.edits import Cut, Move, edit_of, rearrange
from itemfold.wire.erasures import erasure_of
from itemfold.wire.events import (
    Activity,
    IdentityAssigned,
    ItemEvent,
    ResponseCompleted,
    ResponseMetered,
    SessionEvent,
    TurnCompleted,
)

_MIGRATED_TURN = "rollout-"
"""`codex migrate-rollouts` renames turns, and their responses get other keys."""


class ItemFingerprint(NamedTuple):
    """What the tables know of an item's content."""

    time: int | None
    type: str | None
    role: str | None
    bytes: int
    text: int | None
    """A hash. Text that is partly masked has none, as the patterns may have changed."""

    @classmethod
    def of(cls, row: Row) -> "ItemFingerprint":
        text = hash(row["text"]) if row["text"] and MASK not in row["text"] else None
        return cls(row.get("time"), row["type"], row["role"], row["bytes"], text)


class FoldedResponse(NamedTuple):
    response_id: str
    time: int | None
    total_tokens: int | None


class FoldedTurn(Struct, gc=False):
    """A turn, or the items of an epoch that are in none."""

    epoch: str
    turn_id: str | None
    is_migrated: bool = False
    items: dict[str, list[ItemFingerprint]] = {}
    """Each revision of each item, also of those that were taken back."""
    responses: dict[str, FoldedResponse] = {}


class FoldedSession(Struct, gc=False):
    ids: dict[str, set[str]] = {}
    """By epoch, the public ids of its turns, calls, items and responses."""
    turns: dict[tuple[str, str | None], FoldedTurn] = {}
    standing: dict[str, dict[str, dict[int, str]]] = {}
    """The ids of the items that are there in the end, by epoch, timeline and position."""

    def turn(self, epoch: str, turn_id: str | None) -> FoldedTurn:
        self.ids.setdefault(epoch, set()).update([turn_id] if turn_id else [])
        return self.turns.get((epoch, turn_id)) or self.turns.setdefault((epoch, turn_id), FoldedTurn(epoch, turn_id))


def read_sessions(events: Iterable[SessionEvent], mask: Mask) -> dict[str, FoldedSession]:
    sessions: dict[str, FoldedSession] = defaultdict(FoldedSession)
    for event in events:
        if not (erasure_of(event) or isinstance(event, ResponseMetered)):
            _note(sessions[event.session], event, mask)
    return dict(sessions)


def _note(session: FoldedSession, event: SessionEvent, mask: Mask) -> None:
    ids = session.ids.setdefault(event.epoch, set())
    if isinstance(event, ItemEvent):
        turn = session.turn(event.epoch, event.turn_id)
        ids.update(filter(None, (event.item_id, call_key(event))))
        if event.position is not None:
            revisions = turn.items.setdefault(event.item_id, [])
            session.standing.setdefault(event.epoch, {}).setdefault(event.timeline, {})[event.position] = event.item_id
            time_ms = revisions[0].time if revisions else event.time_ms
            revisions.append(ItemFingerprint.of(item_columns(event, mask) | {"time": time_ms}))
    elif isinstance(event, ResponseCompleted):
        ids.add(event.response_id)
        response = FoldedResponse(event.response_id, event.time_ms, event.usage.total_tokens if event.usage else None)
        session.turn(event.epoch, event.turn_id).responses[response_key(event)] = response
    elif isinstance(edit := edit_of(event), Cut | Move):
        rearrange(session.standing.setdefault(event.epoch, {}), edit)
    elif isinstance(event, TurnCompleted):
        session.turn(event.epoch, event.turn_id)
    elif isinstance(event, Activity) and is_about_a_call(event):
        ids.add(event.params["item"]["id"])
    elif isinstance(event, IdentityAssigned) and (named := session.turns.get((event.epoch, event.public_id))):
        named.is_migrated = (event.provider_id or "").startswith(_MIGRATED_TURN)
