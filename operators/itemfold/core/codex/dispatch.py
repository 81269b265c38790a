"""Which rule each method goes to."""

from collections.abc import Callable

from itemfold.core.codex import client, reviews
from itemfold.core.codex.activity import announce_answer, announce_name, fold_activity
from itemfold.core.codex.addressing import address
from itemfold.core.codex.aliases import is_news_under_alias
from itemfold.core.codex.auditing import audit_message
from itemfold.core.codex.chunks import fold_chunk
from itemfold.core.codex.reading import REPLY, Incoming
from itemfold.core.codex.rollouts import fold_from_rollout
from itemfold.core.history import injections, retractions
from itemfold.core.history.harness import fold_harness_item
from itemfold.core.history.live import Live
from itemfold.core.history.open_calls import close_calls
from itemfold.core.history.replacement import replace_history
from itemfold.core.history.replayed import fold_replayed
from itemfold.core.history.write import FoldContext, drop_echo
from itemfold.core.lifecycle import threads, turns
from itemfold.core.lifecycle.audit import audit_inherited
from itemfold.core.lifecycle.reconcile import drop_if_from_rollout
from itemfold.core.model.cursor import Cursor
from itemfold.core.model.open_work import MAX_OPEN
from itemfold.core.model.session import Session
from itemfold.core.turn import gaps, server_requests
from itemfold.core.turn.lifecycle_match import lacks_raw_items
from itemfold.core.turn.responses import complete_response, note_token_usage
from itemfold.core.turn.server_requests import Answer
from itemfold.wire.codex import methods
from itemfold.wire.codex.methods import REPLAY_TURN_PREFIX
from itemfold.wire.events import MAIN, Origin

Rule = Callable[[Session, Incoming], None]


def _raw_item(session: Session, incoming: Incoming) -> None:
    params, copy = incoming.params, incoming.copies[0]
    if incoming.inherited:
        drop_echo(session, incoming.inherited[0], copy, "replay: its writer had this item")
        return
    thread = threads.use_thread(session, params.thread_id)
    if thread.row.source != "wire":
        session.change(thread.row, source="wire")
    in_replay = params.turn_id.startswith(REPLAY_TURN_PREFIX)
    if injections.take_expected_echo(session, thread, copy, in_replay=in_replay):
        return
    if in_replay:
        threads.note_live_replay(session, thread)
        fold_replayed(FoldContext(session, thread.timeline, "provider", thread.row.provider_id), thread.cursor, copy)
        return
    turn = turns.turn_for(session, thread, params.turn_id)
    if turn.review and reviews.is_result(copy):
        reviews.end_review(session, thread, turn)
    speaker, turn = reviews.speaker(session, thread, turn)
    turn.has_raw_items, turn.followed = True, False
    if not (speaker.row.has_rollout and drop_if_from_rollout(session, speaker, turn, copy)):
        Live(session, speaker, turn).fold(copy)
    if session.head.missing and turn is thread.state.aside and not lacks_raw_items(session, turn):
        gaps.clear_gap(session, thread, session.turn_at[turn.row])
        turns.put_aside_away(session, thread)
    if thread.state.turn is None:
        threads.release_if_idle(session, thread)


def drop_if_due_echo(session: Session, incoming: Incoming) -> bool:
    """Drop a raw item that is plainly the next echo. If this returns False, nothing has changed."""
    params = incoming.params
    if not params.turn_id.startswith(REPLAY_TURN_PREFIX) or incoming.message.rollout:
        return False
    thread = session.active.get_without_undo(params.thread_id)
    if thread is None or thread.row.source != "wire":
        return False
    return injections.drop_if_plainly_due(session, thread, incoming.copies[0])


def _raw_response(session: Session, incoming: Incoming) -> None:
    thread = threads.use_thread(session, incoming.params.thread_id)
    speaker, turn = reviews.speaker(session, thread, turns.turn_for(session, thread, incoming.params.turn_id))
    complete_response(session, speaker, turn, incoming.params.response_id, incoming.params.used)
    gaps.check_views(session, speaker, turn)
    threads.release_if_idle(session, thread)


def _token_usage(session: Session, incoming: Incoming) -> None:
    params, own_total = incoming.params, None
    if writer := incoming.writer:
        own_total = writer.total_tokens
        session.change(writer, total_tokens=params.token_usage.total.total_tokens)
    thread = session.active.get(params.thread_id)
    for turn in (thread.state.aside, thread.state.turn) if thread else ():
        if thread and turn and params.turn_id in (None, session.turn_at[turn.row].provider_id):
            if session.turn_at[turn.row].rollout_only or (turn is thread.state.aside and not turn.announced):
                break
            usage = params.token_usage
            if own_total is not None:  # Another server's total for the thread can happen to be equal.
                turn.total_tokens = own_total
            if note_token_usage(session, thread, turn, usage.total.total_tokens, usage.last.as_usage()):
                gaps.check_response(session, thread, turn)
            return
    if row := session.thread_rows.get(params.thread_id):
        # A resumed or forked thread reports the total that it begins with.
        session.change(row, total_tokens=params.token_usage.total.total_tokens)


def _thread_started(session: Session, incoming: Incoming) -> None:
    client.open_thread(session, incoming, is_new=True)


def _thread_closed(session: Session, incoming: Incoming) -> None:
    if thread := session.active.get(incoming.params.thread_id):
        threads.release_thread(session, thread)


