"""A turn's states, and every transition between them.

    mentioned ──open_turn──▶ open ──complete_turn──▶ completed
                             │ ▲ └──presume_dead──▶ presumed dead ──complete_turn──▶ completed
                release_turn │ └─────────revive─────────┘
                             ▼
                           let go

A turn is mentioned once any message names it. It is let go when its thread ends without a word on the turn, and can
still complete afterwards. `turn.completed` is emitted on each arrow into `presumed dead` or `completed`.

A thread has at most one open turn, and only that one waits for answers. `revisit` takes up one more beside it, in any
state, for a rollout or a late record to add to. Any other turn gets a `Turn` that lasts for one message.
"""

from collections.abc import Callable
from itertools import takewhile
from typing import Literal

from msgspec import UNSET

from itemfold.core.history import injections
from itemfold.core.history.open_calls import close_calls
from itemfold.core.item.incoming import CALL, OUTPUT
from itemfold.core.model.active import Thread
from itemfold.core.model.open_work import MAX_OPEN, OpenCall, Turn
from itemfold.core.model.rows import ItemRow, ThreadRow, TurnRow
from itemfold.core.model.session import Session
from itemfold.core.model.timeline import Timeline
from itemfold.core.turn import gaps
from itemfold.core.turn.lifecycle_match import views_without_items
from itemfold.core.turn.responses import end_response, end_responses, sent_tier, total_usage
from itemfold.core.turn.server_requests import settle
from itemfold.wire.events import MAIN, TURN_ENDED_METHOD, Activity, TurnCompleted, TurnError

INTERRUPTED = "interrupted"


def turn_row(session: Session, thread: ThreadRow, provider_id: str) -> TurnRow:
    return session.turn_rows.get((thread.row, provider_id)) or new_turn_row(session, thread, provider_id, 0)


def new_turn_row(session: Session, thread: ThreadRow, provider_id: str, run: int) -> TurnRow:
    return session.add(TurnRow(len(session.rows), thread.row, provider_id, responses=b"", injected=False, run=run))


def turn_for(session: Session, thread: Thread, provider_id: str) -> Turn:
    """Return the turn that an event on the wire names. Where `turn/started` was missed, the event opens it."""
    turn = thread.state.turn
    if turn and (row := session.turn_at[turn.row]).provider_id == provider_id and not row.rollout_only:
        return turn
    row, aside = turn_row(session, thread.row, provider_id), thread.state.aside
    if row.rollout_only:
        return _see_live(session, thread, row)
    if aside and aside.row == row.row:
        return aside
    if row.presumed_dead or (
        row.gap and row.completed and session.head.missing
    ):  # Its items may be late, and not lost.
        return revisit(session, thread, row)
    if row.completed or (turn and (turn.announced or row.row < turn.row)):
        return Turn(row.row)
    return open_turn(session, thread, row)


def start_turn(session: Session, thread: Thread, provider_id: str) -> Turn:
    row, turn = turn_row(session, thread.row, provider_id), thread.state.turn
    if row.rollout_only:
        return _see_live(session, thread, row)
    if row.completed:
        row = new_turn_row(session, thread.row, provider_id, row.run + 1)
    if turn is None or turn.row != row.row:
        turn = open_turn(session, thread, row)
    turn.announced = True
    return turn


def _see_live(session: Session, thread: Thread, row: TurnRow) -> Turn:
    """Take up live a turn that came from a rollout first."""
    session.change(row, rollout_only=False)
    turn = thread.state.turn
    if turn is None or turn.row != row.row:
        turn = revisit(session, thread, row) if row.completed else open_turn(session, thread, row)
    turn.awaiting_views = [entry.row for entry in _spoken(session, row)[:MAX_OPEN]]
    turn.prompts, turn.announced, turn.followed = [], True, thread.row.source == "rollout"
    return turn


