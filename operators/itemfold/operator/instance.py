"""One instance of the operator: it joins the group, and runs the partitions that it is given."""

import asyncio
import time
from collections import defaultdict
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from aiohttp import web
from filelock import FileLock, Timeout

from itemfold.errors import ItemfoldError
from itemfold.kafka.client.membership import Member, Membership, join_group
from itemfold.kafka.topics import RAW, TopicMetadata
from itemfold.observe.http import add_service_routes, serving
from itemfold.observe.logs import log
from itemfold.observe.metrics import OperatorMetrics
from itemfold.operator.cluster import Cluster, open_cluster
from itemfold.operator.config import OperatorConfig
from itemfold.operator.partition import Partition
from itemfold.state.store import LocalStore

STOP_SECONDS = 15


async def run_operator(config: OperatorConfig, stop: asyncio.Event) -> None:
    """Run until `stop` is set, then commit what has been folded. Raise ItemfoldError if a retry cannot help."""
    with _locked(config.state_dir):
        async with open_cluster(config) as cluster:
            checking, stopped = asyncio.create_task(cluster.snapshot()), asyncio.create_task(stop.wait())
            await asyncio.wait([checking, stopped], return_when=asyncio.FIRST_COMPLETED)
            checking.cancel()
            if stopped.cancel():
                await Operator(config, cluster, checking.result().metadata).run(stop)
    log.info("stopped")


def _locked(state_dir: Path) -> AbstractContextManager[object]:
    state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        return FileLock(state_dir / "operator.lock", fallback_to_soft=False).acquire(blocking=False)
    except Timeout:
        raise ItemfoldError(f"another operator is using {state_dir}. Give each its own --state-dir") from None


class Operator:
    def __init__(self, config: OperatorConfig, cluster: Cluster, metadata: TopicMetadata) -> None:
        self._config, self._cluster, self._metadata = config, cluster, metadata
        self._metrics = OperatorMetrics()
        self._membership: Membership | None = None
        self._owned: dict[int, Partition] = {}
        self._tasks: dict[Partition, asyncio.Task[None]] = {}
        """The tasks of the owned partitions, and of those that are still stopping."""
        self._partition_locks: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        """A partition can come back, even twice, before its last commit has ended and its store is free."""
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._stopping = False

    async def run(self, stop: asyncio.Event) -> None:
        config, app = self._config, web.Application()
        add_service_routes(app, self._metrics.registry, self._why_unhealthy, self._why_not_ready)
        member = Member(config.group_id, config.instance_id, config.session_timeout_ms, config.heartbeat_ms)
        joining = join_group(config.connection, member, config.connection.topic(RAW), self._assigned)
        async with serving(app, config.http_host, config.http_port), joining as membership:
            self._membership = membership
            polling, stopped = asyncio.create_task(membership.poll()), asyncio.create_task(stop.wait())
            polling.add_done_callback(self._note_failure)
            try:
                ends: list[asyncio.Future[Any]] = [stopped, self._failure]
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            finally:
                # Before leaving the group, so that the next owner does not fence the last commit.
                await self._stop_partitions()
                polling.cancel()
                stopped.cancel()
        if self._failure.done():
            self._failure.result()

    def _assigned(self, numbers: set[int]) -> None:
        if self._stopping:
            return
        log.info("assigned", partitions=sorted(numbers))
        self._metrics.rebalances.inc()
        for number in self._owned.keys() - numbers:
            self._revoke(number)
        for number in sorted(numbers - self._owned.keys()):
            self._assign(number)
        for partition in self._owned.values():
            partition.share_cache(self._config.cache_rows // len(numbers))
        self._delete_outdated_stores()

    def _assign(self, number: int) -> None:
        assert self._membership is not None
        partition = Partition(number, self._config, self._metrics, self._cluster, self._membership.settled)

        async def run_in_turn() -> None:
            async with self._partition_locks[number]:
                await partition.run()

        self._owned[number] = partition
        task = self._tasks[partition] = asyncio.create_task(run_in_turn())
        task.add_done_callback(self._note_failure)
        task.add_done_callback(lambda _: self._tasks.pop(partition))

    def _revoke(self, number: int) -> None:
        """Stop a partition.

        A partition that is folding commits first. One that is restoring or waiting has nothing to save.
        """
        partition = self._owned.pop(number)
        partition.stop()
        if partition.folder is None and partition in self._tasks:
            self._tasks[partition].cancel()

    async def _stop_partitions(self) -> None:
        self._stopping = True
        for number in list(self._owned):
            self._revoke(number)
        if tasks := list(self._tasks.values()):
            await asyncio.wait(tasks, timeout=STOP_SECONDS)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _note_failure(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()) and not self._failure.done():
            self._failure.set_exception(error)

    def _delete_outdated_stores(self) -> None:
        """Delete the stores of partitions that moved away, once they can no longer be brought up to date."""
        oldest = time.time() - self._metadata.tombstone_retention_ms / 1000
        in_use = {partition.number for partition in self._tasks}
        for path in map(self._config.store_path, set(range(self._metadata.partitions)) - in_use):
            with suppress(OSError):
                if path.stat().st_mtime < oldest:
                    LocalStore.delete(path)

    def _why_unhealthy(self) -> str | None:
        loops = {f"partition {number}": partition.alive_at for number, partition in self._owned.items()}
        if self._membership:
            loops["the group's poll loop"] = self._membership.alive_at
        stuck = [name for name, alive_at in loops.items() if time.monotonic() - alive_at > self._config.stuck_seconds]
        return f"stuck: {', '.join(stuck)}" if stuck else None

    def _why_not_ready(self) -> str | None:
        if self._stopping or self._membership is None or not self._membership.settled.is_set():
            return "stopping" if self._stopping else "waiting for an assignment"
        restoring = [str(number) for number, partition in sorted(self._owned.items()) if partition.folder is None]
        return f"restoring partitions {', '.join(restoring)}" if restoring else None
