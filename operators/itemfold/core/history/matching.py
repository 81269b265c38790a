"""Which known item a replayed copy is: by id, then by call id, then by content. Nothing here changes state."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import takewhile

from itemfold.core.history.write import has_same_role, is_equal
from itemfold.core.item.incoming import CALL, OUTPUT, USER, IncomingItem, ids_conflict, is_issued
from itemfold.core.model.cursor import Cursor
from itemfold.core.model.rows import ItemRow
from itemfold.core.model.timeline import (
    Timeline,
    by_call_id,
    by_content,
    by_id,
    by_id_and_content,
    unissued_by_call_id,
    unissued_by_content,
)

Match = tuple[ItemRow, str]
"""An original, and the rule that found it."""

_PUBLIC_ID_LENGTH = 36
_MAX_TWINS_TRIED = 256


def take_public_call_id(timeline: Timeline, copy: IncomingItem) -> ItemRow | None:
    """If the copy names its call by the public id, put the provider's id back and return that call."""
    if copy.call_id is None or len(copy.call_id) != _PUBLIC_ID_LENGTH:
        return None
    if call := timeline.call_with(copy.call_id):
        copy.call_id = copy.item["call_id"] = call.call_id
    return call


def find_original(cursor: Cursor, copy: IncomingItem, *, reuses_ids: bool) -> Match | None:
    """Find the item that a replayed one repeats.

    For an output this tries only the id: beyond that, an output is found through its call.
    """
    if entry := _with_same_id(cursor, copy, reuses_ids):
        return entry, "same id"
    if copy.kind is CALL and copy.call_id:
        entry = _with_same_call_id(cursor, copy)
        return (entry, "same call id") if entry else None
    if copy.kind is OUTPUT or cursor.is_snapshot or (copy.kind is USER and cursor.after_new):
        return None
    entry = with_equal_content(cursor, copy, anywhere=False)
    return (entry, "equal content") if entry else None


def _with_same_id(cursor: Cursor, copy: IncomingItem, reuses_ids: bool) -> ItemRow | None:
    entry = cursor.find(by_id, (copy.type, copy.id), anywhere=True) if copy.id else None
    if entry is None or is_equal(entry, copy):
        return entry
    if equal := cursor.find(by_id_and_content, (copy.id, copy.digest, copy.call_id), anywhere=True):
        return equal
    if not has_same_role(entry, copy):
        return None
    # Where ids come again, an id alone is too little to let one item overwrite another.
    return entry if entry.call_id == copy.call_id and (not reuses_ids or cursor.is_next(entry)) else None


def _with_same_call_id(cursor: Cursor, copy: IncomingItem) -> ItemRow | None:
    if equal := with_equal_content(cursor, copy, anywhere=True):
        return equal
    call = cursor.find(unissued_by_call_id if is_issued(copy.id) else by_call_id, copy.call_id, anywhere=True)
    if call is None or call.type != copy.type:
        return None
    follows_last_match = cursor.last_match >= 0 and cursor.is_next(call)
    return call if call.harness_supplied or follows_last_match or not cursor.timeline.is_answered(call) else None


def with_equal_content(cursor: Cursor, copy: IncomingItem, *, anywhere: bool) -> ItemRow | None:
    key_of = unissued_by_content if is_issued(copy.id) else by_content
    return cursor.find(key_of, (copy.digest, copy.call_id), anywhere=anywhere)


def common_start(history: Iterable[ItemRow], copies: list[IncomingItem]) -> dict[int, ItemRow]:
    """Pair the first copies with the history's first items for as long as they are equal, by each copy's index."""
    pairs = takewhile(lambda pair: pair[0].digest == pair[1].digest, zip(history, copies, strict=False))
    return {index: entry for index, (entry, _) in enumerate(pairs)}


def next_output(cursor: Cursor, call: ItemRow, copy: IncomingItem) -> ItemRow | None:
    """Return the first of a call's outputs that the replay does not hold, preferring an equal one."""
    outputs = [output for output in cursor.timeline.outputs_of(call) if not cursor.holds(output)]
    outputs = [
        o for o in outputs if o.harness_supplied or (o.type == copy.type and not ids_conflict(o.provider_id, copy.id))
    ]
    if not outputs:
        return None
    equal = next((output for output in outputs if is_equal(output, copy)), None)
    return equal or _output_of_a_twin(cursor, call, copy) or outputs[0]


def _output_of_a_twin(cursor: Cursor, call: ItemRow, copy: IncomingItem) -> ItemRow | None:
    """Find this output under an equal call.

    A truncated replay can take a call for an earlier, equal one. Its output shows which it really was.
    """
    timeline = cursor.timeline
    positions = timeline.positions(by_content, (copy.digest, copy.call_id))
    start = bisect_right(positions, call.position or 0)
    for position in positions[start : start + _MAX_TWINS_TRIED]:
        output = timeline.entries[position]
        twin = timeline.call_with(output.public_call_id)
        is_free = not cursor.holds(output) and not ids_conflict(output.provider_id, copy.id)
        if is_free and twin and twin.digest == call.digest and not cursor.holds(twin):
            return output
    return None


def earlier_copy(cursor: Cursor, copy: IncomingItem) -> ItemRow | None:
    """Return an item that this replay has had already, with equal content under the same id or call id."""
    timeline = cursor.timeline
    known_id = copy.id and timeline.positions(by_id, (copy.type, copy.id))
    entry = timeline.latest(by_id_and_content, (copy.id, copy.digest, copy.call_id)) if known_id else None
    if entry is None and copy.kind is CALL and copy.call_id:
        key_of = unissued_by_content if is_issued(copy.id) else by_content
        entry = timeline.latest(key_of, (copy.digest, copy.call_id))
        if entry and (entry.position or 0) <= cursor.last_live:
            return None
    return entry if entry and cursor.holds(entry) else None


def earlier_exchange(timeline: Timeline, call: ItemRow, output: IncomingItem) -> ItemRow | None:
    """Return an output equal to this one, that answers a call equal to this one."""
    calls = timeline.positions(by_content, (call.digest, call.call_id))
    outputs = timeline.positions(by_content, (output.digest, output.call_id))
    if len(calls) < len(outputs):
        candidates = (o for position in reversed(calls) for o in timeline.outputs_of(timeline.entries[position]))
        return next((candidate for candidate in candidates if is_equal(candidate, output)), None)
    for position in reversed(outputs):
        answered = timeline.call_with(timeline.entries[position].public_call_id)
        if answered and answered.digest == call.digest:
            return timeline.entries[position]
    return None


def is_repair(timeline: Timeline, call: ItemRow | None, output: IncomingItem) -> bool:
    """Whether the cache made this output up. It does so only for a call that has none."""
    return output.is_repair() and not (call and any(is_equal(known, output) for known in timeline.outputs_of(call)))
