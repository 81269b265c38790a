"""From a raw item to the way that `item/*` messages showed it, so that both get one public id."""

from zlib import crc32

from itemfold.core.item.incoming import CALL, USER, IncomingItem
from itemfold.core.model.open_work import Turn, push
from itemfold.core.model.rows import ItemRow, Link
from itemfold.core.model.session import Session
from itemfold.wire.codex.context import is_one_off, text_of, was_typed


def take_view(session: Session, turn: Turn, copy: IncomingItem, *, late: bool = False) -> str | None:
    """Return the public id under which the turn has shown this item or call. From a rollout, it can come `late`."""
    if not turn.awaiting_items:
        return None
    shown = [session.link_at[row] for row in turn.awaiting_items]
    link = _view_of_call(shown, copy, late) if copy.kind is CALL else _view_of_item(shown, copy)
    if link is None:
        return None
    turn.awaiting_items.remove(link.row)
    if late and copy.kind is USER:
        copy.id = None  # The server minted it, and will mint another.
        copy.item.pop("id", None)
    # The view's mapping is out already, and would be wrong for a raw item that has another id.
    return link.public_id if copy.kind is CALL or not copy.id or copy.id == link.provider_id else None


def _view_of_call(shown: list[Link], copy: IncomingItem, late: bool) -> Link | None:
    running = (link for link in shown if link.shows_a_tool and (late or link.stage != "completed"))
    return next((link for link in running if link.provider_id == copy.call_id), None)


def _view_of_item(shown: list[Link], copy: IncomingItem) -> Link | None:
    candidates = [link for link in shown if _may_show(link, copy)]
    if copy.id:
        for link in reversed(candidates):
            if link.provider_id == copy.id:
                return link
    # By order. A view that never completed was cut off, and has no raw item coming.
    completed = [link for link in candidates if link.stage == "completed"]
    if copy.id and copy.kind is not USER:
        return None
    return completed[0] if completed else (candidates[-1] if candidates else None)


def _may_show(link: Link, copy: IncomingItem) -> bool:
    if copy.kind is USER:
        return link.shows_a_prompt and (was_typed(copy.item) or not is_one_off(copy.item))
    return link.item_type == copy.type and copy.is_from_model()


def call_known_by_view(session: Session, turn: Turn | None, call_id: str | None) -> str | None:
    """Return the public id of a call that the turn has shown, and that never came raw."""
    shown = (session.link_at[row] for row in reversed(turn.awaiting_items if turn else ()))
    return next((link.public_id for link in shown if link.provider_id == call_id and link.shows_a_tool), None)


def take_awaiting_view(session: Session, turn: Turn, item_type: str | None, *, is_prompt: bool = False) -> str | None:
    """Return the public id of an item that came ahead of its view, and has no id to be found by."""
    for row in turn.awaiting_views:
        entry = session.entry_at[row]
        if (entry.type, entry.kind is USER) == (item_type, is_prompt):
            turn.awaiting_views.remove(row)
            return entry.public_id
    return None


def views_without_items(session: Session, turn_row: int) -> list[Link]:
    """Return what `Turn.awaiting_items` held, for a turn that has been let go."""
    by_turn = session.by_turn()
    entries = by_turn.entries[turn_row]
    taken = {entry.public_id for entry in entries} | {entry.public_call_id for entry in entries}
    return [link for link in by_turn.links[turn_row] if link.has_a_raw_item and link.public_id not in taken]


def text_checksum(parts: object) -> int:
    return crc32(text_of(parts).encode())


def await_view(turn: Turn, entry: ItemRow, copy: IncomingItem) -> None:
    """Keep a user message until its view comes. It comes raw first, and is then shown under an unrelated id."""
    push(turn.prompts, (entry.row, text_checksum(copy.item.get("content"))))


def lacks_raw_items(session: Session, turn: Turn) -> bool:
    """Whether the turn showed a finished item that never came raw.

    A tool counts only in a turn with no raw items at all, as code mode shows commands that have none.
    """
    has_items = turn.has_raw_items or session.turn_at[turn.row].rollout_items
    for row in turn.awaiting_items:
        link = session.link_at[row]
        if link.stage == "completed" and (not link.shows_a_tool or not has_items):
            return True
    return False