def _thread_reverted(session: Session, incoming: Incoming) -> None:
    thread = threads.use_thread(session, incoming.params.thread_id)
    retractions.note_reverted(session, thread)
    threads.release_if_idle(session, thread)


def _model_rerouted(session: Session, incoming: Incoming) -> None:
    thread = session.active.get(incoming.params.thread_id)
    if thread and thread.state.turn:
        thread.state.turn.served_by = incoming.params.to_model


def _service_tiers(session: Session, incoming: Incoming) -> None:
    known = [*(session.head.service_tiers | incoming.params.models).items()]
    session.head.service_tiers = dict(known[-MAX_OPEN:])


def _request_resolved(session: Session, incoming: Incoming) -> None:
    thread = session.active.get(incoming.params.thread_id)
    if thread and thread.state.turn:
        server_requests.settle(session, thread.state.turn, "resolved", lambda r: r.rpc_id == incoming.params.request_id)
        announce_answer(session, thread, thread.state.turn, incoming.params.request_id)


def _settings_updated(session: Session, incoming: Incoming) -> None:
    """Take a thread's new model and tier. A turn that is running keeps what it began with."""
    if row := session.thread_rows.get(incoming.params.thread_id):
        settings = incoming.params.thread_settings
        session.change(row, model=settings.model or row.model, service_tier=settings.service_tier)


def _following(session: Session, incoming: Incoming) -> None:
    row = threads.thread_row(session, incoming.params.thread_id)
    session.change(row, source="rollout" if incoming.params.found else "nowhere")
    thread = session.active.get(row.name)
    if thread and (turn := thread.state.turn) and not session.turn_at[turn.row].rollout_only:
        turn.followed = incoming.params.found


def _needs_its_place(session: Session, incoming: Incoming) -> None:
    session.output.rules.append("it does not say its place in a rollout")


def _from_harness(session: Session, incoming: Incoming, origin: Origin) -> FoldContext:
    thread_id = incoming.params.thread_id
    row = session.thread_rows.get(thread_id)
    timeline = session.timeline(threads.timeline_of(session, thread_id))
    return FoldContext(session, timeline, origin, row.provider_id if row else thread_id)


def _harness_item(session: Session, incoming: Incoming) -> None:
    at = _from_harness(session, incoming, "harness")
    running = session.active.running(lambda thread, _: thread.timeline is at.timeline)
    turn = running[0].state.turn if running else None
    at.harness_supplied, at.turn = True, session.turn_at[turn.row] if turn else None
    fold_harness_item(at, turn, incoming.copies[0])


def _snapshot(session: Session, incoming: Incoming) -> None:
    at = _from_harness(session, incoming, "provider")
    cursor = Cursor(at.timeline, is_snapshot=True)
    for copy in incoming.copies:
        fold_replayed(at, cursor, copy)
    close_calls(session, cursor.calls)


def _history_replaced(session: Session, incoming: Incoming) -> None:
    at = _from_harness(session, incoming, "harness")
    replace_history(at, incoming.copies)
    if at.timeline.name == MAIN:
        session.head.missing = None


def _tool_result(session: Session, incoming: Incoming) -> None:
    params = incoming.params
    answer = Answer(params.call_id, params.request_id, params.result, params.answer_id, incoming.message.blobs)
    server_requests.fold_result(session, answer)


RULES: dict[str, Rule] = {
    methods.RAW_ITEM: _raw_item,
    methods.RAW_RESPONSE: _raw_response,
    methods.TOKEN_USAGE: _token_usage,
    methods.THREAD_STARTED: _thread_started,
    methods.THREAD_CLOSED: _thread_closed,
    methods.THREAD_REVERTED: _thread_reverted,
    methods.SETTINGS_UPDATED: _settings_updated,
    methods.THREAD_NAMED: announce_name,
    methods.MODEL_REROUTED: _model_rerouted,
    methods.REQUEST_RESOLVED: _request_resolved,
    methods.START_TURN: client.start_turn,
    methods.SAMPLE: client.sample,
    methods.SERVICE_TIERS: _service_tiers,
    methods.INJECT: client.inject,
    methods.REVERT: client.revert,
    methods.ROLLBACK: client.rollback,
    methods.FORK: client.fork,
    REPLY: client.reply,
    methods.FOLLOWING: _following,
    methods.CAUGHT_UP: _needs_its_place,
    methods.COMPACTED: _needs_its_place,
    methods.CHUNK: fold_chunk,
    methods.HARNESS_ITEM: _harness_item,
    methods.SNAPSHOT: _snapshot,
    methods.HISTORY_REPLACED: _history_replaced,
    methods.TOOL_RESULT: _tool_result,
}
"""Any other method that gets this far is activity, or labels or closes the session."""


def route(session: Session, incoming: Incoming) -> None:
    """Fold a message, on the timeline that its server writes."""
    position = incoming.message.rollout
    if position and position.implied and not is_news_under_alias(session, incoming, position):
        session.output.rules.append("rollout: known under the id that its migration gave")
    elif address(session, incoming):
        first_new_row = len(session.rows)
        apply_rule(session, incoming)
        audit_message(session, incoming, first_new_row)
    while session.output.branched:
        audit_inherited(session, *session.output.branched.pop(0))


def apply_rule(session: Session, incoming: Incoming) -> None:
    if incoming.message.rollout:
        fold_from_rollout(session, incoming, incoming.message.rollout)
    else:
        RULES.get(incoming.method, fold_activity)(session, incoming)