def open_turn(session: Session, thread: Thread, row: TurnRow) -> Turn:
    if thread.state.turn:
        release_turn(session, thread, "turn_ended")
        injections.note_turn_end(session, thread)
    put_aside_away(session, thread)
    if row.position is None and not row.gone:
        session.change(row, position=len(thread.timeline.entries), started_ms=session.output.time_ms)
    own = thread.row
    if own.fresh and thread.timeline.name == MAIN:
        _note_if_unrelated(session, thread)
    turn = Turn(row.row, model=own.model, usage=row.usage, total_tokens=own.total_tokens)
    session.active.set_turn(thread, turn)
    turn.service_tier = own.tier_for_next_turn or own.service_tier
    turn.followed = own.source == "rollout" and not row.rollout_only
    if own.fresh or own.tier_for_next_turn:
        session.change(own, fresh=False, tier_for_next_turn=None)
    session.output.gauges.open_turns += 1
    return turn


def _note_if_unrelated(session: Session, thread: Thread) -> None:
    """Count a thread that seems unrelated to its session.

    A new thread that was given none of the history does not go on with it.
    """
    others = (turn for turn in thread.timeline.turns if turn.thread != thread.row.row and turn.position is not None)
    if thread.timeline.entries and any(others):
        session.output.counts["unrelated_threads",] += 1
        session.output.mixed_sessions.append(session.id)


def revisit(session: Session, thread: Thread, row: TurnRow) -> Turn:
    """Take up a turn that is not the open one, with the views that still wait for their items."""
    aside = thread.state.aside
    if aside is None or aside.row != row.row:
        put_aside_away(session, thread)
        shown = [link.row for link in views_without_items(session, row.row)[:MAX_OPEN]]
        aside = thread.state.aside = Turn(row.row, usage=row.usage, awaiting_items=shown)
        aside.prompted = bool(session.by_turn().entries[row.row])
        aside.total_tokens = thread.row.total_tokens
        if row.presumed_dead:
            aside.usage_counted, aside.total_tokens = row.counters
            viewed = {link.public_id for link in session.by_turn().links[row.row]}
            aside.awaiting_views = [entry.row for entry in _spoken(session, row) if entry.public_id not in viewed][
                :MAX_OPEN
            ]
    return aside


def _spoken(session: Session, row: TurnRow) -> list[ItemRow]:
    """List the items of a turn that have views of their own."""
    standing = (entry for entry in session.by_turn().entries[row.row] if entry.position is not None or row.gone)
    return [entry for entry in standing if entry.type in ("message", "reasoning") and not entry.instructs]


def put_aside_away(session: Session, thread: Thread) -> None:
    if aside := thread.state.aside:
        end_response(session, thread, aside)
        _keep_usage(session, aside)
        close_calls(session, aside.calls)
        thread.state.aside = None
        if aside.total_tokens != thread.row.total_tokens and aside.announced:
            session.change(thread.row, total_tokens=aside.total_tokens)


def _keep_usage(session: Session, turn: Turn) -> None:
    row = session.turn_at[turn.row]
    if (row.presumed_dead or not row.completed) and turn.usage != row.usage:
        session.change(row, usage=turn.usage)
    if row.presumed_dead:
        session.change(row, counters=(turn.usage_counted, turn.total_tokens))


def complete_turn(
    session: Session,
    thread: Thread,
    turn: Turn,
    status: str | None,
    error: TurnError | None = None,
    *,
    is_presumed: bool = False,
) -> None:
    """End a turn, and say so unless that has been said. An end that `is_presumed` can be followed by another."""
    row = session.turn_at[turn.row]
    was_completed, was_presumed, earlier = row.completed, row.presumed_dead, row.reported
    session.change(row, completed=True, usage=None, presumed_dead=False)
    if turn is thread.state.turn:
        end_responses(session, thread, turn, confirmed=status == "completed")
        release_turn(session, thread, "turn_ended")
        injections.note_turn_end(session, thread)
    elif turn is thread.state.aside:
        end_response(session, thread, turn, confirmed=status == "completed")
        put_aside_away(session, thread)
    is_news = not was_completed or (was_presumed and (status != INTERRUPTED or turn.usage is not None))
    if is_presumed and (was_presumed or not was_completed):
        session.change(row, presumed_dead=True, reported=total_usage(earlier, turn.usage))
        session.change(row, counters=(turn.usage_counted, turn.total_tokens))
    if not is_news:
        return
    event = TurnCompleted(
        timeline=thread.timeline.name,
        thread_id=session.thread_id(thread.row),
        turn_id=session.turn_id(row),
        status=status,
        model=turn.served_by or turn.model or thread.row.model,
        usage=turn.usage,
        service_tier=sent_tier(session, turn.model or thread.row.model, turn.service_tier),
        error=error,
        labels=session.head.labels,
        session_echoes=session.head.echoes,
        session_saved_bytes=session.head.saved_bytes,
        earlier_usage=earlier or UNSET,
    )
    session.emit("items", event)


