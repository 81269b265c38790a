"""Turns whose items are missing: marked at the first sign, and cleared once they have all come."""

from itemfold.core.item.incoming import IncomingItem
from itemfold.core.model.active import Thread
from itemfold.core.model.open_work import Turn
from itemfold.core.model.rows import Link, TurnRow
from itemfold.core.model.session import Session
from itemfold.core.turn.lifecycle_match import lacks_raw_items
from itemfold.wire.codex.context import kinds_of
from itemfold.wire.events import TimelineFilled

_MEDIA_KINDS = ("user.image", "user.audio")


def mark_gap(session: Session, thread: Thread, turn: Turn) -> None:
    row = session.turn_at[turn.row]
    if not row.gap:
        session.change(row, gap=True)
        session.mark_incomplete(thread.timeline.name, "missing_raw_items", turn)


def expects_raw_items(session: Session, thread: Thread, turn: Turn) -> bool:
    return turn is thread.state.turn and not turn.followed and not session.turn_at[turn.row].whole


def check_views(session: Session, thread: Thread, turn: Turn) -> None:
    """Check that every view has had its raw item by now."""
    if turn.awaiting_items and expects_raw_items(session, thread, turn) and lacks_raw_items(session, turn):
        mark_gap(session, thread, turn)


def check_response(session: Session, thread: Thread, turn: Turn) -> None:
    """Check that a turn which used tokens has had raw items.

    Tokens were used, so the model had a prompt. A client that mutes `item/*` shows no more than that.
    """
    if not turn.has_raw_items and turn.compactions is None and expects_raw_items(session, thread, turn):
        mark_gap(session, thread, turn)


def check_media(session: Session, thread: Thread, turn: Turn, prompt: IncomingItem) -> None:
    """Check that a prompt has come with its images.

    A server can be set to leave images out of its notifications. The metadata still lists them.
    """
    if any(kind in _MEDIA_KINDS for kind in kinds_of(prompt.item)) and not prompt.attachments():
        turn.stays_incomplete = True
        mark_gap(session, thread, turn)


def note_forgotten_view(session: Session, thread: Thread, turn: Turn, view: Link) -> None:
    """Note that a view was dropped because too many wait for their items."""
    if view.stage == "completed" and not view.shows_a_tool:
        turn.stays_incomplete = True
        mark_gap(session, thread, turn)


def check_end(session: Session, thread: Thread, turn: Turn) -> None:
    row = session.turn_at[turn.row]
    if lacks_raw_items(session, turn) or (turn.followed and not row.whole):
        mark_gap(session, thread, turn)
    elif turn.has_raw_items and not turn.stays_incomplete:
        clear_gap(session, thread, row)


def clear_gap(session: Session, thread: Thread, row: TurnRow) -> None:
    if not row.gap:
        return
    session.change(row, gap=False)
    if not any(turn.gap and not turn.gone for turn in reversed(thread.timeline.turns)):
        session.output.counts["gaps_filled",] += 1
        session.output.rules.append("the last gap is filled")
        session.emit("items", TimelineFilled(timeline=thread.timeline.name, reason="missing_raw_items"))
