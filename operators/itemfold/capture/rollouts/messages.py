"""A message that was made from a rollout's line."""

from typing import Any

from msgspec import Struct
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

    def encoded(self, limit: int) -> bytes:
        """Return the record's value. A compaction that is past the limit goes without its items."""
        if isinstance(self.body, bytes):
            return self.body
        whole = self.body | {"emittedAtMs": self.time_ms, "rollout": self.position}
        value = encode(whole)
        if len(value) > limit and self.method == methods.COMPACTED:
            return encode(whole | {"params": self.body["params"] | {"items": None}})
        return value
