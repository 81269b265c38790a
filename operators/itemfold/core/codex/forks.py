"""A fork's file that is read without its parent's, as after a restore. Its reader takes it all for the fork's."""

from itemfold.core.codex.reading import Incoming
from itemfold.core.lifecycle.writers import find_turn, has_had_turns
from itemfold.core.model.rows import ThreadRow
from itemfold.core.model.session import Session
from itemfold.wire.codex import methods
from itemfold.wire.codex.methods import REPLAY_TURN_PREFIX
from itemfold.wire.positions import RolloutPosition


def claim_for_fork(session: Session, incoming: Incoming, fork: ThreadRow, rollout: RolloutPosition) -> bool:
    """Return whether a message is the fork's own. One that follows an inherited turn is moved to the fork's opening."""
    method, original = incoming.method, session.turn_rows.get((None, rollout.turn))
    if not rollout.turn:
        if not (rollout.inherited or rollout.abridged):
            return True
    elif original is None or original.row > fork.row or find_turn(session, fork, rollout.turn):
        return True
    if method in (methods.REVERT, methods.ROLLBACK):
        return not (original and original.gone)
    if method == methods.RAW_ITEM and incoming.params.turn_id.startswith(REPLAY_TURN_PREFIX):
        copy = incoming.copies[0]
        is_own = rollout.by == "follower" or not (
            session.has_digest(copy.call_id, copy.digest) or has_had_turns(session, fork)
        )
    else:
        is_own = method == methods.CAUGHT_UP
    if is_own:
        opening = find_turn(session, fork, "")
        rollout.turn, rollout.run, rollout.index = "", 0, opening.rollout_items if opening else 0
    return is_own
