"""Folding the items of a replay: an injection, items under `auto-compact-N`, or a snapshot."""

from itemfold.core import originals
from itemfold.core.classes import fold_context, is_context, is_known_context
from itemfold.core.compactions import note_foreign_compaction, take_summary
from itemfold.core.copies import CALL, OUTPUT, USER, Copy, ids_conflict
from itemfold.core.held import close_call, close_calls, hold_call, oldest_call, open_call, unpark
from itemfold.core.items import Arrival, add, difference, drop, is_equal, restate
from itemfold.core.pages import Table
from itemfold.core.progress import OpenCall
from itemfold.core.replay import Replay
from itemfold.core.rows import Entry
from itemfold.core.timeline import by_call_id
from itemfold.wire.context import TRAJECTORY_TYPES


def fold_replayed(at: Arrival, replay: Replay, copy: Copy) -> Entry | None:
    """Fold one replayed copy, and return the item that it is or repeats. Context and repairs have none."""
    if is_known_context(at, copy):
        fold_context(at, copy)
        return None
    if at.timeline.summaries and (summary := take_summary(at, replay, copy)):
        return summary
    named_call = originals.take_public_call_id(at.timeline, copy)
    if copy.kind is OUTPUT:
        return _fold_output(at, replay, copy, named_call)
    if named_call and not replay.holds(named_call):
        return _matched(at, replay, copy, named_call, "public call id")
    if match := originals.find_original(replay, copy, reuses_ids=at.session.head.reuses_ids):
        return _matched(at, replay, copy, *match)
    if is_context(at.session, copy, supplied=at.origin == "harness", opening=_is_opening(at, replay)):
        fold_context(at, copy)
        return None
    if earlier := originals.earlier_copy(replay, copy):
        return _repeated(at, replay, copy, earlier)
    if trajectory := fold_replayed_trajectory(at, replay, copy):
        return trajectory
    return _append(at, replay, copy)


def _is_opening(at: Arrival, replay: Replay) -> bool:
    """The server adds its context ahead of the echoes. Without the request, only that order tells them apart."""
    if at.origin == "harness" or replay.thread is None or not at.session.rows[replay.thread].opening:
        return False
    return (Table.EXPECTED, replay.thread) in at.session.tables or not replay.bits.values


def _matched(at: Arrival, replay: Replay, copy: Copy, entry: Entry, rule: str) -> Entry:
    replay.match(entry)
    restate(at, entry, copy, f"replay: {rule}")
    _follow_calls(at, replay, entry)
    return entry


def _append(at: Arrival, replay: Replay, copy: Copy, answers: Entry | None = None) -> Entry:
    entry = add(at, copy, "replay: matches nothing", answers=answers)
    replay.hold(entry)
    replay.place.after_new = True
    _follow_calls(at, replay, entry)
    return entry


def _follow_calls(at: Arrival, replay: Replay, entry: Entry) -> None:
    calls = replay.place.calls
    if entry.kind is CALL:
        open_call(at.session, calls, OpenCall(entry.call_id or "", entry.row))
    elif entry.kind is USER:
        # A call that an earlier turn left unanswered must not take the output of a later one with its id.
        close_calls(at.session, calls)


def _repeated(at: Arrival, replay: Replay, copy: Copy, earlier: Entry) -> Entry:
    replay.place.after_new = False
    if copy.kind is CALL:
        hold_call(at.session, replay.place.calls, earlier, copy, "second copy in one replay")
    else:
        drop(at.session, copy, difference(earlier, copy), "replay: second copy in one replay")
    return earlier


def fold_replayed_trajectory(at: Arrival, replay: Replay, copy: Copy) -> Entry | None:
    """Fold the copy if it is trajectory, which a summary is only once it has been seen to be one."""
    known = at.session.unplaced.get(copy.digest)
    if known and known.item_class == "trajectory" and not ids_conflict(known.provider_id, copy.id):
        drop(at.session, copy, difference(known, copy), "replay: known trajectory")
        # At the start of a replay it stands in for what came before.
        replay.place.after_new |= replay.place.last_match < 0 and copy.type != "other"
        return known
    if copy.type not in TRAJECTORY_TYPES:
        return None
    replay.place.after_new |= copy.type not in ("other", "ghost_snapshot")
    if copy.type == "compaction":
        note_foreign_compaction(at)
    return add(at, copy, "replay: new trajectory", item_class="trajectory")


