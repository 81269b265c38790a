"""Bringing a session that an earlier release stored to today's form, as it is loaded."""

from itemfold.core.model.rows import ItemRow, ThreadRow, TurnRow
from itemfold.core.model.session import Session
from itemfold.core.turn.lifecycle_match import views_without_items
from itemfold.wire.positions import BACKFILL_CONNECTION

_ALL_RESPONSES = 2**31


def migrate(session: Session) -> None:
    """Work out what that release did not note. A session that needs nothing is left as it is."""
    for turn in [row for row in session.rows if type(row) is TurnRow and row.responses is None]:
        _complete_turn_row(session, turn)
    for thread in session.thread_rows.values():
        backfill = session.connections.get(BACKFILL_CONNECTION + thread.provider_id)
        # Its first two records are at most a fork's request and the thread's start.
        if backfill and backfill.highest >= 2 and not thread.has_rollout:
            _mark_as_backfilled(session, thread)
    if not session.writers:
        _link_backfilled_turns(session)
    for state in session.head.threads.values():
        if state.reverted_early and not state.revert_confirmed:
            session.set_field(state.row, "reverted_early", True)
        state.reverted_early = state.revert_confirmed = False


def _link_backfilled_turns(session: Session) -> None:
    """Note which turn follows which. Format 1 did not, and a backfill sent them in the file's order."""
    for timeline in session.timelines.values():
        latest: dict[int, TurnRow] = {}
        for turn in (turn for turn in timeline.turns if turn.position is not None):
            if (before := latest.get(turn.thread)) and before.rollout_only and turn.rollout_only and turn.after is None:
                session.set_field(turn.row, "after", before.row)
            latest[turn.thread] = turn


def _complete_turn_row(session: Session, turn: TurnRow) -> None:
    entries, state = session.by_turn().entries[turn.row], session.head.threads.get(turn.thread)
    uncounted = state and state.turn and not state.turn.response_usage and state.turn.response_id
    counted = {entry.response_id for entry in entries} - {None, uncounted}
    lacking = (view for view in views_without_items(session, turn.row) if view.stage == "completed")
    has_gap = turn.completed and any(not view.shows_a_tool or not entries for view in lacking)
    session.set_field(turn.row, "responses", b"")
    session.set_field(turn.row, "counted_unmarked", _ALL_RESPONSES if turn.completed else len(counted))
    session.set_field(turn.row, "gone", turn.completed and turn.position is None)
    session.set_field(turn.row, "gap", turn.gap or has_gap)


def _mark_as_backfilled(session: Session, thread: ThreadRow) -> None:
    """Note that a thread's rows came from its rollout. The backfill of 0.1 looked like the wire."""
    session.set_field(thread.row, "has_rollout", True)
    for row in session.rows[thread.row :]:
        is_its_item = type(row) is ItemRow and row.timeline == thread.timeline and row.thread in (thread.row, None)
        if is_its_item or (type(row) is TurnRow and row.thread == thread.row):
            session.set_field(row.row, "rollout_only", True)
