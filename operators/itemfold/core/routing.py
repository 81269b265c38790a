"""Which rule each method goes to."""

from collections.abc import Callable

from itemfold.core import gaps, injections, requests, retractions, reviews, threads, turns, waiting
from itemfold.core.activity import fold_activity
from itemfold.core.held import close_calls
from itemfold.core.items import Arrival
from itemfold.core.live import Live
from itemfold.core.pages import Pages
from itemfold.core.progress import Place
from itemfold.core.reading import REPLY, Incoming
from itemfold.core.replacement import replace_history
from itemfold.core.replay import Replay
from itemfold.core.replayed import fold_replayed
from itemfold.core.responses import complete_response, note_token_usage
from itemfold.core.retold import take_told_item
from itemfold.core.session import Session
from itemfold.core.stated import fold_stated
from itemfold.core.told import fold_told
from itemfold.wire.events import Origin
from itemfold.wire.methods import REPLAY_TURN_PREFIX

Rule = Callable[[Session, Incoming], None]


def _raw_item(session: Session, incoming: Incoming) -> None:
    params, copy = incoming.params, incoming.copies[0]
    thread = threads.use_thread(session, params.thread_id)
    if thread.row.source != "wire":
        thread.row.source = "wire"
        session.changed(thread.row)
    in_replay = params.turn_id.startswith(REPLAY_TURN_PREFIX)
    if injections.take_expected_echo(session, thread, copy, in_replay=in_replay):
        return
    if in_replay:
        threads.note_heard_replay(session, thread)
        fold_replayed(Arrival(session, thread.timeline, "provider", params.thread_id), thread.replay, copy)
        return
    turn = turns.turn_for(session, thread, params.turn_id)
    if turn.review and reviews.is_result(copy):
        reviews.end_review(session, thread, turn)
    speaker, turn = reviews.speaker(session, thread, turn)
    turn.has_raw_items, turn.followed = True, False
    if not (speaker.row.told and take_told_item(session, speaker, turn, copy)):
        Live(session, speaker, turn).fold(copy)
    if thread.state.turn is None:
        threads.release_if_idle(session, thread)


def _raw_response(session: Session, incoming: Incoming) -> None:
    thread = threads.use_thread(session, incoming.params.thread_id)
    speaker, turn = reviews.speaker(session, thread, turns.turn_for(session, thread, incoming.params.turn_id))
    complete_response(session, speaker, turn, incoming.params)
    gaps.check_views(session, speaker, turn)
    threads.release_if_idle(session, thread)


def _token_usage(session: Session, incoming: Incoming) -> None:
    params = incoming.params
    thread = session.active.get(params.thread_id)
    for turn in (thread.state.aside, thread.state.turn) if thread else ():
        if thread and turn and params.turn_id in (None, session.rows[turn.row].provider_id):
            if session.rows[turn.row].unheard or (turn is thread.state.aside and not turn.announced):
                break
            if note_token_usage(session, thread, turn, params.token_usage):
                gaps.check_response(session, thread, turn)
            return
    if row := session.thread_rows.get(params.thread_id):
        # A resumed or forked thread reports the total that it begins with.
        row.total_tokens = params.token_usage.total.total_tokens
        session.changed(row)


def _thread_started(session: Session, incoming: Incoming) -> None:
    if not incoming.is_backfill:
        threads.rewind(session, incoming.params.thread.id)
    elif threads.is_placed(session, incoming.params.thread.id):
        return
    threads.open_thread(session, incoming.params)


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
        thread.state.turn.model = incoming.params.to_model


def _request_resolved(session: Session, incoming: Incoming) -> None:
    thread = session.active.get(incoming.params.thread_id)
    if thread and thread.state.turn:
        waiting.settle(session, thread.state.turn, "resolved", lambda r: r.rpc_id == incoming.params.request_id)


def _settings_updated(session: Session, incoming: Incoming) -> None:
    """A turn that is running keeps what it began with."""
    if row := session.thread_rows.get(incoming.params.thread_id):
        settings = incoming.params.thread_settings
        row.model, row.service_tier = settings.model or row.model, settings.service_tier
        session.changed(row)


def _following(session: Session, incoming: Incoming) -> None:
    row = threads.thread_row(session, incoming.params.thread_id)
    row.source = "rollout" if incoming.params.found else "nowhere"
    session.changed(row)
    thread = session.active.get(row.provider_id)
    if thread and (turn := thread.state.turn) and not session.rows[turn.row].unheard:
        turn.followed = incoming.params.found


def _needs_its_place(session: Session, incoming: Incoming) -> None:
    session.output.rules.append("it does not say its place in a rollout")


def _from_harness(session: Session, incoming: Incoming, origin: Origin) -> Arrival:
    thread_id = incoming.params.thread_id
    return Arrival(session, session.timeline(threads.timeline_of(session, thread_id)), origin, thread_id)


def _harness_item(session: Session, incoming: Incoming) -> None:
    at = _from_harness(session, incoming, "harness")
    running = (t.state.turn for t in reversed(session.active.values()) if t.timeline is at.timeline and t.state.turn)
    turn = next(running, None)
    at.stated, at.turn = True, session.rows[turn.row] if turn else None
    fold_stated(at, turn, incoming.copies[0])


def _snapshot(session: Session, incoming: Incoming) -> None:
    at = _from_harness(session, incoming, "provider")
    replay = Replay(at.timeline, Place(), Pages(), is_snapshot=True)
    for copy in incoming.copies:
        fold_replayed(at, replay, copy)
    close_calls(session, replay.place.calls)


def _history_replaced(session: Session, incoming: Incoming) -> None:
    replace_history(_from_harness(session, incoming, "harness"), incoming.copies)


def _tool_result(session: Session, incoming: Incoming) -> None:
    waiting.fold_result(session, incoming.params)


RULES: dict[str, Rule] = {
    "rawResponseItem/completed": _raw_item,
    "rawResponse/completed": _raw_response,
    "thread/tokenUsage/updated": _token_usage,
    "thread/started": _thread_started,
    "thread/closed": _thread_closed,
    "thread/reverted": _thread_reverted,
    "thread/settings/updated": _settings_updated,
    "model/rerouted": _model_rerouted,
    "serverRequest/resolved": _request_resolved,
    "turn/start": requests.start_turn,
    "thread/inject_items": requests.inject,
    "thread/revert": requests.revert,
    "thread/rollback": requests.rollback,
    "thread/fork": requests.fork,
    REPLY: requests.reply,
    "rollout/following": _following,
    "rollout/caughtUp": _needs_its_place,
    "rollout/compacted": _needs_its_place,
    "harness/item": _harness_item,
    "harness/snapshot": _snapshot,
    "harness/historyReplaced": _history_replaced,
    "harness/toolResult": _tool_result,
}
"""Any other method that gets this far is activity, or closes the session."""


def route(session: Session, incoming: Incoming) -> None:
    if incoming.message.rollout:
        fold_told(session, incoming, incoming.message.rollout)
    else:
        RULES.get(incoming.method, fold_activity)(session, incoming)
