"""Publishes an App Server's traffic, and a harness's own messages, from Python."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from msgspec.json import encode

from itemfold.blobs.store import Blobs
from itemfold.capture.bindings import checked_binding
from itemfold.capture.holding import wait_until
from itemfold.capture.pipeline import Pipeline
from itemfold.capture.recording import FileSink
from itemfold.capture.size_limits import SizeLimiter
from itemfold.capture.spooling.sink import KafkaSink
from itemfold.capture.spooling.spool import MAX_SPOOL_BYTES
from itemfold.kafka.connection import Connection
from itemfold.wire.codex import methods
from itemfold.wire.labels import LabelValue
from itemfold.wire.records import MAX_RECORD_BYTES, Direction

__all__ = ["Connection", "Publisher"]


Item = Mapping[str, Any]


class Publisher(Pipeline):
    """Records an App Server's traffic from Python, as the tap does. Use one for each server process, in a `with`.

    It is safe for threads, a call that has to wait holds up no other, and it logs to the logger `itemfold`.

    The methods that send a `harness/*` message raise ItemfoldError if the message is too large or the spool is full. If
    two owners on this server use one session id, those methods need `thread_id` to tell which you mean.

    - `destination`: A `Connection`, or the path of a file to record to.
    - `session`: The session for threads that are bound to none. By default, each top-level thread is a session.
    - `labels`: Labels for every session.
    - `rollouts`: Whether to read from Codex's rollouts what the server does not send.
    - `spool_dir`, `max_spool_bytes`, `max_record_bytes`, `compression`, `blobs`: As the tap's options of those names.
    """

    def __init__(
        self,
        destination: Connection | Path | str,
        *,
        session: str | int | None = None,
        spool_dir: Path | str | None = None,
        max_spool_bytes: int = MAX_SPOOL_BYTES,
        max_record_bytes: int = MAX_RECORD_BYTES,
        rollouts: bool = True,
        compression: str | None = "lz4",
        labels: Mapping[str, LabelValue] | None = None,
        blobs: str | Path | None = None,
    ) -> None:
        limiter = SizeLimiter(max_record_bytes, Blobs(blobs) if blobs else None)
        defaults = checked_binding(session, labels)
        sink = (
            KafkaSink(destination, Path(spool_dir) if spool_dir else None, max_spool_bytes, compression)
            if isinstance(destination, Connection)
            else FileSink(Path(destination))
        )
        super().__init__(sink, defaults, limiter, rollouts=rollouts)

    def observe(
        self,
        direction: Direction,
        line: bytes,
        *,
        session: str | int | None = None,
        labels: Mapping[str, LabelValue] | None = None,
    ) -> None:
        """Publish what the operator uses of a line that the client or the server sent.

        Call it before passing the line on. It returns once the message is on disk, unless that is a delta, and at the
        end of a turn once Kafka has the turn. What cannot be stored is logged and marked as lost, never raised.
        With a request that starts, resumes or forks a thread, `session` and `labels` bind that thread. If a binding
        cannot be honoured, it raises ItemfoldError, and the request must not be passed on.
        """
        wait_until(self.offer(direction, line, session=session, labels=labels))

    def item(self, session: str, item: Item, *, thread_id: str | None = None) -> None:
        """Send `harness/item`, which adds an item such as a tool's output. The provider's copies never override it."""
        self._state(session, thread_id, _harness(methods.HARNESS_ITEM, thread_id, item=item))

    def snapshot(self, session: str, items: Sequence[Item], *, thread_id: str | None = None) -> None:
        """Send `harness/snapshot`, with the provider's outputs from an old log. They may repeat earlier ones."""
        self._state(session, thread_id, _harness(methods.SNAPSHOT, thread_id, items=items))

    def history_replaced(self, session: str, items: Sequence[Item], *, thread_id: str | None = None) -> None:
        """Send `harness/historyReplaced`, with the whole history, after the harness has compacted or edited its log."""
        self._state(session, thread_id, _harness(methods.HISTORY_REPLACED, thread_id, items=items))

    def tool_result(
        self,
        session: str,
        call_id: str,
        result: Mapping[str, Any],
        request_id: int | None = None,
        *,
        thread_id: str | None = None,
    ) -> None:
        """Answer the waiting call that has this public id. `request_id` tells apart two requests about one call."""
        request = {} if request_id is None else {"requestId": request_id}
        value = _harness(methods.TOOL_RESULT, None, callId=call_id, result=result, **request)
        self._state(session, thread_id, value, "aside")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _harness(method: str, thread_id: str | None, **params: object) -> bytes:
    return encode({"method": method, "params": params | ({"threadId": thread_id} if thread_id else {})})
