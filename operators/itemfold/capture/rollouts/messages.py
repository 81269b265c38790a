"""The messages that are made from a rollout's lines."""

from datetime import datetime
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import encode

from itemfold.wire.codex import methods
from itemfold.wire.positions import RolloutPosition
from itemfold.wire.records import Defect, Direction


class RolloutMessage(Struct, gc=False):
    thread: str
    body: dict[str, Any] | bytes
    """JSON-RPC, or else the bytes of a line that cannot be read."""
    position: RolloutPosition | None
    source: str
    line: int
    time_ms: int
    direction: Direction = "server"
    defect: Defect | None = None
    loses_item: bool = False
    is_provisional: bool = False
    """No line says it. The reader made it up where the file stopped, or where a turn has no end."""
    awaited_as: str | None = None
    """The call id or, for a prompt, the role by which the wire is about to show it."""

    @property
    def method(self) -> str | None:
        return self.body.get("method") if isinstance(self.body, dict) else None

    @property
    def turn(self) -> str | None:
        return self.position.turn if self.position else None

    def encoded(self, limit: int) -> bytes:
        """Return the record's value. A compaction that is past the limit goes without its items."""
        if isinstance(self.body, bytes):
            return self.body
        whole = self.body | {"emittedAtMs": self.time_ms, "rollout": self.position}
        value = encode(whole)
        if len(value) > limit and self.method == methods.COMPACTED:
            return encode(whole | {"params": self.body["params"] | {"items": None}})
        return value


class Outbox:
    """Collects one thread's messages, each stamped with the line that is being read. The latest can be held back."""

    def __init__(self, thread: str, time: datetime) -> None:
        self.thread, self.source, self.line, self.time = thread, "", 1, time
        self.ready: list[RolloutMessage] = []
        self.held: list[RolloutMessage] | None = None
        """What has come since the model's latest text began, which may prove to be a compaction's summary."""
        self.held_text: Raw | None = None

    def send(self, body: dict[str, Any] | bytes, at: RolloutPosition | None) -> RolloutMessage:
        message = RolloutMessage(self.thread, body, at, self.source, self.line, round(self.time.timestamp() * 1000))
        (self.ready if self.held is None else self.held).append(message)
        return message

    def notify(self, method: str, at: RolloutPosition, **params: Any) -> RolloutMessage:
        return self.send({"method": method, "params": {"threadId": self.thread, **params}}, at)

    def request(self, method: str, at: RolloutPosition, **params: Any) -> None:
        self.send({"id": 0, "method": method, "params": {"threadId": self.thread, **params}}, at).direction = "client"

    def release(self) -> None:
        """Let go of what is held back."""
        self.ready += self.held or ()
        self.held = self.held_text = None

    def take(self) -> list[RolloutMessage]:
        """Return the messages that are ready."""
        ready, self.ready = self.ready, []
        return ready
