"""Separating Codex's own context from history. Context is what a new thread would add again by itself."""

from itemfold.core.history.write import FoldContext, add, drop
from itemfold.core.item.incoming import IncomingItem
from itemfold.core.model.open_work import Turn, push
from itemfold.core.model.session import Session
from itemfold.core.turn.lifecycle_match import text_checksum
from itemfold.wire.codex import context
from itemfold.wire.codex.context import CONTEXT_TYPES, HOOK_NOTE_KIND, UNKNOWN_KIND
from itemfold.wire.shapes import MAX_ID_LENGTH
from itemfold.wire.vocabulary import ITEM_TYPES


def is_context(
    session: Session, copy: IncomingItem, *, supplied: bool, opening: bool = False, turn: Turn | None = None
) -> bool:
    """Whether an item is context that Codex added.

    `supplied` says that the harness gave the item, and `opening` that its thread has had no prompt yet.
    """
    if copy.type != "message":
        if copy.type in ITEM_TYPES:
            return copy.type in CONTEXT_TYPES
        return copy.instructs() and _are_context_kinds(session, [f"type {copy.type}"], opening)
    item, instructs = copy.item, copy.instructs()
    if not instructs and item.get("role") != "user":
        return False
    all_kinds = context.kinds_of(item)
    kinds = [kind for kind in all_kinds if kind != UNKNOWN_KIND]
    if any(map(context.is_history_kind, kinds)) or (instructs and _take_hook_note(turn, copy)):
        return False
    if HOOK_NOTE_KIND in kinds:
        return not supplied and _follows_start_hook(turn)
    if kinds and (instructs or kinds == all_kinds) and _are_context_kinds(session, kinds, opening):
        return True
    if not instructs:
        return context.reads_like_context(item)
    is_the_applications = context.opening_tag(item) in session.head.application_tags
    return not (supplied or all_kinds or context.is_one_off(item) or is_the_applications)


def _are_context_kinds(session: Session, kinds: list[str], opening: bool) -> bool:
    """Whether these content kinds are context.

    A kind that nobody has listed is context if it opens a thread, and from then on.
    """
    learned = session.head.context_kinds
    unlisted = [kind for kind in dict.fromkeys(kinds) if not context.is_context_kind(kind) and kind not in learned]
    for kind in unlisted if opening else ():
        push(learned, kind[:MAX_ID_LENGTH])
    return opening or not unlisted


def _take_hook_note(turn: Turn | None, copy: IncomingItem) -> bool:
    if turn and turn.notes and (checksum := text_checksum(copy.item.get("content"))) in turn.notes:
        turn.notes.remove(checksum)
        return True
    return False


def _follows_start_hook(turn: Turn | None) -> bool:
    """Whether a hook's note is from the start of a session.

    A rollout shows no hooks, but the notes of all others come after the turn's prompt.
    """
    if turn is None:
        return True
    return not turn.prompted if turn.after_start_hook is None else turn.after_start_hook


def note_hook(turn: Turn, notes: list[str], *, at_start: bool) -> None:
    turn.after_start_hook = at_start
    for note in () if at_start else notes:
        push(turn.notes, text_checksum(note))


def note_application_tags(session: Session, tags: list[str]) -> None:
    for tag in tags:
        if tag not in session.head.application_tags:
            push(session.head.application_tags, tag)


def is_known_context(at: FoldContext, copy: IncomingItem) -> bool:
    """Context stays context when it comes back without the signs that it first had."""
    if copy.call_id is not None or copy.is_from_model():
        return False
    known = at.session.unplaced.get(copy.digest)
    if known is None or known.item_class != "context" or any(map(context.is_history_kind, context.kinds_of(copy.item))):
        return False
    # A hook's note, or a typed prompt, can read exactly like it.
    return not at.timeline.has_content(copy.digest, None)


def is_supplied_context(at: FoldContext, copy: IncomingItem) -> bool:
    """Whether an item from a harness is context. It may be a typed prompt, come back without its metadata."""
    if is_known_context(at, copy):
        return True
    if not is_context(at.session, copy, supplied=True):
        return False
    return not at.timeline.has_content(copy.digest, None)


def fold_context(at: FoldContext, copy: IncomingItem) -> None:
    """Emit a context item, unless the session has had an equal one."""
    if known := at.session.unplaced.get(copy.digest):
        drop(at.session, copy, "context", "known context", known)
    else:
        add(at, copy, "new context", item_class="context")
