"""Incremental fetch sessions (KIP-227), in which a request and its answer name only the partitions that changed."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from aiokafka import TopicPartition
from aiokafka.protocol.api import Request
from aiokafka.protocol.fetch import FetchRequest_v4, FetchRequest_v10

PARTITION_BYTES = 1024 * 1024
ANSWER_BYTES = 8 * 1024 * 1024
FEWEST_PARTITIONS = 4
"""A reader of fewer partitions opens no session. It would save nothing, and a broker keeps only so many."""

_FULL, _SESSIONLESS = 0, -1
"""The epochs of a request that names every partition, and opens a session or does not."""


class _Fetch(Request[FetchRequest_v4 | FetchRequest_v10]):  # type: ignore[misc]
    API_KEY = 1

    def __init__(self, wait_ms: int, isolation: int, session: tuple[int, int], named: Mapping[Any, int], gone: Any):
        self._limits, self._session = (-1, wait_ms, 1, ANSWER_BYTES, isolation), session
        self._named, self._gone = named.items(), gone

    def build(self, version: Any) -> Any:
        if version is FetchRequest_v4:
            return version(*self._limits, _by_topic((t, (p, at, PARTITION_BYTES)) for (t, p), at in self._named))
        named = _by_topic((t, (p, -1, at, -1, PARTITION_BYTES)) for (t, p), at in self._named)
        return version(*self._limits, *self._session, named, _by_topic(self._gone))


def _by_topic(rows: Iterable[tuple[str, Any]]) -> list[tuple[str, list[Any]]]:
    topics = defaultdict(list)
    for topic, row in rows:
        topics[topic].append(row)
    return list(topics.items())


class FetchSession:
    """What one broker remembers of a reader's fetches. Unless an answer continues it, the next request is full."""

    def __init__(self, *, committed: bool) -> None:
        self._isolation = int(committed)
        self._id, self._epoch = 0, _FULL
        self._known: Mapping[TopicPartition, int] = {}
        self._asked: tuple[int, Mapping[TopicPartition, int]] = _FULL, {}

    def request(self, offsets: Mapping[TopicPartition, int], wait_ms: int, *, full: bool) -> object:
        if full or self._epoch == _FULL:
            epoch, self._known = _FULL if self._id or len(offsets) >= FEWEST_PARTITIONS else _SESSIONLESS, {}
        else:
            epoch = self._epoch
        changed = {tp: offset for tp, offset in offsets.items() if self._known.get(tp) != offset}
        self._asked, self._epoch = (epoch, offsets), _FULL
        return _Fetch(wait_ms, self._isolation, (self._id, epoch), changed, self._known.keys() - offsets.keys())

    def accept(self, response: Any) -> bool:
        """Take note of an answer, and return false if the broker refused the request as a whole."""
        self._id = getattr(response, "session_id", 0)
        if getattr(response, "error_code", 0):
            self._id = 0
            return False
        if self._id:
            epoch, self._known = self._asked
            self._epoch = epoch % (2**31 - 1) + 1
        return True
