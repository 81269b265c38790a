"""Reads a timeline as a history to inject, and looks up the provider's id for a public one."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, Literal, cast

from msgspec import Struct

from itemfold.blobs.store import Blobs, digests_in
from itemfold.cache.forks import FROM_THE_START, Forks
from itemfold.cache.joining import LAST_COMPACTION, Joined, Joiner
from itemfold.cache.migrations import is_stored_context
from itemfold.cache.repairs import HistoryItem, RepairReason, repair
from itemfold.cache.scope import EVERYTHING, Epoch, NotFound, Scope, conversation, goes_on_elsewhere
from itemfold.wire.events import MAIN, IdKind, IncompleteReason, ReplacementItem
from itemfold.wire.jsontext import decode_object, decoder, encode

CacheReason = Literal[
    "sequence_gap",
    "missing_mapping",
    "events_lost",
    "overlapping_epochs",
    "diverged_after_close",
    "continued_out_of_scope",
    "cache_behind",
    "turn_not_arrived",
    "compaction_not_captured",
    "missing_blob",
]
"""Why a cache calls a history incomplete, besides the operator's reasons.

- `sequence_gap`: Events of the session were lost, or the cache first saw it after its start. This holds until
  `harness/historyReplaced`.
- `missing_mapping`: An item's identity has not arrived, so it is served with no `id` and under its public call id. This
  passes by itself, unless the identity was lost.
- `events_lost`: Retention removed unread records, `items` was recreated, the cluster is another, or a record was
  unreadable. The session's next event shows whether it lost anything. A closed session may have gone on in what was
  lost, so there it lasts until its rollouts are published again or, for missed records, until `--forget-gaps`.
- `overlapping_epochs`: The session began again without closing, because the operator lost its state or publishers split
  it across partitions. The newest epoch is served, until `harness/historyReplaced`.
- `diverged_after_close`: The session went on after a close, from a copy that lacks the end of its past. This holds
  until `harness/historyReplaced`.
- `continued_out_of_scope`: The session went on after a close, without a label that this token needs. Give it that label
  again.
- `cache_behind`: The cache is cut off from Kafka, has had no answer from the session's partition for 5 seconds, or is
  part way through a transaction. Ask again in a moment.
- `turn_not_arrived`: The turn that `after_turn` names did not arrive within `wait_ms`. Ask again in a moment.
- `compaction_not_captured`: With `view=model`, the result of the last compaction is not known, so the whole history is
  served. Publish the thread's rollout.
- `missing_blob`: A long string is not in `--blobs`, or is damaged, so its reference is served.
"""
Reason = IncompleteReason | CacheReason | RepairReason
View = Literal["all", "model"]
HistoryVerdict = Literal["complete", "repaired", "incomplete"]
Repairs = Literal["openai", "none"]

LARGE_BYTES = 1024 * 1024
BYTES_AN_ITEM = 400
"""What an item costs to serve besides its text."""
_decode_replacement = decoder(list[ReplacementItem])

_WITH_IDS = """
SELECT body, typed, blobs, items.item_id, items.call_id, response_id,
       item.public_id IS NOT NULL, item.provider_id, call.public_id IS NOT NULL, call.provider_id,
       item.provider_thread_id, item.provider_turn_id
