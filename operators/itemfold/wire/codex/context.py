"""What an item itself shows about whether it is Codex's own context: what a new thread would add again.

The core adds what only a session knows. Rollouts and the cache need the same signs.
"""

import re
from typing import Any

METADATA = "internal_chat_message_metadata_passthrough"

CONTEXT_TYPES = frozenset({"additional_tools", "configuration_update"})
TRAJECTORY_TYPES = frozenset(
    {"compaction", "compaction_summary", "compaction_trigger", "context_compaction", "ghost_snapshot", "other"}
)

UNKNOWN_KIND = "unknown"
"""The kind of all that Codex did not write itself, such as an injected item."""
HOOK_NOTE_KIND = "hooks.additional_context"

_CONTEXT_KINDS = re.compile(r".*instructions|environments\.environment_context|tools\..*|exec\.command_sessions")
_HISTORY_KINDS = re.compile(
    r"user\..*|additional_content\..*|generic\.turn_aborted|shell\.user_command|skills\.selected_skill_instructions"
    r"|goal\.internal_context|multi_agent\.subagent_notification|compaction\.summary"
)

_CONTEXT_STARTS = ("<environment_context>", "# AGENTS.md instructions")
_CONTEXT_TAGS = frozenset({"recommended_plugins", "user_instructions"})
_ONE_OFF_TAGS = frozenset(
    {"turn_aborted", "subagent_notification", "user_shell_command", "user_action", "hook_prompt", "skill"}
    | {"goal_context", "codex_internal_context"}
)
_OPENING_TAG = re.compile(r"\s*<([\w.-]{1,100})[ >]")


def text_of(parts: Any) -> str:
    if type(parts) is not list:
        return parts if type(parts) is str else ""
    return "".join([part["text"] for part in parts if type(part) is dict and type(part.get("text")) is str])


def kinds_of(item: dict[str, Any]) -> list[str]:
    """Return what Codex 0.169 and later say each part of a message is."""
    metadata = item.get(METADATA)
    kinds = metadata.get("content_item_kinds") if type(metadata) is dict else None
    return [kind for kind in kinds if type(kind) is str] if type(kinds) is list else []


def is_history_kind(kind: str) -> bool:
    return _HISTORY_KINDS.fullmatch(kind) is not None


def is_context_kind(kind: str) -> bool:
    return _CONTEXT_KINDS.fullmatch(kind) is not None and not is_history_kind(kind)


def was_typed(item: dict[str, Any]) -> bool:
    return any(kind.startswith("user.") for kind in kinds_of(item))


def opening_tag(item: dict[str, Any]) -> str | None:
    found = _OPENING_TAG.match(text_of(item.get("content")))
    return found[1] if found else None


def is_one_off(item: dict[str, Any]) -> bool:
    """Whether a message is one of Codex's notes on something that happened, which no new thread adds again."""
    return opening_tag(item) in _ONE_OFF_TAGS


def is_prompt(item: dict[str, Any]) -> bool:
    """Whether a message is what a person, or a harness in their place, said."""
    if item.get("role") != "user":
        return False
    return was_typed(item) or not (reads_like_context(item) or is_one_off(item))


def reads_like_context(item: dict[str, Any]) -> bool:
    """Whether a user message holds a known part of the context, with nothing beside it but other tagged parts."""
    parts = item.get("content")
    if type(parts) is not list or item.get("role") != "user":
        return False
    holds_context = False
    for part in parts:
        text = text_of([part]).strip()
        if text.startswith(_CONTEXT_STARTS):
            holds_context = True
            continue
        found = _OPENING_TAG.match(text)
        if not found or found[1] in _ONE_OFF_TAGS or not text.endswith(f"</{found[1]}>"):
            return False
        holds_context |= found[1] in _CONTEXT_TAGS
    return holds_context


def was_wrongly_history(item: dict[str, Any]) -> bool:
    """Whether version 0.1 stored this as history only because it did not know that kind of item."""
    if item.get("type") != "message":
        return item.get("type") in ("additional_tools", "configuration_update", "ghost_snapshot")
    # It knew these parts, so it kept a message of nothing else only if a person had typed it.
    return reads_like_context(item) and not all(
        text_of([part]).lstrip().startswith(_CONTEXT_STARTS) for part in item["content"]
    )
