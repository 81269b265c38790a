"""The wire messages of one thread's rollout, as records."""

from typing import Any

from msgspec import Struct
from msgspec.json import encode

from itemfold.capture.owners import Owner
from itemfold.wire.codex import methods
from itemfold.wire.records import Defect, Direction, Record
from itemfold.wire.telling import BACKFILL_CONNECTION, Telling


class Told(Struct):
    """A message on its way out. A held one may still learn more about itself."""

    message: dict[str, Any] | bytes
    direction: Direction
    place: Telling | None
    source: str
    line: int
    time_ms: int
    is_extra: bool
    """Version 0.1 sent nothing for it, so it takes no sequence: those of all other records stay as they were."""
    defect: Defect | None = None
    loses_item: bool = False
    awaited_as: str | None = None
    """The call id or, for a prompt, the role by which the wire is about to show it."""

    @property
    def method(self) -> str | None:
        return self.message.get("method") if isinstance(self.message, dict) else None

    def encoded(self, limit: int) -> bytes:
        if isinstance(self.message, bytes):
            return self.message
        whole = self.message | {"emittedAtMs": self.time_ms} | ({"rollout": self.place} if self.place else {})
        value = encode(whole)
        if len(value) > limit and self.method == methods.COMPACTED:
            return encode(whole | {"params": self.message["params"] | {"items": None}})
        return value


class Outbox:
    """Records carry a connection and a sequence, so publishing a rollout again adds only what it has gained."""

    def __init__(self, thread_id: str) -> None:
        self._thread_id = thread_id
        self._sequence = 0
        self._ready: list[Told] = []
        self._held: list[Told] | None = None
        self.source, self.line, self.time_ms = "", 1, 0

    def notify(self, method: str, place: Telling, *, is_extra: bool = False, **params: Any) -> Told:
        message = {"method": method, "params": {"threadId": self._thread_id, **params}}
        return self.send(message, place, is_extra=is_extra)

    def request(self, method: str, place: Telling, *, is_extra: bool = False, **params: Any) -> None:
        """A client's request, and its successful reply."""
        request = {"id": 0, "method": method, "params": {"threadId": self._thread_id, **params}}
        self.send(request, place, "client", is_extra=is_extra)
        self.send({"id": 0, "result": {}}, place, is_extra=is_extra)

    def send(
        self,
        message: dict[str, Any] | bytes,
        place: Telling | None,
        direction: Direction = "server",
        *,
        is_extra: bool = False,
    ) -> Told:
        told = Told(message, direction, place, self.source, self.line, self.time_ms, is_extra)
        (self._ready if self._held is None else self._held).append(told)
        return told

    def report_loss(self, line: bytes, defect: Defect | None, *, is_extra: bool = False) -> None:
        """An item cut short, with the line inside: a dead letter that marks the history as incomplete."""
        start = encode({"method": methods.RAW_ITEM, "params": {"threadId": self._thread_id}}).removesuffix(b"}}")
        told = self.send(start + b',"rolloutLine":' + line, None, is_extra=is_extra)
        told.defect, told.loses_item = defect, True

    def hold(self) -> None:
        """Keep back what follows, until `release` or `take_held`."""
        self._held = self._held or []

    def take_held(self) -> list[Told]:
        held, self._held = self._held or [], None
        return held

    def release(self, held: list[Told] | None = None) -> None:
        self._ready += self.take_held() if held is None else held

    def take(self) -> list[Told]:
        ready, self._ready = self._ready, []
        return ready

    def as_record(self, owner: Owner, told: Told, limit: int) -> Record:
        record = owner.record(told.encoded(limit))
        record.source, record.line, record.direction = told.source, told.line, told.direction
        record.connection, record.defect = BACKFILL_CONNECTION + self._thread_id, told.defect
        if not told.is_extra:
            record.sequence, self._sequence = self._sequence, self._sequence + 1
        return record
