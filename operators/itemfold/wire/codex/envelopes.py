"""What a relay needs to know of a JSON-RPC message, without decoding the rest of it."""

from typing import Any

from msgspec import UNSET, Raw, Struct, UnsetType
from msgspec.json import Decoder

from itemfold.wire.codex.messages import spawned_by
from itemfold.wire.codex.rollouts import UNREADABLE

RequestId = int | str


class Envelope(Struct, rename="camel", omit_defaults=True):
    id: RequestId | None = None
    method: str | None = None
    params: Raw = Raw()
    result: Raw = Raw()
    error: Raw = Raw()
    emitted_at_ms: Raw = Raw()


class NamedThread(Struct, rename="camel"):
    id: str
    path: str | UnsetType | None = UNSET
    """Its rollout. None for an ephemeral thread."""
    forked_from_id: str | None = None
    parent_thread_id: str | None = None
    source: Any = None
    status: Any = None

    @property
    def spawned_by(self) -> str | None:
        return self.parent_thread_id or spawned_by(self.source)


class Named(Struct, rename="camel"):
    """A turn or an item."""

    id: Any = None
    type: Any = None
    status: Any = None
    receiver_thread_ids: list[str] | None = None
    agent_thread_id: str | None = None


class Subject(Struct, rename="camel"):
    """What a message's params or result are about."""

    thread_id: str | None = None
    thread: NamedThread | None = None
    turn_id: Any = None
    turn: Named | None = None
    item: Named | None = None
    item_id: Any = None
    call_id: Any = None
    request_id: Any = None
    path: Any = None
    history: Raw = Raw()
    service_tier: Any = None
    experimental_raw_events: Any = None
    codex_home: str | None = None
    user_agent: str = ""

    @property
    def named_thread(self) -> str | None:
        return self.thread_id or (self.thread.id if self.thread else None)

    @property
    def named_turn(self) -> Any:
        return self.turn_id or (self.turn and self.turn.id)


decode_envelope, decode_subject = Decoder(Envelope).decode, Decoder(Subject).decode


def envelope_of(line: bytes) -> Envelope:
    """Decode a line. One that is not JSON-RPC gives an empty envelope."""
    try:
        return decode_envelope(line)
    except UNREADABLE:
        return Envelope()


def subject_of(message: Envelope) -> Subject:
    """Decode what a message is about. One of another shape is about nothing."""
    try:
        return decode_subject(message.params or message.result or b"{}")
    except UNREADABLE:
        return Subject()
