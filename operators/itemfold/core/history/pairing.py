"""Which call an output answers.

Providers reuse call ids, so the id alone does not say. It is the oldest call with that id that still waits,
and failing that the latest call with it. A call that an earlier turn left unanswered waits no longer.
"""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable

from itemfold.core.history.write import FoldContext, is_equal
from itemfold.core.item.incoming import CALL, OUTPUT, USER, IncomingItem
from itemfold.core.model.cursor import Cursor
from itemfold.core.model.open_work import OpenCall
from itemfold.core.model.rows import ItemRow
from itemfold.core.model.timeline import Timeline, by_call_id


def oldest_waiting(calls: Iterable[OpenCall], call_id: str | None) -> OpenCall | None:
    """Return the oldest open call with this id. A held call comes after any that is certain."""
    held = None
    for call in calls:
        if call.call_id == call_id:
            if call.parked is None:
                return call
            held = held or call
    return held


def oldest_unanswered(timeline: Timeline, call_id: str | None) -> ItemRow | None:
    """Among the latest calls with this id: one before an answered call, or in an earlier turn, is given up."""
    oldest = None
    for position in reversed(timeline.positions(by_call_id, call_id)):
        call = timeline.entries[position]
        if timeline.is_answered(call) or (oldest and call.turn != oldest.turn):
            break
        oldest = call
    return oldest


def unanswered_call(at: FoldContext, waiting: OpenCall | None, output: IncomingItem) -> ItemRow | None:
    """Find an output's call: the one that is waiting in the turn, or else one that the turn has lost track of."""
    return at.session.entry_at[waiting.entry] if waiting else oldest_unanswered(at.timeline, output.call_id)


def latest_calls(timeline: Timeline, call_id: str | None) -> list[ItemRow]:
    """Return the last call with this id, and before it any others with the id in the same response."""
    calls: list[ItemRow] = []
    for position in reversed(timeline.positions(by_call_id, call_id) if call_id else ()):
        call = timeline.entries[position]
        if calls and (call.response_id is None or call.response_id != calls[-1].response_id):
            break
        calls.append(call)
    return calls[::-1]


def waiting_in_replay(at: FoldContext, cursor: Cursor, output: IncomingItem) -> OpenCall | None:
    """Find an output's call in a replay: the oldest, unless it has no output and a later one is known to have had this
    one.
    """
    calls, entry_at = cursor.calls, at.session.entry_at
    oldest = oldest_waiting(calls, output.call_id)
    if oldest and len(calls) > 1 and not at.timeline.is_answered(entry_at[oldest.entry]):
        for call in calls:
            if call.call_id == output.call_id and call.parked is None:
                outputs = at.timeline.outputs_of(entry_at[call.entry])
                if outputs and is_equal(outputs[0], output):
                    return call
    return oldest


def latest_in_replay(cursor: Cursor, call_id: str | None) -> ItemRow | None:
    """Return the call with this id that the replay passed last."""
    positions = cursor.timeline.positions(by_call_id, call_id)
    passed = len(positions) if cursor.after_new else bisect_right(positions, cursor.last_match)
    call = cursor.timeline.entries[positions[passed - 1]] if passed else None
    return call if call and cursor.holds(call) else None


def pair_up(history: list[IncomingItem]) -> dict[int, int]:
    """Map each output to the index of the call that it answers."""
    call_of: dict[int, int] = {}
    latest: dict[str | None, int] = {}
    unanswered: defaultdict[str | None, deque[int]] = defaultdict(deque)
    for index, copy in enumerate(history):
        if copy.kind is USER:
            unanswered.clear()
        elif copy.kind is CALL:
            unanswered[copy.call_id].append(index)
            latest[copy.call_id] = index
        elif copy.kind is OUTPUT and copy.call_id in latest:
            waiting = unanswered[copy.call_id]
            call_of[index] = waiting.popleft() if waiting else latest[copy.call_id]
    return call_of
