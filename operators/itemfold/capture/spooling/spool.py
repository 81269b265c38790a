"""One queue for each topic on the machine, which every tap and publisher appends to and any of them sends.

So a session's records reach Kafka in the order they were captured, whichever process captured them, and what a dead
process left is sent by the next. A process that is suspended while it has a lock holds nobody up for long: the
others append to a new file, and send under a new lock.
"""

import fcntl  # filelock would load asyncio as a tap starts.
import hashlib
import logging
import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from itertools import count
from pathlib import Path

from itemfold.capture.chains import Outgoing
from itemfold.capture.losses import Losses
from itemfold.capture.owners import Owner
from itemfold.capture.spooling.queue import Queue
from itemfold.capture.spooling.schema import is_busy
from itemfold.errors import ItemfoldError
from itemfold.kafka.connection import RAW, Connection
from itemfold.wire.records import Record
from itemfold.wire.session_ids import partition_hash

MAX_SPOOL_BYTES = 1024 * 1024 * 1024
MAX_BYTES_IN_MEMORY = 64 * 1024 * 1024
MAX_FILES = 64
STALLED_SECONDS = 2.0
OPEN_TURNS = "turns"
"""The folder, beside the queue, with a marker for each turn that is running."""

log = logging.getLogger("itemfold")


def spool_folder(connection: Connection, root: Path | None) -> Path:
    """Return where the records for this cluster and prefix wait. They can go nowhere else."""
    root = root or Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "itemfold/spool"
    servers = ",".join(sorted(server.strip() for server in connection.bootstrap_servers.split(",")))
    return root / f"{connection.topic(RAW)}-{hashlib.sha256(servers.encode()).hexdigest()[:16]}"


