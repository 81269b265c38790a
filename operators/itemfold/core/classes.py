"""Items that are no part of the history: Codex's own context, and trajectory."""

from itemfold.core.copies import Copy, text_of
from itemfold.core.items import Arrival, add, drop
from itemfold.core.sameness import METADATA

TRAJECTORY_TYPES = frozenset({"compaction", "compaction_summary", "compaction_trigger", "context_compaction", "other"})

_CONTEXT_MARKERS = ("<environment_context>", "# AGENTS.md instructions")


def looks_like_context(copy: Copy, *, supplied: bool) -> bool:
    """`supplied` says that the harness gave the item, which makes its developer and system messages history."""
    if copy.type != "message":
        return False
    role = copy.item.get("role")
    if role == "user":
        return _is_made_of_context_parts(copy) and not _was_typed(copy)
    return not supplied and role in ("developer", "system") and not _was_typed(copy)


def _is_made_of_context_parts(copy: Copy) -> bool:
    parts = copy.item.get("content")
    if type(parts) is not list or not parts:
        return False
    return all(text_of([part]).lstrip().startswith(_CONTEXT_MARKERS) for part in parts)


def _was_typed(copy: Copy) -> bool:
    metadata = copy.item.get(METADATA)
    kinds = metadata.get("content_item_kinds") if type(metadata) is dict else None
    return type(kinds) is list and "user.text" in kinds


def is_known_context(at: Arrival, copy: Copy) -> bool:
    if not looks_like_context(copy, supplied=False):
        return False
    known = at.session.unplaced.get(copy.digest)
    return known is not None and known.item_class == "context"


def fold_context(at: Arrival, copy: Copy) -> None:
    """Each distinct context is emitted once in a session."""
    if copy.digest in at.session.unplaced:
        drop(at.session, copy, "context", "known context")
    else:
        add(at, copy, "new context", item_class="context")