def presume_dead(session: Session, thread: Thread, *, is_replaced: bool) -> None:
    """End the open turn as interrupted, since another server has its conversation.

    If that server's thread `is_replaced` this one, its model never sees what the turn had still to send.
    """
    if (turn := thread.state.turn) is None:
        return
    if not turn.announced:
        release_turn(session, thread, "thread_ended")
        return
    row = session.turn_at[turn.row]
    settle(session, turn, "thread_ended", lambda _: True)
    if is_replaced and (turn.has_raw_items or row.rollout_items) and not row.gap:
        turn.awaiting_items = []
    turn.followed &= not row.rollout_items
    ended = {"threadId": session.thread_id(thread.row), "turn": {"id": session.turn_id(row), "status": INTERRUPTED}}
    session.emit("activity", Activity(method=TURN_ENDED_METHOD, params=ended, timeline=thread.row.timeline))
    session.output.counts["turns_presumed_dead",] += 1
    complete_turn(session, thread, turn, INTERRUPTED, is_presumed=True)


def revive(session: Session, thread: Thread, row: TurnRow) -> None:
    """Open a turn again that was presumed dead, with the calls that it was waiting on."""
    turn = revisit(session, thread, row)
    thread.state.aside = None
    release_turn(session, thread, "turn_ended")
    await_outputs(session, turn)
    entries = session.by_turn().entries[row.row]
    turn.announced, turn.followed, turn.has_raw_items = True, thread.row.source == "rollout", bool(entries)
    turn.model, turn.service_tier = thread.row.model, thread.row.service_tier
    session.change(row, completed=False, presumed_dead=False, whole=False)
    session.active.set_turn(thread, turn)
    session.output.gauges.open_turns += 1


def await_outputs(session: Session, turn: Turn) -> None:
    """Let a turn that was presumed dead wait again for its calls' outputs. Those may go to another timeline."""
    entries = session.by_turn().entries[turn.row]
    known = {entry.public_call_id for entry in entries if entry.kind is OUTPUT}
    known |= {session.entry_at[call.entry].public_call_id for call in turn.calls}
    waiting = [entry for entry in entries if entry.kind is CALL and entry.public_call_id not in known]
    shown = {link.public_id for link in session.by_turn().links[turn.row]}
    turn.calls += [
        OpenCall(e.call_id or "", e.row, e.response_id, has_view=e.public_call_id in shown) for e in waiting[:MAX_OPEN]
    ]


def expect_usage(session: Session, thread: Thread, row: TurnRow, settings: ThreadRow) -> None:
    """Let a turn that was presumed dead take its own server's word on usage, under that server's settings."""
    aside = revisit(session, thread, row)
    aside.announced, aside.followed = True, settings.source == "rollout"
    aside.model, aside.service_tier = settings.model, settings.service_tier


def latest_turn(thread: ThreadRow, timeline: Timeline, wanted: Callable[[TurnRow], bool]) -> TurnRow | None:
    """Find a thread's latest such turn. It does not look at the turns from before the thread began."""
    since = takewhile(lambda turn: thread.stands_in or turn.row > thread.row, reversed(timeline.turns))
    return next((turn for turn in since if turn.thread == thread.row and wanted(turn)), None)


def release_turn(session: Session, thread: Thread, why: Literal["turn_ended", "thread_ended"]) -> None:
    """Let go of the open turn and all that it holds, whether or not the server said that it ended."""
    turn = thread.state.turn
    if turn is None:
        return
    if turn.reviewer is not None and (reviewer := session.active.get(session.thread_at[turn.reviewer].name)):
        release_turn(session, reviewer, why)
    end_responses(session, thread, turn)
    _keep_usage(session, turn)
    gaps.check_end(session, thread, turn)
    settle(session, turn, why, lambda _: True)
    close_calls(session, turn.calls)
    close_calls(session, thread.cursor.calls)
    session.change(thread.row, total_tokens=turn.total_tokens)
    session.active.set_turn(thread, None)
    session.output.gauges.open_turns -= 1
