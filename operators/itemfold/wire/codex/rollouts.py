"""The lines of Codex's rollout files, as far as itemfold reads them."""

import re
from datetime import datetime
from typing import Annotated, Any

from msgspec import DecodeError, Meta, Raw, Struct, field
from msgspec.json import decode

from itemfold.wire.codex import views
from itemfold.wire.codex.context import METADATA
from itemfold.wire.codex.messages import spawned_by
from itemfold.wire.events import Usage
from itemfold.wire.shapes import MAX_ID_LENGTH

UNREADABLE = (DecodeError, RecursionError, UnicodeDecodeError)
"""What decoding a line can raise."""

LINE_TYPES = frozenset(
    {"session_meta", "response_item", "event_msg", "compacted", "turn_context", "token_usage_record", "world_state"}
    | {"inter_agent_communication", "inter_agent_communication_metadata", "security_risk_score", "realtime_item"}
)
TURN_STARTS = ("task_started", "turn_started")
TURN_ENDS = ("task_complete", "turn_complete")
HELPER_ROLES = frozenset({"guardian", "review", "compact", "memory_consolidation"})
"""Those of the sub-agents that Codex starts for itself, and never resumes."""
REMOVED_BY_MIGRATION = "ghost_snapshot"
_UUID_7 = re.compile(r"([0-7][0-9a-f]{7})-([0-9a-f]{4})-7")
MIGRATED_TURN = re.compile(r"rollout-\d+")
"""The ids that `codex migrate-rollouts` gives turns that had none."""


class RolloutLine(Struct):
    timestamp: Annotated[datetime, Meta(tz=True)]
    type: str
    payload: Raw
    ordinal: int = 0


class HistoryBase(Struct):
    end_ordinal_exclusive: int
    thread_id: Any = None
    """The id with which the earlier file's name ends."""


class BareLine(Struct):
    """A line of mid-2025, which has no wrapper: an item if it has a type, and the header if it is the first."""

    type: str | None = None
    id: str | None = None
    timestamp: Any = None
    record_type: Any = None
    method: Any = None
    result: Any = None


class Header(Struct):
    """A `session_meta` line. With a `history_base` the file does not repeat the history that it goes on from."""

    id: str
    timestamp: Annotated[datetime, Meta(tz=True)]
    forked_from_id: str | None = None
    parent_thread_id: str | None = None
    source: Any = None
    history_base: HistoryBase | None = None
    agent_role: Any = None
    agent_nickname: Any = None
    agent_path: Any = None
    cli_version: Any = None
    itemfold_merged_until: Annotated[datetime, Meta(tz=True)] | None = None
    """A restore made this file of the thread's files, the last of which began then."""

    def agent(self) -> dict[str, str]:
        """Return a sub-agent's role and name, as `thread/started` gives them."""
        role, name = self.agent_role, self.agent_nickname or self.agent_path
        match self.source:
            case {"subagent": {"thread_spawn": dict(spawn)}}:
                role, name = role or spawn.get("agent_role"), name or spawn.get("agent_nickname")
            case {"subagent": {"other": kind}} | {"subagent": kind}:
                role = role or kind
        fields = {"agentRole": role, "agentNickname": name}
        return {key: text for key, text in fields.items() if type(text) is str and len(text) <= MAX_ID_LENGTH}

    @property
    def is_review(self) -> bool:
        return bool(self.source == {"subagent": "review"})

    @property
    def is_helper(self) -> bool:
        """Whether it is a reviewer, or another of Codex's own helpers, which has no thread on the wire."""
        return type(self.source) is dict and "subagent" in self.source and spawned_by(self.source) is None

    @property
    def history_end(self) -> int:
        """The first ordinal of the earlier file that is not part of this one's history."""
        return self.history_base.end_ordinal_exclusive if self.history_base else 0

    @property
    def spawned_by(self) -> str | None:
        return self.parent_thread_id or spawned_by(self.source)

    @property
    def parent(self) -> str | None:
        return self.spawned_by or self.forked_from_id


class TokenInfo(Struct):
    total_token_usage: Usage
    last_token_usage: Usage


class Event(Struct):
    type: str
    turn_id: Any = None


class TokenCount(Struct):
    info: TokenInfo | None = None
    itemfold_abridged: bool = False


class UsageRecord(Struct):
    usage: Usage
    turn_id: str | None = None
    response_id: str | None = None
    model: str | None = None


class TurnEvent(Struct):
    turn_id: str | None = None
    error: Any = None

    def error_on_the_wire(self) -> dict[str, Any]:
        error = self.error if type(self.error) is dict else {"message": self.error}
        code = error.get("codex_error_info")
        code = next(iter(code), None) if type(code) is dict else code
        camel = re.sub(r"_(\w)", lambda found: found[1].upper(), code) if type(code) is str else None
        return {"message": error.get("message"), "codexErrorInfo": camel}


class CompletedView(Struct):
    item: Event
    turn_id: str | None = None


class TurnContext(Struct):
    model: str | None = None


class ThreadSettings(Struct):
    service_tier: str | None = None


class SettingsApplied(Struct):
    thread_settings: ThreadSettings
    thread_id: Any = None


class BetweenAgents(Struct):
    author: str
    recipient: str
    content: str = ""
    encrypted_content: str | None = None
    trigger_turn: bool = False
    id: str | None = None

    def as_item(self) -> dict[str, Any]:
        """Return what Codex makes of it for the model."""
        parts = [{"type": "input_text", "text": self.content}]
        if self.encrypted_content is not None:
            kind = "NEW_TASK" if self.trigger_turn else "MESSAGE"
            parts[0]["text"] = f"Message Type: {kind}\nTask name: {self.recipient}\nSender: {self.author}\nPayload:\n"
            parts.append({"type": "encrypted_content", "encrypted_content": self.encrypted_content})
        item = {"type": "agent_message", "author": self.author, "recipient": self.recipient, "content": parts}
        return item | ({"id": self.id} if self.id else {})


class RolledBack(Struct):
    num_turns: int


class Compacted(Struct):
    message: str = ""
    replacement_history: Raw = Raw()


class ItemHead(Struct):
    type: str
    id: str | None = None
    role: str | None = None
    call_id: Any = None
    name: Any = None
    metadata: Any = field(name=METADATA, default=None)

    @property
    def turn_id(self) -> str:
        """The turn that Codex wrote it in. Empty before 0.147."""
        return str(self.metadata.get("turn_id", "")) if type(self.metadata) is dict else ""

    @property
    def is_from_model(self) -> bool:
        return self.view is not None or self.type.endswith("_call")

    @property
    def view(self) -> str | None:
        """Pass on a backfill's view of a compaction, or of an item whose id is not new.

        The wire has views of its own.
        """
        if self.type == "message" and self.role == "assistant":
            return views.ANSWER
        return "reasoning" if self.type == "reasoning" else None


def start_ms(thread: str) -> int | None:
    """Return when a thread began, if its id is a UUIDv7, which begins with its time."""
    return int(found[1] + found[2], 16) if (found := _UUID_7.match(thread)) else None


def predates(turn: str, thread: str) -> bool:
    """Whether a turn began before a thread did, as far as their ids show. UUIDv7s sort by time."""
    return turn[14:15] == thread[14:15] == "7" and turn < thread


def message_text(item: Raw) -> str:
    """Return the text of a message, or of the view in an `item_completed` event."""
    match decode(item):
        case {"content": [*parts]} | {"item": {"content": [*parts]}}:
            return "".join(str(part.get("text", "")) for part in parts if isinstance(part, dict))
    return ""
