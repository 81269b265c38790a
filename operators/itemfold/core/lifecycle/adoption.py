"""Taking up a thread that version 0.1 stored or published, when a rollout first tells of it."""

from itemfold.core.model.active import Thread
from itemfold.core.model.rows import Entry, ThreadRow, TurnRow
from itemfold.core.model.session import Session
from itemfold.core.turn.responses import unmarked_responses
from itemfold.core.turn.shown import views_without_items
from itemfold.wire.telling import BACKFILL_CONNECTION


def adopt(session: Session, thread: Thread) -> None:
    """Work out what later versions note as they go."""
    own: ThreadRow = thread.row
    session.change(own, told=True)
    for turn in thread.timeline.turns:
        if turn.responses is None:
            session.change(
                turn,
                responses=b"",
                counted_unmarked=unmarked_responses(session, turn),
                gone=turn.completed and turn.position is None,
            )
            has_items = bool(session.by_turn().entries[turn.row])
            lacking = (view for view in views_without_items(session, turn.row) if view.stage == "completed")
            session.change(turn, gap=turn.gap or any(not view.shows_a_tool or not has_items for view in lacking))
    backfill = session.connections.get(BACKFILL_CONNECTION + own.provider_id)
    if backfill is None or backfill.highest < 2:  # At most a fork's request, and the thread's start.
        return
    session.by_turn().forget_unheard()
    for row in session.rows[own.row :]:
        if (type(row) is TurnRow and row.thread == own.row) or (
            type(row) is Entry and row.timeline == own.timeline and row.thread in (own.row, None)
        ):
            session.change(row, unheard=True)
