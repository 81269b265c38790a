"""Folding the items of a replay: an injection, items under `auto-compact-N`, or a snapshot."""

from itemfold.core.history import matching, pairing
from itemfold.core.history.compactions import note_foreign_compaction, take_summary
from itemfold.core.history.context import fold_context, is_context, is_known_context
from itemfold.core.history.open_calls import close_call, close_calls, hold_call, open_call, unpark
from itemfold.core.history.write import FoldContext, add, drop, drop_echo, is_equal, restate
from itemfold.core.item.incoming import CALL, OUTPUT, USER, IncomingItem, ids_conflict
from itemfold.core.model.cursor import Cursor
from itemfold.core.model.open_work import OpenCall
from itemfold.core.model.rows import ItemRow
from itemfold.core.model.timeline import by_call_id
from itemfold.wire.codex.context import TRAJECTORY_TYPES


def fold_replayed(at: FoldContext, cursor: Cursor, copy: IncomingItem) -> ItemRow | None:
    """Fold one replayed copy, and return the item that it is or repeats. Context and repairs have none."""
    if is_known_context(at, copy):
        fold_context(at, copy)
        return None
    if at.timeline.summaries and (summary := take_summary(at, cursor, copy)):
        return summary
    named_call = matching.take_public_call_id(at.timeline, copy)
    if copy.kind is OUTPUT:
        return _fold_output(at, cursor, copy, named_call)
    if named_call and not cursor.holds(named_call):
        return _matched(at, cursor, copy, named_call, "public call id")
    if match := matching.find_original(cursor, copy, reuses_ids=at.session.head.reuses_ids):
        return _matched(at, cursor, copy, *match)
    if is_context(at.session, copy, supplied=at.origin == "harness", opening=_is_opening(at, cursor)):
        fold_context(at, copy)
        return None
    if earlier := matching.earlier_copy(cursor, copy):
        return _repeated(at, cursor, copy, earlier)
    if trajectory := fold_replayed_trajectory(at, cursor, copy):
        return trajectory
    return _append(at, cursor, copy)


def _is_opening(at: FoldContext, cursor: Cursor) -> bool:
    """Whether the replay has not begun yet.

    The server adds its context ahead of the echoes. Without the request, only that order tells them apart.
    """
    if at.origin == "harness" or cursor.thread is None or not at.session.thread_at[cursor.thread].opening:
        return False
    return at.session.is_expecting(cursor.thread) or not cursor.has_replayed


def _matched(at: FoldContext, cursor: Cursor, copy: IncomingItem, entry: ItemRow, rule: str) -> ItemRow:
    cursor.match(entry)
    restate(at, entry, copy, f"replay: {rule}")
    _follow_calls(at, cursor, entry)
    return entry


def _append(at: FoldContext, cursor: Cursor, copy: IncomingItem, answers: ItemRow | None = None) -> ItemRow:
    entry = add(at, copy, "replay: matches nothing", answers=answers)
    if entry.pause is None and cursor.thread is not None and at.session.thread_at[cursor.thread].opening:
        at.session.change(entry, pause=cursor.thread)
    cursor.hold(entry)
    cursor.pass_new()
    _follow_calls(at, cursor, entry)
    return entry


def _follow_calls(at: FoldContext, cursor: Cursor, entry: ItemRow) -> None:
    calls = cursor.calls
    if entry.kind is CALL:
        open_call(at.session, calls, OpenCall(entry.call_id or "", entry.row))
    elif entry.kind is USER:
        # A call that an earlier turn left unanswered must not take the output of a later one with its id.
        close_calls(at.session, calls)


def _repeated(at: FoldContext, cursor: Cursor, copy: IncomingItem, earlier: ItemRow) -> ItemRow:
    cursor.pass_known()
    if copy.kind is CALL:
        hold_call(at.session, cursor.calls, earlier, copy, "second copy in one replay")
    else:
        drop_echo(at.session, earlier, copy, "replay: second copy in one replay")
    return earlier


