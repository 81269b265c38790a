"""The two ids of a turn whose rollout has been migrated: the one made from its content, and Codex's `rollout-N`.

A client cuts and forks by Codex's id. A session that took the turn under that id keeps it, with its items as they are.
"""

from itemfold.core.codex.reading import Incoming
from itemfold.core.model.session import Session
from itemfold.wire.codex import methods
from itemfold.wire.positions import RolloutPosition


def is_news_under_alias(session: Session, incoming: Incoming, position: RolloutPosition) -> bool:
    """Point a message at its turn, if that is under Codex's id. Return whether it is still to be folded."""
    thread = session.thread_rows.get(incoming.thread_id or "")
    turn = thread and session.turn_rows.get((thread.row, position.alias or position.turn))
    if not turn or turn.provider_id == position.turn:
        return True
    session.add_alias(turn, position.turn)
    # The turn's prompt was taken as part of the turn before.
    position.turn, position.alias, position.index = turn.provider_id, None, max(position.index - 1, 0)
    is_later_item = incoming.method == methods.RAW_ITEM and position.index >= max(turn.rollout_items, 1)
    return is_later_item or incoming.method in (methods.REVERT, methods.ROLLBACK, methods.COMPACTED)
