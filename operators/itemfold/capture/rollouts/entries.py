"""The parts of a rollout's lines that the translation reads."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any

from msgspec import Meta, Raw, Struct
from msgspec.json import decode

from itemfold.capture.traffic import UNREADABLE, spawned_by
from itemfold.wire.records import Defect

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

    def on_the_wire(self) -> dict[str, int]:
        return {
            "inputTokens": self.input_tokens,
            "cachedInputTokens": self.cached_input_tokens,
            "outputTokens": self.output_tokens,
            "reasoningOutputTokens": self.reasoning_output_tokens,
            "totalTokens": self.total_tokens,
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


class TurnEvent(Struct):
    turn_id: str | None = None
    error: Any = None


class TurnContext(Struct):
    model: str | None = None


class RolledBack(Struct):
    num_turns: int


class Compacted(Struct):
    message: str = ""


class ItemHead(Struct):
    type: str
    id: str | None = None
    role: str | None = None

    @property
    def view(self) -> str | None:
        """What `item/started` calls it, if it is the model's text or reasoning."""
        if self.type == "message" and self.role == "assistant":
            return "agentMessage"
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


def read_header(first_line: bytes) -> Header | None:
    """The header that this line is, if it is one."""
    with suppress(*UNREADABLE):
        entry = decode(first_line, type=Entry)
        if entry.type == "session_meta":
            return decode(entry.payload, type=Header)
    return None