def fold_replayed_trajectory(at: FoldContext, cursor: Cursor, copy: IncomingItem) -> ItemRow | None:
    """Fold the copy if it is trajectory, which a summary is only once it has been seen to be one."""
    known = at.session.unplaced.get(copy.digest)
    if known and known.item_class == "trajectory" and not ids_conflict(known.provider_id, copy.id):
        drop_echo(at.session, known, copy, "replay: known trajectory")
        # At the start of a replay it stands in for what came before.
        if cursor.last_match < 0 and copy.type != "other":
            cursor.pass_new()
        return known
    if copy.type not in TRAJECTORY_TYPES:
        return None
    if copy.type not in ("other", "ghost_snapshot"):
        cursor.pass_new()
    if copy.type == "compaction":
        note_foreign_compaction(at)
    return add(at, copy, "replay: new trajectory", item_class="trajectory")


def _fold_output(at: FoldContext, cursor: Cursor, copy: IncomingItem, named_call: ItemRow | None) -> ItemRow | None:
    session, calls = at.session, cursor.calls
    if named_call:
        waiting = next((call for call in calls if call.entry == named_call.row), None)
    else:
        waiting = pairing.waiting_in_replay(at, cursor, copy)
    held = unpark(session, waiting.parked) if waiting and waiting.parked is not None else None
    call: ItemRow | None = session.entry_at[waiting.entry] if waiting else named_call
    if waiting:
        close_call(session, calls, waiting)
    if not cursor.is_snapshot and matching.is_repair(at.timeline, call, copy):
        drop(session, copy, "identical", "replay: a repair's aborted output")
        return None
    if match := matching.find_original(cursor, copy, reuses_ids=session.head.reuses_ids):
        return _matched(at, cursor, copy, *match)
    if call and held:
        return _fold_held_exchange(at, cursor, call, held, copy)
    if call is None and (earlier := matching.earlier_copy(cursor, copy)):
        return _repeated(at, cursor, copy, earlier)
    if call := call or pairing.latest_in_replay(cursor, copy.call_id):
        return _fold_output_of(at, cursor, call, copy)
    return _fold_output_without_its_call(at, cursor, copy)


def _fold_held_exchange(
    at: FoldContext, cursor: Cursor, original: ItemRow, held: IncomingItem, output: IncomingItem
) -> ItemRow:
    """Fold a held call together with its output.

    A held call was an echo if its output is one too. Otherwise both are new.
    """
    earlier = matching.earlier_exchange(at.timeline, original, output)
    if earlier and not ids_conflict(earlier.provider_id, output.id):
        return _repeated(at, cursor, output, earlier)
    if harness_supplied := next((known for known in at.timeline.outputs_of(original) if known.harness_supplied), None):
        restate(at, harness_supplied, output, "replay: the harness stated this output")
        return harness_supplied
    call = add(at, held, "replay: a held call with another output")
    cursor.hold(call)
    return _append(at, cursor, output, answers=call)


def _fold_output_of(at: FoldContext, cursor: Cursor, call: ItemRow, copy: IncomingItem) -> ItemRow:
    if original := matching.next_output(cursor, call, copy):
        return _matched(at, cursor, copy, original, "next output of its call")
    for known in at.timeline.outputs_of(call) if copy.call_id else ():
        if is_equal(known, copy) and not ids_conflict(known.provider_id, copy.id):
            return _repeated(at, cursor, copy, known)
        if known.harness_supplied and copy.type != "custom_tool_call_output":
            restate(at, known, copy, "replay: the harness stated this output")
            return known
    return _append(at, cursor, copy, answers=call)


def _fold_output_without_its_call(at: FoldContext, cursor: Cursor, copy: IncomingItem) -> ItemRow:
    """Fold a replayed output whose call the replay has not had.

    The call, if there is one, was in an earlier snapshot or in a part that the replay leaves out.
    """
    timeline = at.timeline
    unanswered = pairing.oldest_unanswered(timeline, copy.call_id)
    if unanswered and cursor.is_snapshot:
        return _append(at, cursor, copy, answers=unanswered)
    may_match = copy.call_id or not cursor.is_snapshot
    if may_match and (equal := matching.with_equal_content(cursor, copy, anywhere=bool(copy.call_id))):
        return _matched(at, cursor, copy, equal, "equal output")
    calls = timeline.positions(by_call_id, copy.call_id)
    if unanswered is None and copy.call_id and len(calls) == 1:
        return _fold_output_of(at, cursor, timeline.entries[calls[0]], copy)
    return _append(at, cursor, copy, answers=unanswered)
