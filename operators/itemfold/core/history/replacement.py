"""`harness/historyReplaced`: the harness compacted or edited its log, and this is now all of it."""

from itemfold.core.history import matching, pairing
from itemfold.core.history.context import fold_context, is_supplied_context
from itemfold.core.history.replayed import fold_replayed_trajectory
from itemfold.core.history.retractions import retract
from itemfold.core.history.write import FoldContext, add, emit_item, is_same, take_content
from itemfold.core.item.incoming import CALL, OUTPUT, IncomingItem
from itemfold.core.model.cursor import Cursor
from itemfold.core.model.rows import ItemRow
from itemfold.wire.codex.context import TRAJECTORY_TYPES
from itemfold.wire.events import ItemAdded


def replace_history(at: FoldContext, copies: list[IncomingItem]) -> None:
    cursor = Cursor(at.timeline)
    history = [copy for copy in copies if not _fold_if_not_history(at, cursor, copy)]
    call_of = pairing.pair_up(history)
    cursor.pass_known()
    known: list[ItemRow | None] = []
    for index, copy in enumerate(history):
        named_call = matching.take_public_call_id(at.timeline, copy)
        if index in call_of:
            entry = _find_output(cursor, known[call_of[index]], copy)
        else:
            entry = _find(at, cursor, copy, named_call)
        if entry:
            cursor.match(entry)
        else:
            cursor.pass_new()
        known.append(entry)

    retract(at.session, at.timeline, 0, None, "replaced")
    placed: dict[int, ItemRow] = {}
    for index, (copy, entry) in enumerate(zip(history, known, strict=True)):
        if entry:
            placed[index] = _put_back(at, entry, copy)
        elif not copy.is_repair():
            call = placed[call_of[index]] if index in call_of else None
            placed[index] = add(at, copy, "replacement: new item", answers=call)
    _move_threads_to_the_end(at)


def _fold_if_not_history(at: FoldContext, cursor: Cursor, copy: IncomingItem) -> bool:
    if is_supplied_context(at, copy):
        fold_context(at, copy)
        return True
    return copy.type in TRAJECTORY_TYPES and fold_replayed_trajectory(at, cursor, copy) is not None


def _find_output(cursor: Cursor, call: ItemRow | None, copy: IncomingItem) -> ItemRow | None:
    if call is None or matching.is_repair(cursor.timeline, call, copy):
        return None
    entry = matching.next_output(cursor, call, copy)
    return entry if entry and entry.public_call_id == call.public_call_id else None


def _find(at: FoldContext, cursor: Cursor, copy: IncomingItem, named_call: ItemRow | None) -> ItemRow | None:
    """Anything but an output whose call is in the replacement."""
    if named_call and copy.kind is CALL and not cursor.holds(named_call):
        return named_call
    if match := matching.find_original(cursor, copy, reuses_ids=at.session.head.reuses_ids):
        return match[0]
    return matching.with_equal_content(cursor, copy, anywhere=False) if copy.kind is OUTPUT else None


def _put_back(at: FoldContext, entry: ItemRow, copy: IncomingItem) -> ItemRow:
    if not is_same(entry, copy):
        take_content(at, entry, copy)
    at.session.change(entry, position=len(at.timeline.entries), is_placed_by_harness=True)
    at.timeline.entries.append(entry)
    emit_item(at, ItemAdded, entry, copy, "replacement: known item")
    return entry


def _move_threads_to_the_end(at: FoldContext) -> None:
    """Move each thread's cursor to the end of the history.

    A thread that was running before has all this behind it: a prompt injected next is a new one.
    """
    session, last = at.session, len(at.timeline.entries) - 1
    for row in session.thread_rows.values():
        if row.timeline == at.timeline.name and not row.fresh:
            session.change(row, last_position=last, replaced=True, lacks_past=None)
            if thread := session.active.get(row.name):
                thread.cursor.pass_live(last)
