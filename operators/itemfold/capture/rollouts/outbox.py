"""The wire messages of one thread's rollout, as records."""

from typing import Any

from msgspec.json import encode

from itemfold.capture.traffic import RAW_ITEM
from itemfold.wire.records import Defect, Direction, Record


class Outbox:
    """Records carry a connection and a sequence, so publishing a rollout again adds only what it has gained."""

    def __init__(self, session: str, thread_id: str) -> None:
        self._session = session
        self._thread_id = thread_id
        self._sequence = 0
        self._ready: list[Record] = []
        self._held: list[Record] | None = None
        self.source, self.line, self.time_ms = "", 1, 0

    def notify(self, method: str, **params: Any) -> None:
        self.send({"method": method, "params": {"threadId": self._thread_id, **params}})

    def request(self, method: str, **params: Any) -> None:
        """A client's request, and its successful reply."""
        self.send({"id": 0, "method": method, "params": {"threadId": self._thread_id, **params}}, "client")
        self.send({"id": 0, "result": {}})

    def send(self, message: dict[str, Any], direction: Direction = "server") -> None:
        self.add(encode(message | {"emittedAtMs": self.time_ms}), direction)

    def report_loss(self, line: bytes, defect: Defect | None) -> None:
        """An item cut short, with the line inside: a dead letter that marks the history as incomplete."""
        start = encode({"method": RAW_ITEM, "params": {"threadId": self._thread_id}}).removesuffix(b"}}")
        self.add(start + b',"rolloutLine":' + line, defect=defect)

    def add(self, value: bytes, direction: Direction = "server", defect: Defect | None = None) -> None:
        record = Record(self._session, value, source=self.source, line=self.line, direction=direction, defect=defect)
        (self._ready if self._held is None else self._held).append(record)

    def hold(self) -> None:
        """Keep back what follows, until `release` or `take_held`."""
        self._held = self._held or []

    def take_held(self) -> list[Record]:
        held, self._held = self._held or [], None
        return held

    def release(self, records: list[Record] | None = None) -> None:
        self._ready += self.take_held() if records is None else records

    def take(self) -> list[Record]:
        ready, self._ready = self._ready, []
        for record in ready:
            record.connection, record.sequence = f"rollout:{self._thread_id}", self._sequence
            self._sequence += 1
        return ready
