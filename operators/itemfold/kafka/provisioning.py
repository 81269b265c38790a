"""Creating a deployment's topics, also on a cluster that allows less than itemfold would ask for."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from itemfold.errors import ItemfoldError
from itemfold.kafka.client.admin import Admin, open_admin, retry_transient
from itemfold.kafka.connection import Connection
from itemfold.kafka.topics import ALL_TOPICS, MESSAGE_HEADROOM, STATE, MissingTopics, inspect_topics, topic_settings
from itemfold.observe.logs import log
from itemfold.wire.records import MAX_RECORD_BYTES

APPEAR_SECONDS = 5
TUNING = ("segment.bytes", "segment.ms", "delete.retention.ms")
"""The state topic works without these, so they are left out where the cluster refuses them."""
COMMON_CAPS = (20 * 1024 * 1024, 8 * 1024 * 1024, 2 * 1024 * 1024, 1024 * 1024, 1_000_000)
SMALL_HEADROOM = 64 * 1024

SettingOverride = tuple[str | None, str, str]
"""A topic, or None for all but the state topic; a setting; and its value, or nothing to leave it to the broker."""
Plan = dict[str, dict[str, str]]


async def create_topics(
    connection: Connection,
    partitions: int,
    replicas: int = -1,
    max_record_bytes: int = MAX_RECORD_BYTES,
    overrides: Sequence[SettingOverride] = (),
) -> list[str]:
    """Create the topics that are missing and return their names. Existing ones are checked, never changed."""
    async with open_admin(connection) as admin:
        existing = await retry_transient(lambda: admin.describe(map(connection.topic, ALL_TOPICS)))
        if other := min((topic for topic, info in existing.items() if info.partitions != partitions), default=None):
            raise ItemfoldError(
                f"asked for {partitions} partitions, but {other} has {existing[other].partitions}. "
                "Sessions cannot move between partitions: to change the count, use a new --prefix"
            )
        names = [name for name in ALL_TOPICS if connection.topic(name) not in existing]
        plan = {connection.topic(name): _settings(name, max_record_bytes, overrides) for name in names}

        async def refusal(plan: Plan, dry_run: bool = True) -> str | None:
            return await retry_transient(lambda: admin.create(plan, partitions, replicas, dry_run=dry_run))

        if plan:
            chosen = {key for topic, key, _ in overrides if topic == STATE}
            plan = await _allowed_plan(plan, refusal, connection.topic(STATE), set(TUNING) - chosen)
            if refused := await refusal(plan, dry_run=False):
                raise ItemfoldError(f"cannot create {refused}")
        await retry_transient(lambda: _inspect_new_topics(admin, connection))
    return list(plan)


def _settings(name: str, max_record_bytes: int, overrides: Sequence[SettingOverride]) -> dict[str, str]:
    settings = topic_settings(name, max_record_bytes)
    for topic, key, value in sorted(overrides, key=lambda override: override[0] is not None):
        if topic == name or (topic is None and (name != STATE or key in ("max.message.bytes", "min.insync.replicas"))):
            settings[key] = value
    return {key: value for key, value in settings.items() if value}


async def _allowed_plan(
    plan: Plan, refusal: Callable[[Plan], Awaitable[str | None]], state: str, optional: set[str]
) -> Plan:
    """Return a plan that the cluster accepts. It asks by dry runs, so that nothing is half made."""
    if not (refused := await refusal(plan)):
        return plan
    plain = {
        topic: {k: v for k, v in own.items() if topic != state or k not in optional} for topic, own in plan.items()
    }
    if not await refusal(plain):
        log.warning("the cluster refuses to tune the state topic, so it has the cluster's own settings")
        return plain
    for cap in COMMON_CAPS:
        if not await refusal({topic: own | {"max.message.bytes": str(cap)} for topic, own in plain.items()}):
            raise ItemfoldError(f"this cluster takes records of up to {cap:,} bytes. Pass {_flags_for(cap)}")
    raise ItemfoldError(f"cannot create {refused}. To leave a setting to the cluster, pass --topic-config NAME=")


def _flags_for(cap: int) -> str:
    is_small = cap < 4 * MESSAGE_HEADROOM
    limit = f"--max-record-bytes {cap - (SMALL_HEADROOM if is_small else MESSAGE_HEADROOM)}"
    here = f"{limit} --topic-config max.message.bytes={cap}" if is_small else limit
    return f"{here}, and give run, tap and publish {limit} too"


async def _inspect_new_topics(admin: Admin, connection: Connection) -> None:
    """Check the topics once they show. Each question may go to another broker, which may not know of them yet."""
    deadline = time.monotonic() + APPEAR_SECONDS
    while time.monotonic() < deadline:
        with suppress(MissingTopics):
            await inspect_topics(admin, connection)
            return
        await asyncio.sleep(0.05)
    await inspect_topics(admin, connection)
