"""Adds up tokens and dollars. Each response counts once, wherever and however often it came."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, date, datetime, tzinfo
from decimal import Decimal
from operator import itemgetter

from msgspec import Struct

from itemfold.analytics.batch import erased_key, response_key
from itemfold.analytics.dollars import usage_of
from itemfold.analytics.headings import Headings
from itemfold.analytics.warehouse import Warehouse
from itemfold.pricing.prices import Prices, moment_of, priced_as
from itemfold.pricing.total import Total
from itemfold.wire.events import ResponseCompleted, ResponseMetered, SessionEvent, SessionLabelled, Usage

GROUPINGS = ("day", "month", "model", "project", "session", "label")
Group = tuple[str | None, ...]


class UsageRecord(Struct, gc=False):
    key: str
    session: str | None
    time_ms: int | None
    model: str | None
    tier: str | None
    labels: dict[str, str]
    usage: Usage
    dollars: Decimal | None = None
    """The stored price, if it has one."""


def usage_in_events(events: Iterable[SessionEvent], headings: Headings | None = None) -> list[UsageRecord]:
    """Collect the usage of each response.

    A session's labels hold for all of its responses, also those that came before them.
    """
    found, labels = [], dict[str, dict[str, str]]()
    for event in events:
        if headings:
            headings.note(event)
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


def usage_in_tables(warehouse: Warehouse, headings: Headings | None, *, as_priced: bool) -> Iterator[UsageRecord]:
    """Return the stored responses, with `as_priced` at their stored dollars. `headings` is filled at once."""
    if headings:
        for row in sorted(warehouse.tables["sessions"].rows(), key=lambda row: row["last_activity"] or 0):
            headings.epoch(row["session"], row["epoch"]).update({k: v for k, v in row.items() if v is not None})
    about = itemgetter("key", "session", "time", "model", "service_tier", "labels")
    return (
        UsageRecord(*about(row), usage, row["dollars"] if as_priced else None)  # type: ignore[call-arg]
        for row in warehouse.tables["responses"].rows()
        if (usage := usage_of(row))
    )


def add_up(
    records: Iterable[UsageRecord],
    by: Sequence[str],
    prices: Prices,
    zone: tzinfo | None,
    days: tuple[date, date] | None,
    headings: Headings,
) -> tuple[dict[Group, Total], Total]:
    """Return each group's total, in order, and the whole. With no zone, days are the machine's."""
    totals, whole, seen = defaultdict[Group, Total](Total), Total(), set[str]()
    for record in records:
        key, when = erased_key(record.key) if record.session else record.key, moment_of(record.time_ms, zone)
        if key in seen or (days and not (when and days[0] <= when.date() <= days[1])):
            continue
        seen.add(key)
        if (dollars := record.dollars) is None:
            dollars = prices.cost(record.model, record.tier, record.usage, when and when.astimezone(UTC))
        unpriced = [priced_as(record.model, record.tier)] if dollars is None else []
        totals[tuple([_value(record, when, name, headings) for name in by])].add(1, record.usage, dollars, unpriced)
    for total in totals.values():
        whole.add(total.responses, total.usage, total.dollars, total.unpriced)
    return dict(sorted(totals.items(), key=lambda pair: [(value is None, value) for value in pair[0]])), whole


def _value(record: UsageRecord, when: datetime | None, name: str, headings: Headings) -> str | None:
    match name:
        case "day" | "month":
            return when.date().isoformat()[: 10 if name == "day" else 7] if when else None
        case "model":
            return record.model
        case "session":
            return record.session
        case "project" | "title":
            return headings.of(record.session, record.labels)[name == "title"]
        case "label":
            return " ".join(map("=".join, sorted(record.labels.items()))) or None
    return record.labels.get(name.removeprefix("label:"))