class Spool:
    """The files of one queue. It is safe for threads and processes, and an append survives the process."""

    def __init__(self, folder: Path, max_bytes: int = MAX_SPOOL_BYTES) -> None:
        self.folder, self.losses = folder, Losses(folder, "lost.")
        self._max_bytes = max_bytes
        self._opening = threading.RLock()
        self._queues: list[Queue | None] = []
        """Oldest first. None for one that a suspended process has kept this one from opening."""
        self._own: dict[Owner, tuple[Queue, int]] = {}
        """The position of each owner's latest record that was appended through this object."""
        self._partitions = 1
        self._waiting_since: dict[int, tuple[object, float]] = {}
        self._stalled_levels: dict[int, int] = {}
        self._next_tidying = time.monotonic() + 60
        self._next_scrub = self._timed_out_at = 0.0
        self.is_in_memory = False
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.newest()
        except (OSError, sqlite3.OperationalError) as error:
            log.error("cannot use the spool in %s, so events wait in memory: %s", folder, error)
            self._queues, self._max_bytes, self.is_in_memory = [Queue(None)], min(max_bytes, MAX_BYTES_IN_MEMORY), True
        except sqlite3.Error as error:
            raise ItemfoldError(
                f"cannot open the spool in {folder}: {error}. If it is damaged, move it aside"
            ) from None

    def _has_file(self, number: int) -> bool:
        """Return whether a later file has been begun. Every append and send asks, so it builds no Path."""
        return not self.is_in_memory and os.access(f"{self.folder}/spool-{number}.sqlite", os.F_OK)

    def _open(self, number: int) -> Queue | None:
        try:
            return Queue(self.folder / (f"spool-{number}.sqlite" if number else "spool.sqlite"))
        except sqlite3.OperationalError as error:
            if not is_busy(error) or number >= MAX_FILES:
                raise
            return None

    def newest(self, after: Queue | None = None) -> Queue:
        """Return the file that takes appends, which is a later one than `after`."""
        with self._opening:
            queues = self._queues
            while not queues or queues[-1] in (None, after) or self._has_file(len(queues)):
                queues.append(self._open(len(queues)))
            assert queues[-1] is not None
            return queues[-1]

    def _all(self) -> list[Queue]:
        self.newest()
        return [queue for queue in self._queues if queue]

    def is_full(self) -> bool:
        return sum(queue.size_bytes() for queue in self._queues if queue) >= self._max_bytes

    def append(self, batch: list[Outgoing]) -> None:
        """Append all of the records or none."""
        queue = self.newest()
        while True:
            try:
                queue.append(batch, [older for older in reversed(self._queues) if older and older is not queue])
                break
            except sqlite3.OperationalError as error:
                if not is_busy(error) or len(self._queues) >= MAX_FILES:
                    raise
                queue = self.newest(after=queue)
        with self._opening:
            self._own.update((each.owner, (queue, each.record.offset)) for each in batch)

    def count(self) -> int:
        return sum(queue.count() for queue in self._all())

    def has_unsent(self, owner: Owner) -> bool:
        """Return whether Kafka lacks something that was appended for the owner through this object."""
        own = self._own.get(owner)
        return own is not None and own[0].holds(owner.session, own[1])

    def unsent_owners(self) -> list[Owner]:
        with self._opening:
            self._own = {owner: own for owner, own in self._own.items() if self.has_unsent(owner)}
            return list(self._own)

    def note_timeout(self) -> None:
        """Tell every process on the spool that a wait for Kafka has been in vain, so that they need not wait too."""
        self._timed_out_at = time.time()
        with suppress(OSError):
            (self.folder / "timed-out").touch()

    def is_overdue(self, session: str) -> bool:
        """Return whether the session's partition still has a record from before the latest such wait ended."""
        with suppress(OSError):
            self._timed_out_at = max(self._timed_out_at, (self.folder / "timed-out").stat().st_mtime)
        oldest = self._oldest(partition_hash(session)) if self._timed_out_at else None
        return oldest is not None and oldest[1] / 1000 < self._timed_out_at

    def _oldest(self, key_hash: int) -> tuple[int, int] | None:
        return next(filter(None, (queue.oldest(key_hash) for queue in self._all())), None)

    def use_partitions(self, partitions: int) -> None:
        """Say how many partitions the topic has. Until then, all records count as those of partition 0."""
        self._partitions = partitions

    def _indexed(self) -> list[Queue]:
        for queue in (queues := self._all()):
            queue.index_by_partition(self._partitions)
        return queues

    def waiting_partitions(self) -> set[int]:
        return {partition for queue in self._indexed() for partition in queue.waiting_partitions()}

    def head(self, partition: int, enough_bytes: int) -> tuple[Queue, list[Record]] | None:
        """Return a partition's oldest records, and the file that they are in."""
        for queue in self._indexed():
            if records := queue.head(partition, enough_bytes):
                return queue, records
        return None

    @contextmanager
    def sending(self, partition: int) -> Iterator[bool]:
        """Try to lock a partition for sending, and yield whether that worked. It only saves sending records twice."""
        if self.is_in_memory:
            yield True
            return
        for level in count():  # When the holder of one lock stalls, the others go on to the next.
            with FileIO(f"{self.folder}/sending-{partition}.{level}.lock", "a") as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    if self._has_stalled(partition, level):
                        continue
                    yield False
                    return
                self._stalled_levels[partition] = level
                yield True
                return

    def _has_stalled(self, partition: int, level: int) -> bool:
        """Return whether the holder of this lock has sent nothing for a while."""
        if level < self._stalled_levels.get(partition, 0):
            return True
        oldest, now = self._oldest(partition), time.monotonic()
        state = level, oldest
        if not oldest or state != self._waiting_since.get(partition, (None,))[0]:
            self._waiting_since[partition] = state, now
        if has_stalled := now - self._waiting_since[partition][1] > STALLED_SECONDS:
            self._stalled_levels[partition] = level + 1
        return has_stalled

    def scrub(self) -> None:
        """Clear delivered text from the files, at most once a second."""
        if time.monotonic() >= self._next_scrub:
            self._next_scrub = time.monotonic() + 1
            for queue in filter(None, self._queues):
                with suppress(OSError, sqlite3.OperationalError):
                    queue.empty_log()

    def tidy(self) -> None:
        """Retry what was locked and forget what is old, at most once a minute."""
        if time.monotonic() < self._next_tidying:
            return
        self._next_tidying = time.monotonic() + 60
        self.unsent_owners()
        for number, queue in enumerate(self._queues):
            with suppress(sqlite3.OperationalError):
                self._queues[number] = opened = queue or self._open(number)
                if opened:
                    opened.tidy()

    def close(self) -> None:
        for queue in filter(None, self._queues):
            queue.close()
