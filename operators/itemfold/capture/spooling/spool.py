"""One queue for each topic on the machine, which every tap and publisher appends to and any of them sends.

So a session's records reach Kafka in the order they were captured, whichever process captured them, and what a dead
process left is sent by the next. One that is suspended with a lock holds nobody up for long: the others go on in a
new file, and send past it.
"""

import fcntl
import hashlib
import logging
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from itemfold.capture.chains import Role
from itemfold.capture.losses import Losses
from itemfold.capture.owners import Owner
from itemfold.capture.spooling.queue import Queue, is_busy
from itemfold.errors import ItemfoldError
from itemfold.kafka.connection import Connection
from itemfold.kafka.topics import RAW
from itemfold.wire.records import Record

MAX_SPOOL_BYTES = 1024 * 1024 * 1024
MAX_BYTES_IN_MEMORY = 64 * 1024 * 1024
MAX_FILES = 64
STALLED_SECONDS = 2.0
OPEN_TURNS = "turns"
"""The folder, beside the queue, with a note for each turn that is running."""

log = logging.getLogger("itemfold")


def spool_folder(connection: Connection, root: Path | None) -> Path:
    """Where the records for this cluster and prefix wait. They can never be sent anywhere else."""
    root = root or Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "itemfold/spool"
    servers = ",".join(sorted(server.strip() for server in connection.bootstrap_servers.split(",")))
    return root / f"{connection.topic(RAW)}-{hashlib.sha256(servers.encode()).hexdigest()[:16]}"


class Spool:
    """Safe for threads and processes. What `append` has returned from survives the death of the process."""

    def __init__(self, folder: Path, max_bytes: int = MAX_SPOOL_BYTES) -> None:
        self.folder, self.losses = folder, Losses(folder, "lost.")
        self._max_bytes = max_bytes
        self._opening = threading.RLock()
        self._queues: list[Queue | None] = []
        """Oldest first. None for one that a suspended process has kept this one from opening."""
        self._own: dict[Owner, tuple[Queue, Record]] = {}
        self._sent: dict[tuple[str | None, int | None], tuple[Queue, Record]] = {}
        """Those that Kafka has, and that could not be removed yet."""
        self._waiting_since: tuple[object, float] = None, 0.0
        self._stalled_levels = 0
        self._next_tidying = time.monotonic() + 60
        self._next_scrub = 0.0
        self.is_in_memory = False
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._newest()
        except (OSError, sqlite3.OperationalError) as error:
            log.error("cannot use the spool in %s, so events wait in memory: %s", folder, error)
            self._queues, self._max_bytes, self.is_in_memory = [Queue(None)], min(max_bytes, MAX_BYTES_IN_MEMORY), True
        except sqlite3.Error as error:
            raise ItemfoldError(
                f"cannot open the spool in {folder}: {error}. If it is damaged, move it aside"
            ) from None

    def _file(self, number: int) -> Path:
        return self.folder / (f"spool-{number}.sqlite" if number else "spool.sqlite")

    def _open(self, number: int) -> Queue | None:
        try:
            return Queue(self._file(number))
        except sqlite3.OperationalError as error:
            if not is_busy(error) or number >= MAX_FILES:
                raise
            return None

    def _newest(self, after: Queue | None = None) -> Queue:
        with self._opening:
            queues = self._queues
            while (
                not queues
                or queues[-1] in (None, after)
                or (not self.is_in_memory and self._file(len(queues)).exists())
            ):
                queues.append(self._open(len(queues)))
            assert queues[-1] is not None
            return queues[-1]

    def _all(self) -> list[Queue]:
        self._newest()
        return [queue for queue in self._queues if queue]

    def is_full(self) -> bool:
        return sum(queue.size_bytes() for queue in self._queues if queue) >= self._max_bytes

    def append(self, records: list[Record], role: Role) -> None:
        """Append all of one session's records or none."""
        queue = self._newest()
        while True:
            try:
                queue.append(records, role, [older for older in reversed(self._queues) if older and older is not queue])
                break
            except sqlite3.OperationalError as error:
                if not is_busy(error) or len(self._queues) >= MAX_FILES:
                    raise
                queue = self._newest(after=queue)
        self._own[Owner.of_record(records[-1])] = queue, replace(records[-1], value=None)

    def count(self) -> int:
        return sum(queue.count() for queue in self._all()) - sum(
            queue.holds(r) for queue, r in list(self._sent.values())
        )

    def is_empty(self) -> bool:
        return self.head(1) is None

    def unsent_sessions(self) -> list[Owner]:
        """Those of which something that was appended through this object has not reached Kafka."""
        for owner, own in list(self._own.items()):
            if (self._was_sent(own[1]) or not own[0].holds(own[1])) and self._own.get(owner) is own:
                del self._own[owner]
        return list(self._own)

    def _was_sent(self, record: Record) -> bool:
        return (record.connection, record.sequence) in self._sent

    @contextmanager
    def sending(self) -> Iterator[bool]:
        """Try for the turn to send. Two senders would do no harm, but would send everything twice."""
        for level in count() if not self.is_in_memory else ():
            with (self.folder / (f"sending-{level}.lock" if level else "sending.lock")).open("a") as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    if self._has_stalled(level):
                        continue
                    yield False
                    return
                self._stalled_levels = level
                yield True
                return
        yield True

    def _has_stalled(self, level: int) -> bool:
        """Whether the holder of this lock has sent nothing for a while."""
        if level < self._stalled_levels:
            return True
        found = self.head(1)
        oldest, now = (level, found and (found[1][0].connection, found[1][0].sequence)), time.monotonic()
        if not found or oldest != self._waiting_since[0]:
            self._waiting_since = oldest, now
        if now - self._waiting_since[1] > STALLED_SECONDS:
            self._stalled_levels = level + 1
        return level < self._stalled_levels

    def head(
        self, enough_bytes: int, skips: Callable[[Record], bool] = lambda _: False
    ) -> tuple[Queue, list[Record]] | None:
        for queue in self._all():
            if records := queue.head(enough_bytes, lambda record: self._was_sent(record) or skips(record)):
                return queue, records
        return None

    def remove(self, queue: Queue, records: list[Record]) -> None:
        try:
            queue.remove(records)
        except sqlite3.OperationalError:  # Its lock is held, or the disk is full.
            self._sent |= {(r.connection, r.sequence): (queue, replace(r, value=None)) for r in records}

    def scrub(self) -> None:
        """Clear delivered text from the files, at most once a second."""
        if time.monotonic() >= self._next_scrub:
            self._next_scrub = time.monotonic() + 1
            for queue in filter(None, self._queues):
                with suppress(OSError, sqlite3.OperationalError):
                    queue.empty_log()

    def tidy(self) -> None:
        """Call this when there is nothing to send."""
        if time.monotonic() < self._next_tidying:
            return
        self._next_tidying = time.monotonic() + 60
        self.unsent_sessions()
        with suppress(sqlite3.OperationalError):
            for number in [number for number, queue in enumerate(self._queues) if queue is None]:
                self._queues[number] = self._open(number)
            for key, (queue, record) in list(self._sent.items()):
                queue.remove([record])
                del self._sent[key]
            self._newest().forget_old_chains()

    def close(self) -> None:
        for queue in filter(None, self._queues):
            queue.close()
