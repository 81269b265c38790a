"""Numbering each session's records, and writing them to the sink in groups."""

import logging
import sqlite3
import time
from collections import Counter

from itemfold.capture.chains import Outgoing, Role
from itemfold.capture.markers import is_marker, loss_marker
from itemfold.capture.owners import Owner
from itemfold.capture.recording import FileSink
from itemfold.capture.sent import SentMark
from itemfold.capture.spooling.sink import KafkaSink
from itemfold.errors import ItemfoldError
from itemfold.wire.records import Direction

log = logging.getLogger("itemfold")

GROUP_BYTES = 256 * 1024

Sink = KafkaSink | FileSink


class Writer:
    """Gathers records until `commit`. Those that cannot be stored are logged, and a marker takes their place."""

    def __init__(self, sink: Sink, connection: str) -> None:
        self._sink, self._connection = sink, connection
        self._sequences = Counter[str]()
        """The next sequence of each session id. Owners with one id share it, as the operator may join them."""
        self._group: list[Outgoing] = []
        self._group_bytes = self._dropped = 0
        self._gaps: set[tuple[Owner, str | None]] = set()
        """The owners and threads that are losing messages now."""
        self._lossy: set[str] = set()
        """The sessions that have lost any, so that nothing later counts as sent."""

    def add(
        self,
        owner: Owner,
        direction: Direction,
        values: list[bytes],
        role: Role,
        thread: str | None,
        mark: SentMark | None = None,
    ) -> None:
        """Add the parts of one message, which are stored together or not at all."""
        if self._group_bytes >= GROUP_BYTES:
            self.commit()
        if len(values) == 1 and mark is None and is_marker(values[0]):
            self._lossy.add(owner.session)
        mark = None if owner.session in self._lossy else mark
        self._group += (Outgoing(owner, owner.record(value, direction), role, thread, mark) for value in values)
        self._group_bytes += sum(map(len, values))

    def commit(self) -> None:
        if not self._group:
            return
        group, self._group, self._group_bytes = self._group, [], 0
        try:
            self._store(group)
        except ItemfoldError as error:
            self._dropped += len(group)
            for each in group:
                self._begin_gap(each.owner, each.thread, error)

    def write(self, owner: Owner, value: bytes, role: Role) -> None:
        """Store a harness's message now. Raises ItemfoldError if it cannot."""
        self.commit()
        self._store([Outgoing(owner, owner.record(value, "client"), role)])

    def end_gaps(self) -> None:
        if self._gaps:
            log.error("dropped %d events that could not be stored", self._dropped)
            self._gaps, self._dropped = set(), 0

    def _store(self, group: list[Outgoing]) -> None:
        try:
            if self._sink.is_full():
                raise ItemfoldError("the spool is full")
            self._append(group)
        except (OSError, sqlite3.Error) as error:
            raise ItemfoldError(f"cannot store the message: {error}") from None
        self.end_gaps()

    def _append(self, group: list[Outgoing]) -> None:
        now = time.time_ns() // 1_000_000
        for each in group:
            record, session = each.record, each.owner.session
            record.timestamp_ms, record.connection, record.sequence = now, self._connection, self._sequences[session]
            self._sequences[session] += 1
        self._sink.append(group)

    def _begin_gap(self, owner: Owner, thread: str | None, error: ItemfoldError) -> None:
        """Store a marker, which may pass the spool's bound. On a full disk the sink finds another way."""
        if (owner, thread) in self._gaps:
            return
        log.error("DROPPING EVENTS of session %r, whose history will be incomplete: %s", owner.session, error)
        self._gaps.add((owner, thread))
        self._lossy.add(owner.session)
        try:
            self._append([Outgoing(owner, owner.record(loss_marker(thread, "could not be stored")), "link")])
        except (OSError, sqlite3.Error):
            if owner.session:
                self._sink.note_loss(owner)
