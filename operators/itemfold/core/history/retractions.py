"""Taking items back: reverts and rollbacks."""

from itemfold.core.history.compactions import undone_by
from itemfold.core.history.injections import end_expectation
from itemfold.core.history.open_calls import close_calls
from itemfold.core.item.incoming import USER
from itemfold.core.model.active import Thread
from itemfold.core.model.rows import Link, TurnRow
from itemfold.core.model.session import Session
from itemfold.core.model.timeline import Timeline
from itemfold.wire.events import ItemsRetracted, RetractReason


def note_revert_confirmed(session: Session, thread: Thread) -> None:
    """Apply a revert at its reply.

    The reply comes before `thread/reverted`, and a client can act on the shorter history at once.
    """
    if thread.state.revert_before:
        _revert(session, thread)
        session.change(thread.row, reverted_early=True)


def note_reverted(session: Session, thread: Thread) -> None:
    if not thread.row.reverted_early:
        _revert(session, thread)
    session.change(thread.row, reverted_early=False)


def _revert(session: Session, thread: Thread) -> None:
    state = thread.state
    before, state.revert_before = state.revert_before, None
    if before is None:
        session.mark_incomplete(thread.timeline.name, "revert_without_request")
        return
    turn = session.turn_rows.get((thread.row.row, before))
    if not _came_from_rollout(session, turn):
        take_back(session, thread, turn, "revert")


def _came_from_rollout(session: Session, earliest: TurnRow | None) -> bool:
    if earliest is None or not earliest.rollout_only_cut:
        return False
    session.change(earliest, rollout_only_cut=False)
    session.output.rules.append("this cut came from a rollout already")
    return True


def is_in_backfilled_cut(thread: Thread) -> bool:
    """Whether the wire is going through turns that a backfill has already taken back."""
    own = (turn for turn in thread.timeline.turns if turn.thread == thread.row.row)
    return thread.row.has_rollout and any(turn.rollout_only_cut and not turn.rollout_only for turn in own)


def roll_back(session: Session, thread: Thread, count: int) -> None:
    """Take back the last so many turns.

    Only the thread's own turns count: where an injected turn began is not known.
    """
    own = [turn for turn in thread.timeline.turns if turn.thread == thread.row.row]
    if count == 0 or _came_from_rollout(session, next((turn for turn in own if turn.rollout_only_cut), None)):
        return
    turns = _in_order(session, thread.timeline, own)[-count:]
    is_known = len(turns) == count and not _counts_otherwise(session, thread.timeline, turns)
    take_back(session, thread, turns[0] if is_known else None, "rollback")


def _counts_otherwise(session: Session, timeline: Timeline, turns: list[TurnRow]) -> bool:
    """Whether the server may count these turns otherwise.

    The server counts prompts: one that steered or was injected too, and none for a compaction or a command.
    """
    rows = {turn.row for turn in turns}
    links = [row for row in session.rows[min(rows) :] if type(row) is Link and row.turn in rows]
    prompted = [link.turn for link in links if link.shows_a_prompt]
    prompts = [
        entry for entry in timeline.entries[turns[0].position :] if entry.kind is USER and not entry.harness_supplied
    ]
    answered = {entry.turn for entry in timeline.entries[turns[0].position :] if entry.response_id}
    unprompted = {link.turn for link in links if link.shows_a_compaction or link.shows_a_command} - {*prompted}
    with_prompt = answered & {prompt.turn for prompt in prompts}
    return (
        any(prompt.thread is None for prompt in prompts) or len(prompted) > len(rows) or bool(unprompted - with_prompt)
    )


def start_of(session: Session, timeline: Timeline, turn: TurnRow) -> int | None:
    """Return where a turn's items begin. While it has none, a backfill may add those of earlier turns."""
    position, entries = turn.position, timeline.entries
    if position is None or not turn.gap or turn.rollout_items:
        return position
    while position < len(entries) and (entry := entries[position]).rollout_only:
        if entry.turn is not None and entry.turn >= turn.row and not session.turn_at[entry.turn].rollout_only:
            break
        position += 1
    return position


def _in_order(session: Session, timeline: Timeline, turns: list[TurnRow]) -> list[TurnRow]:
    standing = [turn for turn in turns if turn.position is not None]
    return sorted(standing, key=lambda turn: start_of(session, timeline, turn) or 0)


def turns_from(session: Session, timeline: Timeline, earliest: TurnRow) -> list[TurnRow]:
    """Return a turn that still stands, and all that follow it."""
    turns = _in_order(session, timeline, timeline.turns)
    return turns[next(index for index, turn in enumerate(turns) if turn is earliest) :]


def take_back(session: Session, thread: Thread, earliest: TurnRow | None, reason: RetractReason) -> None:
    position = start_of(session, thread.timeline, earliest) if earliest else None
    if position is None:
        session.mark_incomplete(thread.timeline.name, "unknown_cut")
    else:
        end_expectation(session, thread)  # An echo that has not come by now would take a real item's place.
        retract(session, thread.timeline, position, earliest, reason)
        if not session.first_standing_turn(thread.row):  # What is injected now is part of its opening again.
            session.change(thread.row, opening_end=None)


def retract(
    session: Session, timeline: Timeline, position: int, earliest: TurnRow | None, reason: RetractReason
) -> None:
    """Remove the items from `position` on, with the turns from `earliest` on, or with every turn."""
    turns = turns_from(session, timeline, earliest) if earliest else _in_order(session, timeline, timeline.turns)
    for entry in timeline.truncate(position):
        session.change(entry, position=None)
    for turn in turns:
        state = session.head.threads.get(turn.thread)
        # What a running turn goes on to say is history, whatever became of its beginning.
        session.change(
            turn, position=None, gone=not (state and state.turn and state.turn.row == turn.row and not earliest)
        )
    for thread in session.active.on(timeline.name):
        thread.cursor.stay_within(position)
        close_calls(session, thread.cursor.calls)
    session.output.rules.append(f"retracted: {reason}")
    event = ItemsRetracted(
        timeline=timeline.name,
        position=position,
        reason=reason,
        undone_compactions=undone_by(timeline, turns),
        turn_ids=[turn.public_id for turn in turns if turn.public_id and reason != "replaced"],
    )
    session.emit("items", event)
