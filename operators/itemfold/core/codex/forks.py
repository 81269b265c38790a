"""A fork's file that is read without its parent's, as after a restore. Its reader takes it all for the fork's."""

from collections.abc import Iterator

from itemfold.core.codex.reading import Incoming
from itemfold.core.lifecycle import takeovers
from itemfold.core.lifecycle.writers import find_turn
from itemfold.core.model.rows import ThreadRow, TurnRow
from itemfold.core.model.session import Session
from itemfold.wire.codex import methods
from itemfold.wire.codex.methods import REPLAY_TURN_PREFIX
from itemfold.wire.codex.rollouts import predates
from itemfold.wire.events import MAIN
from itemfold.wire.positions import RolloutPosition
from itemfold.wire.shapes import UUID_LENGTH


def claim_for_fork(session: Session, incoming: Incoming, fork: ThreadRow, rollout: RolloutPosition) -> bool:
    """Return whether a message is its thread's own. One after an inherited turn is moved to the fork's opening."""
    if _has_after_its_copies(session, incoming, fork, rollout):
        return False
    if not fork.inherits:
        return True
    method, original = incoming.method, _original_of(session, fork, rollout.turn)
    if not rollout.turn:
        if not (rollout.inherited or rollout.abridged):
            return True
    elif original is None:
        return True
    if method in (methods.REVERT, methods.ROLLBACK):
        return not (original and original.gone)
    if method == methods.RAW_ITEM and incoming.params.turn_id.startswith(REPLAY_TURN_PREFIX):
        copy = incoming.copies[0]
        is_own = rollout.by == "follower" or not (
            session.has_digest(copy.call_id, copy.digest) or session.first_standing_turn(fork)
        )
    else:
        is_own = method == methods.CAUGHT_UP
    if is_own:
        opening = find_turn(session, fork, "")
        rollout.turn, rollout.run, rollout.index = "", 0, opening.rollout_items if opening else 0
    return is_own


def _has_after_its_copies(session: Session, incoming: Incoming, fork: ThreadRow, rollout: RolloutPosition) -> bool:
    """Whether a fork that was first read without its parent has this item, which now comes as part of its opening."""
    if rollout.turn or rollout.inherited or incoming.method != methods.RAW_ITEM or not fork.parent_timeline:
        return False
    first, copy = session.first_standing_turn(fork), incoming.copies[0]
    return bool(first and _is_copy(session, first)) and session.has_digest(copy.call_id, copy.digest)


def is_parents_turn(session: Session, thread_id: str | None, position: RolloutPosition) -> bool:
    """Whether this is a copy of a turn that a branch inherited. A reader that lacks the original takes it for new."""
    thread = session.thread_rows.get(thread_id or "")
    if not (thread and thread.parent_timeline) or thread.stands_in or len(position.turn) < UUID_LENGTH:
        return False
    if _original_of(session, thread, position.turn) is None:
        return False
    # Copies come first in a file, so they have all been dealt with once a turn of its own is known.
    earlier = {row.provider_id for row in session.rows[: thread.row] if type(row) is TurnRow}
    own = (turn for turn in session.timeline(thread.timeline or MAIN).turns if turn.thread == thread.row)
    return any(turn.provider_id and turn.provider_id not in earlier for turn in own)


def leave_main(session: Session, thread: ThreadRow, turn_id: str) -> None:
    """Before an ancestor tells a turn on `main`, give a branch to the fork that has put a copy of it there."""
    if thread.timeline != MAIN:
        return
    copies = (turn for turn in _told_by_others(session, thread, turn_id) if _is_copy(session, turn))
    copy = next((turn for turn in copies if session.thread_at[turn.thread].timeline == MAIN), None)
    if copy and copy.position is not None:
        takeovers.move_to_own_branch(session, session.thread_at[copy.thread], copy.position)


def _original_of(session: Session, branch: ThreadRow, turn_id: str) -> TurnRow | None:
    """Find a turn that the session had before the branch, unless that is a later fork's copy of the branch's own."""
    earlier = (turn for turn in _told_by_others(session, branch, turn_id) if turn.row < branch.row)
    is_inherited = predates(turn_id, branch.provider_id)
    return next((turn for turn in earlier if is_inherited or not _is_copy(session, turn)), None)


def _told_by_others(session: Session, thread: ThreadRow, turn_id: str) -> Iterator[TurnRow]:
    """Yield the turns with this id, if the thread has none. The latest comes first, as it is nearly always enough."""
    if (latest := session.turn_rows.get((None, turn_id))) and not find_turn(session, thread, turn_id):
        yield latest
        yield from filter(None, (session.turn_rows.get((row.row, turn_id)) for row in session.thread_rows.values()))


def _is_copy(session: Session, turn: TurnRow) -> bool:
    return turn.rollout_only and predates(turn.provider_id, session.thread_at[turn.thread].provider_id)
