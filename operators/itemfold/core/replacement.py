"""`harness/historyReplaced`: the harness compacted or edited its log, and this is now all of it."""

from collections import defaultdict, deque

from itemfold.core import originals
from itemfold.core.classes import fold_context, is_supplied_context
from itemfold.core.copies import CALL, OUTPUT, USER, Copy
from itemfold.core.items import Arrival, add, emit_item, is_same, take_content
from itemfold.core.pages import Pages
from itemfold.core.progress import Place
from itemfold.core.replay import Replay
from itemfold.core.replayed import fold_replayed_trajectory
from itemfold.core.retractions import retract
from itemfold.core.rows import Entry
from itemfold.wire.context import TRAJECTORY_TYPES
from itemfold.wire.events import ItemAdded


def replace_history(at: Arrival, copies: list[Copy]) -> None:
    replay = Replay(at.timeline, Place(), Pages())
    history = [copy for copy in copies if not _fold_if_not_history(at, replay, copy)]
    call_of = _pair_outputs(history)
    replay.place.after_new = False
    known: list[Entry | None] = []
    for index, copy in enumerate(history):
        named_call = originals.take_public_call_id(at.timeline, copy)
        if index in call_of:
            entry = _find_output(replay, known[call_of[index]], copy)
        else:
            entry = _find(at, replay, copy, named_call)
        if entry:
            replay.match(entry)
        else:
            replay.place.after_new = True
        known.append(entry)

    retract(at.session, at.timeline, 0, None, "replaced")
    placed: dict[int, Entry] = {}
    for index, (copy, entry) in enumerate(zip(history, known, strict=True)):
        if entry:
            placed[index] = _put_back(at, entry, copy)
        elif not copy.is_repair():
            call = placed[call_of[index]] if index in call_of else None
            placed[index] = add(at, copy, "replacement: new item", answers=call)
    _move_threads_to_the_end(at)


def _fold_if_not_history(at: Arrival, replay: Replay, copy: Copy) -> bool:
    if is_supplied_context(at, copy):
        fold_context(at, copy)
        return True
    return copy.type in TRAJECTORY_TYPES and fold_replayed_trajectory(at, replay, copy) is not None


def _pair_outputs(history: list[Copy]) -> dict[int, int]:
    """For each output, the index of the call that it answers."""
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


def _find_output(replay: Replay, call: Entry | None, copy: Copy) -> Entry | None:
    if call is None or originals.is_repair(replay.timeline, call, copy):
        return None
    entry = originals.next_output(replay, call, copy)
    return entry if entry and entry.public_call_id == call.public_call_id else None


def _find(at: Arrival, replay: Replay, copy: Copy, named_call: Entry | None) -> Entry | None:
    """Anything but an output whose call is in the replacement."""
    if named_call and copy.kind is CALL and not replay.holds(named_call):
        return named_call
    if match := originals.find_original(replay, copy, reuses_ids=at.session.head.reuses_ids):
        return match[0]
    return originals.with_equal_content(replay, copy, anywhere=False) if copy.kind is OUTPUT else None


def _put_back(at: Arrival, entry: Entry, copy: Copy) -> Entry:
    if not is_same(entry, copy):
        take_content(at, entry, copy)
    entry.position = len(at.timeline.entries)
    at.timeline.entries.append(entry)
    emit_item(at, ItemAdded, entry, copy, "replacement: known item")
    return entry


def _move_threads_to_the_end(at: Arrival) -> None:
    """A thread that was running before has all this behind it: a prompt injected next is a new one."""
    session, last = at.session, len(at.timeline.entries) - 1
    for row in session.thread_rows.values():
        if row.timeline == at.timeline.name and not row.fresh:
            row.last_position, row.replaced = last, True
            session.changed(row)
            if thread := session.active.get(row.provider_id):
                thread.state.place.last_match = thread.state.place.last_live = last
