"""The parts of a rollout's lines that the translation reads."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Raw, Struct, field
from msgspec.json import decode

from itemfold.capture.homes import thread_named_by
from itemfold.capture.traffic import UNREADABLE
from itemfold.wire.codex import views
from itemfold.wire.codex.context import METADATA
from itemfold.wire.codex.messages import spawned_by
from itemfold.wire.codex.methods import REPLAY_TURN_PREFIX
from itemfold.wire.records import Defect
from itemfold.wire.shapes import MAX_ID_LENGTH

NumberedLine = tuple[int, bytes, Defect | None]


class Entry(Struct):
    """One line."""

    timestamp: Annotated[datetime, Meta(tz=True)]
    type: str
    payload: Raw
    ordinal: int = 0

    @property
    def time_ms(self) -> int:
        return round(self.timestamp.timestamp() * 1000)


class HistoryBase(Struct):
    end_ordinal_exclusive: int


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

    def agent(self) -> dict[str, str]:
        """A sub-agent's role and name, as `thread/started` gives them."""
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
    def spawned_by(self) -> str | None:
        return self.parent_thread_id or spawned_by(self.source)

    @property
    def parent(self) -> str | None:
        return self.spawned_by or self.forked_from_id


class Counts(Struct):
    input_tokens: int = 0
    cached_input_tokens: int = 0
    output_tokens: int = 0
    reasoning_output_tokens: int = 0
    total_tokens: int = 0
    cache_write_input_tokens: int = 0

    def on_the_wire(self) -> dict[str, int]:
        return {
            "inputTokens": self.input_tokens,
            "cachedInputTokens": self.cached_input_tokens,
            "outputTokens": self.output_tokens,
            "reasoningOutputTokens": self.reasoning_output_tokens,
            "totalTokens": self.total_tokens,
            "cacheWriteInputTokens": self.cache_write_input_tokens,
        }


class TokenInfo(Struct):
    total_token_usage: Counts
    last_token_usage: Counts


class Kind(Struct):
    type: str


class TokenCount(Struct):
    info: TokenInfo | None = None


class UsageRecord(Struct):
    usage: Counts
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
    item: Kind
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
        """What Codex makes of it for the model."""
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
    metadata: Any = field(name=METADATA, default=None)

    @property
    def came_between_turns(self) -> bool:
        """After a server was killed, its turn has no end, and only this shows that what follows is no part of it."""
        return type(self.metadata) is dict and str(self.metadata.get("turn_id")).startswith(REPLAY_TURN_PREFIX)

    @property
    def is_from_model(self) -> bool:
        return self.view is not None or self.type.endswith("_call")

    @property
    def view(self) -> str | None:
        """What `item/started` calls it, if it is the model's text or reasoning."""
        if self.type == "message" and self.role == "assistant":
            return views.ANSWER
        return "reasoning" if self.type == "reasoning" else None


def message_text(item: Raw) -> str:
    match decode(item):
        case {"content": [*parts]}:
            return "".join(str(part.get("text", "")) for part in parts if isinstance(part, dict))
    return ""


class Rollout(Struct):
    """A file that has not been read past its first line."""

    header: Header
    source: str
    lines: Callable[[], Iterable[NumberedLine]]
    is_bare: bool = False
    """It has the layout of mid-2025: a bare header, and then bare items."""
    home: Path | None = None
    """The Codex home that it is in."""


def read_header(first_line: bytes) -> Header | None:
    """The header that this line is, if it is one."""
    with suppress(*UNREADABLE):
        entry = decode(first_line, type=Entry)
        if entry.type == "session_meta":
            return decode(entry.payload, type=Header)
    return None


class _BareHeader(Struct):
    id: str
    timestamp: Annotated[datetime, Meta(tz=True)]
    method: Any = None
    result: Any = None


def read_bare_header(first_line: bytes) -> Header | None:
    with suppress(*UNREADABLE):
        bare = decode(first_line, type=_BareHeader)
        if bare.method is None and bare.result is None:
            return Header(bare.id, bare.timestamp)
    return None


def stand_in_header(file_name: str, early_lines: Iterable[bytes]) -> tuple[Header, bool] | None:
    """For a rollout whose first line is damaged or gone: a header, and whether the lines that follow are bare."""
    unknown = Header(thread_named_by(file_name) or file_name, datetime.fromtimestamp(0, UTC))
    for line in early_lines:
        with suppress(*UNREADABLE):
            if decode(line) == {"record_type": "state"}:
                return unknown, True
            if decode(line, type=Entry).type in KNOWN_LINES:
                return read_header(line) or unknown, False
    return None


KNOWN_LINES = frozenset(
    {"session_meta", "response_item", "event_msg", "compacted", "turn_context", "token_usage_record", "world_state"}
    | {"inter_agent_communication", "inter_agent_communication_metadata", "security_risk_score", "realtime_item"}
)
