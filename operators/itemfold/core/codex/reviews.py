"""An inline review. Its items come under the parent's thread and turn, but the parent's model never sees them."""

from itemfold.core.item.incoming import USER, IncomingItem
from itemfold.core.lifecycle import threads, turns
from itemfold.core.model.active import Thread
from itemfold.core.model.open_work import Turn
from itemfold.core.model.session import Session
from itemfold.wire.codex.context import opening_tag


def start_review(session: Session, parent: Thread, turn: Turn, own_turn_id: str) -> tuple[Thread, Turn]:
    """Start the branch of an inline review.

    The reviewer's `turn/started` is all that names it, so that id stands for its thread too.
    """
    rollout = session.turn_rows.get((None, own_turn_id))
    row = session.thread_at[rollout.thread] if rollout and rollout.thread != parent.row.row else None
    row = row or threads.thread_row(session, own_turn_id)
    if row.timeline is None:
        threads.start_branch(session, row, "sub_agent", parent.row, role="review")
    session.change(row, source=parent.row.source)
    turn.review, turn.reviewer, turn.announced = "running", row.row, True
    reviewer = threads.use_thread(session, row.name)
    return reviewer, turns.start_turn(session, reviewer, own_turn_id)


def speaker(session: Session, thread: Thread, turn: Turn) -> tuple[Thread, Turn]:
    """Whose an event of this turn really is."""
    if turn.reviewer is not None and (reviewer := session.active.get(session.thread_at[turn.reviewer].name)):
        own = reviewer.state.turn or reviewer.state.aside
        if own:
            return reviewer, own
    return thread, turn


def is_result(copy: IncomingItem) -> bool:
    """Whether this is the parent's first item after a review."""
    return copy.kind is USER and opening_tag(copy.item) == "user_action"


def end_review(session: Session, thread: Thread, turn: Turn, status: str | None = "completed") -> None:
    reviewer, own = speaker(session, thread, turn)
    turn.review, turn.reviewer = "over", None
    if reviewer is not thread:
        turns.complete_turn(session, reviewer, own, status)
        threads.release_if_idle(session, reviewer)