FROM {}
LEFT JOIN identities item ON item.public_id = items.item_id
LEFT JOIN identities call ON call.public_id = items.call_id
WHERE {}
"""
_ITEMS = _WITH_IDS.format(
    "places JOIN items ON items.id = places.item", "timeline = ? AND position >= ? AND position < ? ORDER BY position"
)
_ITEM = _WITH_IDS.format("items", "items.id = ?")

# It stops counting where the number of items alone makes a history large.
_COST = f"""
SELECT total(size + blobs * {LARGE_BYTES} + {BYTES_AN_ITEM}) FROM (
    SELECT length(body) size, blobs FROM places JOIN items ON items.id = item WHERE timeline = ?1 AND position < ?2
    UNION ALL SELECT length(body), blobs FROM compactions JOIN items ON items.id = result WHERE timeline = ?1
    LIMIT {LARGE_BYTES // BYTES_AN_ITEM + 1}
)
"""

# A provider's turn id can come again in another thread. It then means the latest such turn.
_TURN_COMPLETED = """
SELECT 1 FROM completed_turns WHERE epoch = :epoch AND turn_id = coalesce(
    (SELECT public_id FROM identities WHERE epoch = :epoch AND kind = 'turn' AND provider_id = :turn
     ORDER BY rowid DESC LIMIT 1),
    :turn
)
"""


class History(Struct):
    """A timeline's history, ready for `thread/inject_items`.

    - `items`: The `history` items in order, each at its latest revision and under the provider's ids. They keep their
      bytes as the session grows, unless they are revised, retracted, moved or repaired, so prompt caches keep hitting.
    - `verdict`: `complete` if nothing is known to be missing, and nothing was changed. `repaired` if nothing is known
      to be missing, but the Responses API would refuse the items as they were. `incomplete` if items or ids may be
      missing.
    - `reasons`: Why the history is incomplete, and which repairs were made.
    """

    items: list[dict[str, Any]]
    verdict: HistoryVerdict
    reasons: list[Reason]


class Identity(Struct):
    """What a public id stands for.

    - `public_id`, `session`, `kind`, `provider_id`, `provider_thread_id`, `provider_turn_id`: As in
      `identity.assigned`.
    """

    public_id: str
    session: str
    kind: IdKind
    provider_id: str | None
    provider_thread_id: str | None
    provider_turn_id: str | None


class Histories:
    def __init__(self, database: sqlite3.Connection, blobs: Blobs | None = None, scope: Scope = EVERYTHING) -> None:
        self.scope = scope
        self._database, self._execute, self.blobs = database, database.execute, blobs
        self._forks = Forks(database)

    def history(
        self,
        session: str,
        timeline: str = MAIN,
        caller_reasons: Iterable[CacheReason] = (),
        view: View = "all",
        repairs: Repairs = "openai",
    ) -> History:
        """Build a timeline's history, or raise NotFound. `caller_reasons` are further reasons to call it incomplete."""
        entries, incomplete_reasons = self.entries(session, timeline, view, caller_reasons)
        verdict, reasons = verdict_of(incomplete_reasons, repair(entries) if repairs == "openai" else [])
        return History([entry.item for entry in entries], verdict, reasons)

    def entries(
        self, session: str, timeline: str, view: View, caller_reasons: Iterable[CacheReason] = ()
    ) -> tuple[list[HistoryItem], set[Reason]]:
        """Return a timeline's items as they were, each with where it came from, and why any may be missing."""
        found, reasons = self._find(session, timeline, caller_reasons)
        return [self._with_content(session, each, reasons) for each in self._entries(found, view, reasons)], reasons

    def skeleton(
        self, session: str, timeline: str, caller_reasons: Iterable[CacheReason], whole_blobs: set[str] | None = None
    ) -> tuple[list[HistoryItem], set[Reason]]:
        """Return what the repairs read of a timeline's items, and why any may be missing.

        Blobs are checked only with `whole_blobs`. That has the ones that need no check, and gains those that pass.
        """
        (found, reasons), skeleton = self._find(session, timeline, caller_reasons), []
        for number, entry in enumerate(self._entries(found, "all", reasons)):
            skeleton.append(entry.skeleton(number))
            if whole_blobs is not None and entry.has_blobs and (new := digests_in(encode(entry.item)) - whole_blobs):
                self._with_content(session, entry, reasons)
                whole_blobs.update(() if "missing_blob" in reasons else new)
        return skeleton, reasons

    def write_history(
        self,
        write: Callable[[bytes], object],
        session: str,
        timeline: str,
        caller_reasons: Iterable[CacheReason],
        view: View,
        repairs: Repairs,
    ) -> History:
        """Write a history as JSON, with only the skeletons and one item in memory. What it returns has no items."""
        timeline_id, incomplete_reasons = self._find(session, timeline, caller_reasons)
        skeleton = [
            entry.skeleton(number) for number, entry in enumerate(self._entries(timeline_id, view, incomplete_reasons))
        ]
        repaired = repair(skeleton) if repairs == "openai" else []
        whole = enumerate(self._entries(timeline_id, view, set()))
        write(b'{"items":[')
        for index, entry in enumerate(skeleton):
            item = entry.item
            if entry.number is not None:
                item = entry.fill(
                    self._with_content(session, next(e for n, e in whole if n == entry.number), incomplete_reasons)
                )
            write(b"," if index else b"")
            write(encode(item))
        ending = History([], *verdict_of(incomplete_reasons, repaired))
        write(encode(ending).removeprefix(b'{"items":['))
        return ending

    def _with_content(self, session: str, entry: HistoryItem, incomplete_reasons: set[Reason]) -> HistoryItem:
        if entry.has_blobs and self.blobs:
            entry.item = self.blobs.resolve(session, entry.item, lambda: incomplete_reasons.add("missing_blob"))
        elif entry.has_blobs:
            incomplete_reasons.add("missing_blob")
        return entry

    def is_large(self, session: str, timeline: str) -> bool:
        """Return whether building its history would hold up other requests."""
        if len(self._epochs(session)) > 1:
            return True
        room = LARGE_BYTES
        for segment in reversed(self._forks.segments(cast(int, self._find(session, timeline, ())[0]))):
            if (room := room - self._execute(_COST, segment[:2]).fetchone()[0]) < 0:
                return True
        return False

    def _find(
        self, session: str, timeline: str, caller_reasons: Iterable[CacheReason]
    ) -> tuple[int | Joined, set[Reason]]:
        """Return a timeline's row or, if its conversation has several epochs, their joined history."""
        if not (epochs := self._epochs(session)):
            raise NotFound("session")
        epoch, incomplete_reasons = epochs[-1], set[Reason](caller_reasons)
        if self.scope.labels and goes_on_elsewhere(self._database, epochs):
            incomplete_reasons.add("continued_out_of_scope")
        if len(epochs) > 1:
            if (joined := Joiner(self._database, epochs).timeline(timeline)) is None:
                raise NotFound("timeline")
            return joined, incomplete_reasons | {cast(Reason, gap.reason) for gap in joined.gaps}
        query = "SELECT id, replaced FROM timelines WHERE epoch = ? AND name = ?"
        if not (found := self._execute(query, (epoch.id, timeline)).fetchone()):
            raise NotFound("timeline")
        timeline_id, replaced = found
        incomplete_reasons.update(
            row[0] for row in self._execute("SELECT reason FROM flaws WHERE timeline = ?", (timeline_id,))
        )
        if epoch.in_doubt:
            incomplete_reasons.add("events_lost")
        if epoch.identities_gap and not replaced:
            incomplete_reasons.add("sequence_gap")
        return timeline_id, incomplete_reasons

    def _entries(self, timeline: int | Joined, view: View, incomplete_reasons: set[Reason]) -> Iterator[HistoryItem]:
        start, replacement = (
            self._last_compaction(timeline, incomplete_reasons) if view == "model" else (FROM_THE_START, [])
        )
        yield from replacement
        if isinstance(timeline, Joined):
            runs = (self._execute(_ITEM, (item.row,)) for item in timeline.items[max(start, 0) :])
        else:
            segments = self._forks.segments(timeline)
            runs = (self._execute(_ITEMS, (each.timeline, start - each.shift, each.below)) for each in segments)
        for body, typed, blobs, public_id, *ids in chain.from_iterable(runs):
            item = decode_object(body)
            if not is_stored_context(item, typed):
                entry = _restore_ids(item, ids, incomplete_reasons, blobs)
                entry.public_id = public_id
                yield entry

    def _last_compaction(
        self, timeline: int | Joined, incomplete_reasons: set[Reason]
    ) -> tuple[int, list[HistoryItem]]:
        """Return the last compaction's position and result.

        If the result was not captured, the whole history stands in.
        """
        last = (
            timeline.compaction
            if isinstance(timeline, Joined)
            else self._execute(LAST_COMPACTION, (timeline,)).fetchone()
        )
        position, body = last or (FROM_THE_START, b"[]")
        if body is None:
            incomplete_reasons.add("compaction_not_captured")
            return FROM_THE_START, []
        return position, [
            _restore_ids(
                part.item,
                [part.call_id, None, *self._mapping(part.item_id), *self._mapping(part.call_id)],
                incomplete_reasons,
                part.blobs,
            )
            for part in _decode_replacement(body)
        ]

    def _mapping(self, public_id: str | None) -> tuple[bool, str | None]:
        row = self._execute("SELECT provider_id FROM identities WHERE public_id = ?", (public_id,)).fetchone()
        return row is not None, row and row[0]

    def has_completed(self, session: str, turn: str) -> bool:
        """Return whether the end of the turn with this id, public or the provider's, has been stored."""
        epochs = self._epochs(session)
        return any(self._execute(_TURN_COMPLETED, {"epoch": each.id, "turn": turn}).fetchone() for each in epochs)

    def identity(self, public_id: str) -> Identity:
        in_scope, values = self.scope.condition(self._database)
        row = self._execute(
            "SELECT public_id, session, kind, provider_id, provider_thread_id, provider_turn_id"
            f" FROM identities JOIN epochs ON epochs.id = identities.epoch WHERE public_id = ? AND {in_scope}",
            (public_id, *values),
        ).fetchone()
        if not row:
            raise NotFound("identity")
        return Identity(*row)

    def partitions(self, session: str) -> list[int]:
        return [epoch.partition for epoch in self._epochs(session) if epoch.partition is not None]

    def is_in_doubt(self, session: str) -> bool:
        """Return whether events may have been lost since the session's latest."""
        return any(epoch.in_doubt for epoch in self._epochs(session)[-1:])

    def knows(self, session: str) -> bool:
        return bool(self._epochs(session))

    def session_count(self) -> int:
        return int(self._execute("SELECT count(DISTINCT session) FROM epochs").fetchone()[0])

    def _epochs(self, session: str) -> list[Epoch]:
        return [epoch for epoch in conversation(self._database, session, self.scope) if epoch.ordinal]


def verdict_of(incomplete: set[Reason], repaired: list[RepairReason]) -> tuple[HistoryVerdict, list[Reason]]:
    """Return the verdict and its reasons, for a history, a transcript and the list alike."""
    verdict: HistoryVerdict = "incomplete" if incomplete else "repaired" if repaired else "complete"
    return verdict, [*sorted(incomplete), *repaired]


def _restore_ids(item: dict[str, Any], ids: list[Any], incomplete_reasons: set[Reason], blobs: object) -> HistoryItem:
    call, response, item_is_mapped, provider_id, call_is_mapped, provider_call_id, *origin = ids
    thread, turn = origin or (None, None)
    if not item_is_mapped or (call and not call_is_mapped):
        incomplete_reasons.add("missing_mapping")
    if provider_id is None:
        item.pop("id", None)
    elif "id" in item:
        item["id"] = provider_id
    if call and item.get("call_id") is not None:
        # The public id still pairs a call with its outputs, and the operator knows it when it is injected.
        item["call_id"] = call if provider_call_id is None else provider_call_id
    else:
        call = None
    return HistoryItem(str(item.get("type")), item, call, response, None, bool(blobs), thread, turn, not origin)
