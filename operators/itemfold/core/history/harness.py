"""Items that the harness states itself. Its calls and outputs have the last word over a provider's copies."""

from itemfold.core.history import pairing
from itemfold.core.history.context import fold_context, is_supplied_context
from itemfold.core.history.matching import take_public_call_id
from itemfold.core.history.open_calls import close_call
from itemfold.core.history.write import FoldContext, add, has_same_role, is_equal, restate
from itemfold.core.item.incoming import CALL, OUTPUT, IncomingItem, ids_conflict
from itemfold.core.model.open_work import Turn
from itemfold.core.model.rows import ItemRow
from itemfold.core.model.timeline import Timeline, by_id, by_public_call_id
from itemfold.core.turn.lifecycle_match import call_known_by_view
from itemfold.core.turn.server_requests import note_output
from itemfold.wire.codex.context import TRAJECTORY_TYPES


def fold_harness_item(at: FoldContext, turn: Turn | None, copy: IncomingItem) -> None:
    timeline = at.timeline
    named_call = take_public_call_id(timeline, copy)
    known = timeline.latest(by_id, (copy.type, copy.id)) if copy.id else None
    if is_supplied_context(at, copy):
        fold_context(at, copy)
    elif copy.type in TRAJECTORY_TYPES:
        add(at, copy, "harness: trajectory", item_class="trajectory")
    elif known and not named_call and _is_copy_of(at, known, copy):
        restate(at, known, copy, "harness: known id")
    elif copy.kind is OUTPUT:
        _fold_output(at, turn, copy, named_call)
    elif copy.kind is CALL and (call := named_call or _call_restated(timeline, copy)):
        restate(at, call, copy, "harness: restates a call")
    else:
        add(at, copy, "harness: new item")


def _is_copy_of(at: FoldContext, known: ItemRow, copy: IncomingItem) -> bool:
    """Whether an item repeats a known one.

    A known id makes a copy, unless it may be a reused one that begins or answers another exchange.
    """
    if known.call_id != copy.call_id or not (is_equal(known, copy) or has_same_role(known, copy)):
        return False
    if is_equal(known, copy) and not at.session.head.reuses_ids:
        return True
    if copy.kind is CALL:
        return not (known.harness_supplied and at.timeline.is_answered(known))
    return copy.kind is not OUTPUT or pairing.oldest_unanswered(at.timeline, copy.call_id) is None


def _call_restated(timeline: Timeline, copy: IncomingItem) -> ItemRow | None:
    calls = [call for call in pairing.latest_calls(timeline, copy.call_id) if call.type == copy.type]
    calls = [call for call in calls if not ids_conflict(call.provider_id, copy.id)]
    from_provider = [call for call in calls if not call.harness_supplied]
    unanswered = [call for call in calls if not timeline.is_answered(call)]
    equal = (call for call in from_provider + unanswered if is_equal(call, copy))
    return next(equal, None) or next((call for call in unanswered if not call.harness_supplied), None)


def _fold_output(at: FoldContext, turn: Turn | None, copy: IncomingItem, call: ItemRow | None) -> None:
    timeline, session = at.timeline, at.session
    if call is None and (view_public_id := call_known_by_view(session, turn, copy.call_id)):
        _fold_output_of_unseen_call(at, turn, copy, view_public_id)
        return
    if call is None:
        waiting = (
            pairing.oldest_waiting([call for call in turn.calls if call.parked is None], copy.call_id) if turn else None
        )
        call = pairing.unanswered_call(at, waiting, copy)
    if call is None or timeline.is_answered(call):
        _fold_output_of_answered(at, copy, [call] if call else pairing.latest_calls(timeline, copy.call_id))
    else:
        add(at, copy, "harness: answers its call", answers=call)
    if turn and call:
        turn.after_output = True
        note_output(session, turn, call.public_call_id, "answered_directly")
        for waiting in [waiting for waiting in turn.calls if waiting.entry == call.row and waiting.parked is None]:
            close_call(session, turn.calls, waiting)


def _fold_output_of_unseen_call(at: FoldContext, turn: Turn | None, copy: IncomingItem, public_call_id: str) -> None:
    """Add an output whose call never came raw. An earlier call with the same id has nothing to do with it."""
    if known := at.timeline.latest(by_public_call_id, public_call_id):
        restate(at, known, copy, "harness: restates an output")
    else:
        add(at, copy, "harness: answers a call that never came raw", view_public_id=public_call_id)
    if turn:
        note_output(at.session, turn, public_call_id, "answered_directly")


def _fold_output_of_answered(at: FoldContext, copy: IncomingItem, calls: list[ItemRow]) -> None:
    outputs = [output for call in calls for output in at.timeline.outputs_of(call) if output.type == copy.type]
    from_provider = [output for output in outputs if not output.harness_supplied]
    equal = (output for output in from_provider + outputs if is_equal(output, copy))
    original = next(equal, None) or next(iter(from_provider), None)
    if original is None and outputs and copy.type != "custom_tool_call_output":
        original = outputs[-1]
    if original:
        restate(at, original, copy, "harness: restates an output")
    else:
        add(at, copy, "harness: new output", answers=calls[-1] if calls else None)