def _fold_output(at: Arrival, replay: Replay, copy: Copy, named_call: Entry | None) -> Entry | None:
    session, calls = at.session, replay.place.calls
    if named_call:
        waiting = next((call for call in calls if call.entry == named_call.row), None)
    else:
        waiting = _waiting_call(at, replay, copy)
    held = unpark(session, waiting.parked) if waiting and waiting.parked is not None else None
    call: Entry | None = session.rows[waiting.entry] if waiting else named_call
    if waiting:
        close_call(session, calls, waiting)
    if not replay.is_snapshot and originals.is_repair(at.timeline, call, copy):
        drop(session, copy, "identical", "replay: a repair's aborted output")
        return None
    if match := originals.find_original(replay, copy, reuses_ids=session.head.reuses_ids):
        return _matched(at, replay, copy, *match)
    if call and held:
        return _fold_held_exchange(at, replay, call, held, copy)
    if call is None and (earlier := originals.earlier_copy(replay, copy)):
        return _repeated(at, replay, copy, earlier)
    if call := call or originals.latest_replayed_call(replay, copy.call_id):
        return _fold_output_of(at, replay, call, copy)
    return _fold_output_without_its_call(at, replay, copy)


def _waiting_call(at: Arrival, replay: Replay, copy: Copy) -> OpenCall | None:
    """The oldest call with this id, unless it has no output and a later one is known to have had this one."""
    calls = replay.place.calls
    oldest = oldest_call(calls, copy.call_id)
    if oldest and len(calls) > 1 and not at.timeline.is_answered(at.session.rows[oldest.entry]):
        for call in calls:
            if call.call_id == copy.call_id and call.parked is None:
                outputs = at.timeline.outputs_of(at.session.rows[call.entry])
                if outputs and is_equal(outputs[0], copy):
                    return call
    return oldest


def _fold_held_exchange(at: Arrival, replay: Replay, original: Entry, held: Copy, output: Copy) -> Entry:
    """A held call was an echo if its output is one too. Otherwise both are new."""
    earlier = originals.earlier_exchange(at.timeline, original, output)
    if earlier and not ids_conflict(earlier.provider_id, output.id):
        return _repeated(at, replay, output, earlier)
    if stated := next((known for known in at.timeline.outputs_of(original) if known.stated), None):
        restate(at, stated, output, "replay: the harness stated this output")
        return stated
    call = add(at, held, "replay: a held call with another output")
    replay.hold(call)
    return _append(at, replay, output, answers=call)


def _fold_output_of(at: Arrival, replay: Replay, call: Entry, copy: Copy) -> Entry:
    if original := originals.next_output(replay, call, copy):
        return _matched(at, replay, copy, original, "next output of its call")
    for known in at.timeline.outputs_of(call) if copy.call_id else ():
        if is_equal(known, copy) and not ids_conflict(known.provider_id, copy.id):
            return _repeated(at, replay, copy, known)
        if known.stated and copy.type != "custom_tool_call_output":
            restate(at, known, copy, "replay: the harness stated this output")
            return known
    return _append(at, replay, copy, answers=call)


def _fold_output_without_its_call(at: Arrival, replay: Replay, copy: Copy) -> Entry:
    """The call, if there is one, was in an earlier snapshot or in a part that the replay leaves out."""
    timeline = at.timeline
    unanswered = timeline.oldest_unanswered(copy.call_id)
    if unanswered and replay.is_snapshot:
        return _append(at, replay, copy, answers=unanswered)
    may_match = copy.call_id or not replay.is_snapshot
    if may_match and (equal := originals.with_equal_content(replay, copy, anywhere=bool(copy.call_id))):
        return _matched(at, replay, copy, equal, "equal output")
    calls = timeline.positions(by_call_id, copy.call_id)
    if unanswered is None and copy.call_id and len(calls) == 1:
        return _fold_output_of(at, replay, timeline.entries[calls[0]], copy)
    return _append(at, replay, copy, answers=unanswered)
