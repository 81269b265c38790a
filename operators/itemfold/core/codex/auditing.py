"""What a folded message shows of the order in which its server's model saw the items."""

from itemfold.core.codex.reading import Incoming
from itemfold.core.lifecycle import audit, moves
from itemfold.core.lifecycle.writers import is_running_a_turn, loaded_turn
from itemfold.core.model.rows import ItemRow, WriterRow
from itemfold.core.model.session import Session
from itemfold.wire.codex import methods
from itemfold.wire.codex.methods import REPLAY_TURN_PREFIX

_BREAK_THE_ORDER = frozenset({methods.THREAD_STARTED, methods.REVERT, methods.ROLLBACK})


def audit_message(session: Session, incoming: Incoming, first_new_row: int) -> None:
    """Audit the timelines after a message. The rows that it has added begin at `first_new_row`."""
    writer, output = incoming.writer, session.output
    if writer and output.entries:
        for entry in output.entries:
            _note_item(session, incoming, writer, entry, is_new=entry is not None and entry.row >= first_new_row)
    elif writer:
        _note_jump(session, incoming, writer)
    if output.audit_from is not None:
        audit.audit_all(session, output.audit_from)
    elif output.entries or session.head.misplaced:
        # A replay's known items have been audited before. Only its last tells anything new.
        news = [entry for entry in output.entries[:-1] if entry and entry.row >= first_new_row]
        audit.audit(session, [*news, *filter(None, output.entries[-1:])], writer)


def _note_jump(session: Session, incoming: Incoming, writer: WriterRow) -> None:
    """Follow a server that takes turns back, or a tap that skips a part of the rollout or goes back in it."""
    method, rollout = incoming.method, incoming.message.rollout
    is_catch_up = rollout is not None and rollout.by == "catch_up"
    if method in _BREAK_THE_ORDER or (is_catch_up and method == methods.TURN_STARTED and incoming.items_before is None):
        audit.set_last_sent(session, writer, None)
    elif is_catch_up and method == methods.CAUGHT_UP:
        turn, items = loaded_turn(session, writer), writer.loaded and writer.loaded[2]
        audit.set_last_sent(session, writer, moves.end_of_turn(session, turn, items) if turn else None)


def _note_item(session: Session, incoming: Incoming, writer: WriterRow, entry: ItemRow | None, *, is_new: bool) -> None:
    """Note an item as its server's next. Where that is in doubt, the server's next item is held to no order."""
    rollout, is_raw = incoming.message.rollout, incoming.method == methods.RAW_ITEM
    is_catch_up = rollout is not None and rollout.by == "catch_up"
    is_between_turns = is_raw and incoming.params.turn_id.startswith(REPLAY_TURN_PREFIX)
    is_doubtful = session.head.missing or (rollout and (rollout.abridged or rollout.implied))
    if is_between_turns and not is_catch_up and (rollout or writer.has_injected):
        # An injection has shown its own items already. Any other line between turns may be another server's.
        if is_new:
            audit.set_last_sent(session, writer, None)
    elif entry is None or entry.position is None or is_doubtful:
        audit.set_last_sent(session, writer, None)
    elif is_raw and not is_between_turns:
        _note_item_of_a_turn(session, writer, entry, incoming.params.turn_id, is_catch_up=is_catch_up)
    elif is_new:
        audit.note_original(session, writer, entry, is_catch_up=is_catch_up)
    else:
        audit.note_replayed(session, writer, entry)


def _note_item_of_a_turn(
    session: Session, writer: WriterRow, entry: ItemRow, turn_id: str, *, is_catch_up: bool
) -> None:
    """Pass over the turn of another server, which a tap finds if the two servers share a file."""
    turn = None if entry.turn is None else session.turn_at[entry.turn]
    if turn is None or turn.provider_id != turn_id:  # An inline reviewer's items come under its parent's turn.
        audit.set_last_sent(session, writer, None)
    elif is_catch_up or turn.writer == writer.row:
        audit.note_original(session, writer, entry, is_catch_up=is_catch_up)
    elif turn.writer is None and not (turn.rollout_only and is_running_a_turn(session, writer)):
        audit.set_last_sent(session, writer, None)
