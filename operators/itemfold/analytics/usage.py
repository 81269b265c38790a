"""Adds up tokens and dollars. Each response counts once, wherever and however often it came."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, tzinfo

from msgspec import Struct

from itemfold.analytics.batch import erased_key, response_key
from itemfold.analytics.columns import TOKENS
from itemfold.analytics.warehouse import Warehouse
from itemfold.pricing.prices import Prices, priced_as
from itemfold.pricing.total import Total
from itemfold.wire.events import ResponseCompleted, ResponseMetered, SessionEvent, SessionLabelled, Usage

GROUPINGS = ("day", "month", "model", "session", "label")
Group = tuple[str | None, ...]


class UsageRecord(Struct, gc=False):
    key: str
    session: str | None
    time_ms: int | None
    model: str | None
    tier: str | None
    labels: dict[str, str]
    usage: Usage


def usage_in_events(events: Iterable[SessionEvent]) -> list[UsageRecord]:
    """Collect the usage of each response.

    A session's labels hold for all of its responses, also those that came before them.
    """
    found, labels = [], dict[str, dict[str, str]]()
    for event in events:
        if isinstance(event, SessionLabelled | ResponseCompleted):
            (own := labels.setdefault(event.epoch, {})).update(event.labels)
        if isinstance(event, ResponseCompleted) and event.usage:
            key = response_key(event)
            found.append(
                UsageRecord(key, event.session, event.time_ms, event.model, event.service_tier, own, event.usage)
            )
        elif isinstance(event, ResponseMetered):
            about = event.key, event.session, event.time_ms, event.model, event.service_tier
            found.append(UsageRecord(*about, event.labels, event.usage))
    return found


def usage_in_tables(warehouse: Warehouse) -> Iterator[UsageRecord]:
    for row in warehouse.tables["responses"].rows():
        if row["total_tokens"] is not None:
            about = (row[name] for name in ("key", "session", "time", "model", "service_tier", "labels"))
            yield UsageRecord(*about, Usage(**{name: row[name] or 0 for name in TOKENS}))  # type: ignore[call-arg]


def add_up(
    records: Iterable[UsageRecord],
    by: Sequence[str],
    prices: Prices,
    zone: tzinfo | None,
    days: tuple[date, date] | None,
) -> tuple[dict[Group, Total], Total]:
    """Return each group's total, in order, and the whole. With no zone, days are the machine's."""
    totals, whole, seen = defaultdict[Group, Total](Total), Total(), set[str]()
    for record in records:
        key, when = erased_key(record.key) if record.session else record.key, _moment(record.time_ms, zone)
        if key in seen or (days and not (when and days[0] <= when.date() <= days[1])):
            continue
        seen.add(key)
        dollars = prices.cost(record.model, record.tier, record.usage, when and when.astimezone(UTC))
        unpriced = [priced_as(record.model, record.tier)] if dollars is None else []
        totals[tuple([_value(record, when, name) for name in by])].add(1, record.usage, dollars, unpriced)
    for total in totals.values():
        whole.add(total.responses, total.usage, total.dollars, total.unpriced)
    return dict(sorted(totals.items(), key=lambda pair: [(value is None, value) for value in pair[0]])), whole


def _moment(time_ms: int | None, zone: tzinfo | None) -> datetime | None:
    with suppress(ValueError, OverflowError):
        return None if time_ms is None else datetime.fromtimestamp(time_ms / 1000, UTC).astimezone(zone)
    return None


def _value(record: UsageRecord, when: datetime | None, name: str) -> str | None:
    match name:
        case "day" | "month":
            return when.date().isoformat()[: 10 if name == "day" else 7] if when else None
        case "model":
            return record.model
        case "session":
            return record.session
        case "label":
            return " ".join(map("=".join, sorted(record.labels.items()))) or None
    return record.labels.get(name.removeprefix("label:"))
