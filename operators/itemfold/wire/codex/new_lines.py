"""The least that Codex needs in a rollout which it did not write."""

from typing import Any

Payload = tuple[str, dict[str, Any]]
"""A line's type and payload."""


def header(thread: str, began: object) -> Payload:
    """Return a header that lacks its folder and provider. Codex refuses to revert a thread that is not paginated."""
    origin = {"originator": "itemfold", "cli_version": "0.0.0", "source": "vscode"}
    return "session_meta", {"id": thread, "timestamp": began, **origin, "history_mode": "paginated"}


def turn_started(turn: str) -> Payload:
    return "event_msg", {"type": "task_started", "turn_id": turn}


def abridged() -> Payload:
    """Return a line that says nothing to Codex, and tells itemfold that this turn is here without its context items."""
    return "event_msg", {"type": "token_count", "info": None, "itemfold_abridged": True}


def turn_completed(turn: str) -> Payload:
    return "event_msg", {"type": "task_complete", "turn_id": turn}


def compacted(replacement: list[dict[str, Any]]) -> Payload:
    return "compacted", {"message": "", "replacement_history": replacement}


def view(message: dict[str, Any], thread: str, turn: str, view_id: str | None) -> Payload:
    """Return the event by which `thread/read` shows a message. With no `view_id`, it is as before pagination."""
    parts = content if type(content := message.get("content")) is list else []
    text, is_prompt = "".join(str(p.get("text", "")) for p in parts if type(p) is dict), message["role"] == "user"
    if view_id is None:
        return "event_msg", {"type": "user_message" if is_prompt else "agent_message", "message": text}
    kind, part = ("UserMessage", "text") if is_prompt else ("AgentMessage", "Text")
    item = {"type": kind, "id": view_id, "content": [{"type": part, "text": text}]}
    return "event_msg", {"type": "item_completed", "thread_id": thread, "turn_id": turn, "item": item}
