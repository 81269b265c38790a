"""Lists the sessions, newest first, a page at a time."""

import re
import sqlite3
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable, Iterator
from datetime import datetime, tzinfo
from typing import Annotated, NamedTuple

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from itemfold.cache.archive.summaries import cold_summary
from itemfold.cache.history import CacheReason, Histories, HistoryVerdict, Reason, verdict_of
from itemfold.cache.lag import Loading
from itemfold.cache.repairs import RULES, repair
from itemfold.cache.scope import (
    Epoch,
    Scope,
    conversation_of,
    diverted_from,
    labels_of,
    sessions_asking_for,
    version_of,
)
from itemfold.cache.search.finding import Hit, Search
from itemfold.cache.totals import echoes_of, spending_of
from itemfold.cache.transcript.heading import heading_of
from itemfold.cache.transcript.model import Spending
from itemfold.pricing.prices import LIST_PRICES, Prices
from itemfold.wire.events import MAIN

DEFAULT_LIMIT, MAX_LIMIT = 50, 500
PAGE_SECONDS = 2
"""A verdict takes a pass over the history. After this long a page ends short, and has a `next`."""
_MOST_REMEMBERED = 100_000

PageCursor = tuple[Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)], str]
VerdictDetails = tuple[HistoryVerdict | None, list[Reason], int]


class Summary(Struct):
    """One conversation in the list.

    - `session`, `labels`: The session's id and labels.
    - `last_activity_ms`: When the session was last active, in milliseconds since 1970.
    - `verdict`, `reasons`: Those of the history of `main`. The verdict is null before there is a history. The list
      fetches no blobs, so only the history itself shows that one is missing.
    - `items`: How many items `main` has.
    - `tokens`: The tokens that the session has used.
    - `echoes`, `saved_bytes`: How many echoes were dropped up to the end of the latest turn, and their size.
    - `first_prompt`: The start of the first request.
    - `requested_id`: The id that the session asked for, if it is kept apart because another owner had that id.
    - `closed`: The reason why the session closed, unless it has gone on since.
    - `epochs`: The conversation's epochs, oldest first, each with its session's id.
    - `title`: The thread's name, or else its first request.
    - `folder`: The working folder in which the session began.
    - `has_usage`: False if no usage was recorded.
    - `dollars`, `unpriced`: The cost, and the models that it leaves out because they have no price.
    - `hits`: In a search, up to three items with the most words of the query. It is empty if only an id, a label or a
      part of the title matched.
    """

    session: str
    last_activity_ms: int | None
    labels: dict[str, str]
    verdict: HistoryVerdict | None
    reasons: list[Reason]
    items: int
    tokens: int
    echoes: int
    saved_bytes: int
    first_prompt: str
    requested_id: str | None = None
    closed: str | None = None
    epochs: dict[str, str] = {}
    title: str = ""
    folder: str | None = None
    has_usage: bool = False
    dollars: float | None = None
    unpriced: list[str] = []
    hits: list[Hit] | UnsetType = UNSET


class Page(Struct):
    """A page of sessions.

    - `sessions`: The sessions, newest first.
    - `next`: Pass it as `after` until it is null. A page can be short although more follow.
    - `loading`: Present while `itemfold inspect` is still reading its files.
    - `indexing`: How many sessions a search may have missed, because they are still to be indexed.
    """

    sessions: list[Summary]
    next: str | None
    loading: Loading | UnsetType = UNSET
    indexing: int | UnsetType = UNSET


class Filter(Struct, kw_only=True):
    session: str | None = None
    requested_id: str | None = None
    labels: dict[str, str] = {}
    verdict: str | None = None
    since_ms: int | None = None
    until_ms: int | None = None
    after: PageCursor = (2**63 - 1, "")
    limit: int = DEFAULT_LIMIT


class _Row(NamedTuple):
    """Columns of `epochs`."""

    id: int
    session: str
    conversation: str
    last_ms: int


def parse_time(text: str, zone: tzinfo | None) -> int:
    """Read a time in ISO 8601 or in milliseconds since 1970, or raise ValueError. With no zone at all, it is local."""
    if re.fullmatch("[0-9]{1,18}", text):
        return int(text)
    # In a URL, the plus sign of an offset reads as a space unless it was encoded.
    moment = datetime.fromisoformat(re.sub(r"(:[0-9.]+) ([0-9]{2}:?[0-9]{2})$", r"\1+\2", text))
    return max(0, round((moment if moment.tzinfo else moment.replace(tzinfo=zone)).timestamp() * 1000))


def decode_cursor(after: str) -> PageCursor:
    """Decode a page's `next`, or raise ValueError."""
    cursor: PageCursor = msgspec.json.decode(urlsafe_b64decode(after), type=PageCursor)
    return cursor


class Listing:
    """Lists sessions, and remembers each verdict and cost until its session changes."""

    def __init__(self, prices: Prices = LIST_PRICES) -> None:
        self._prices = prices
        self._verdicts: dict[int, tuple[object, VerdictDetails, Spending | None]] = {}

    def page(
        self,
        database: sqlite3.Connection,
        scope: Scope,
        wanted: Filter,
        is_behind: Callable[[str], bool],
        is_withheld: Callable[[str], bool] = lambda _: False,
        search: Search | None = None,
    ) -> Page:
        """Return a page of the sessions that pass a filter and, if there is one, a search."""
        page, cursor, deadline = Page([], None), None, time.monotonic() + PAGE_SECONDS
        if search:
            page.indexing = search.count_pending(database, scope) or UNSET
        for place, row in _rows(database, scope, wanted, search):
            if is_withheld(row.session):
                continue
            if cursor and (len(page.sessions) == wanted.limit or time.monotonic() > deadline):
                page.next = urlsafe_b64encode(msgspec.json.encode(cursor)).decode()
                break
            cursor, epochs = place, conversation_of(database, row.id, scope)
            if (hits := search.hits(database, row.conversation, epochs) if search else UNSET) is not None:
                summary = self._summary(database, scope, row, epochs, is_behind(row.session))
                summary.hits = hits
                if wanted.verdict in (None, summary.verdict):
                    page.sessions.append(summary)
        return page

    def summary_of(self, database: sqlite3.Connection, epoch: int, scope: Scope) -> Summary:
        """Summarize a conversation as it is listed under this row of `epochs`."""
        row = database.execute(f"SELECT {', '.join(_Row._fields)} FROM epochs WHERE id = ?", (epoch,)).fetchone()
        return self._summary(database, scope, _Row._make(row), conversation_of(database, epoch, scope), False)

    def _summary(
        self, database: sqlite3.Connection, scope: Scope, row: _Row, epochs: list[Epoch], is_behind: bool
    ) -> Summary:
        if cold := cold_summary(database, row.session, row.id, scope):
            return _as_of_now(database, row, epochs, cold[0], is_behind=is_behind or cold[1])
        details, spending = self._judged(database, scope, row, epochs, ["cache_behind"] if is_behind else [])
        labels, (prompt, title, folder) = labels_of(database, row.id), heading_of(database, epochs)
        totals = spending.usage.total_tokens if spending else 0, *echoes_of(database, epochs)
        summary = Summary(row.session, row.last_ms or None, labels, *details, *totals, prompt)
        summary.requested_id, summary.closed = diverted_from(row.session), epochs[-1].closed
        summary.epochs, summary.title, summary.folder = {each.name: each.session for each in epochs}, title, folder
        if spending:
            summary.has_usage, summary.dollars, summary.unpriced = True, spending.dollars, spending.unpriced
        return summary

    def _judged(
        self, database: sqlite3.Connection, scope: Scope, row: _Row, epochs: list[Epoch], reasons: list[CacheReason]
    ) -> tuple[VerdictDetails, Spending | None]:
        histories = Histories(database, scope=scope._replace(epoch=epochs[-1].name))
        if not histories.knows(row.session):
            return (None, [], 0), None
        version = row, version_of(database, epochs), scope.labels, reasons
        if (known := self._verdicts.get(row.id)) is None or known[0] != version:
            if len(self._verdicts) > _MOST_REMEMBERED:
                self._verdicts.clear()
            if spending := spending_of(database, epochs, self._prices):
                spending.turns = []
            skeleton, incomplete = histories.skeleton(row.session, MAIN, reasons)
            count = len(skeleton)
            known = self._verdicts[row.id] = version, (*verdict_of(incomplete, repair(skeleton)), count), spending
        return known[1:]


def _as_of_now(
    database: sqlite3.Connection, row: _Row, epochs: list[Epoch], stored: bytes, *, is_behind: bool
) -> Summary:
    """Decode a cold session's summary, and add what has come up since it was stored."""
    blank = Summary(row.session, None, {}, None, [], 0, 0, 0, 0, "", diverted_from(row.session))
    summary = msgspec.json.decode(stored, type=Summary) if stored else blank
    summary.last_activity_ms, summary.labels = row.last_ms or None, labels_of(database, row.id)
    summary.epochs = {each.name: each.session for each in epochs}
    # The doubt of an earlier epoch may have been ended by a later one, which only the stored reasons show.
    doubted = epochs if "events_lost" in summary.reasons else [e for e in epochs if e is epochs[-1] or not e.closed]
    doubts: dict[Reason, bool] = {"cache_behind": is_behind, "events_lost": any(each.in_doubt for each in doubted)}
    if summary.verdict:
        incomplete = {*summary.reasons}.difference(RULES, doubts) | {reason for reason in doubts if doubts[reason]}
        summary.verdict, summary.reasons = verdict_of(incomplete, [rule for rule in RULES if rule in summary.reasons])
    return summary


def _rows(
    database: sqlite3.Connection, scope: Scope, wanted: Filter, search: Search | None
) -> Iterator[tuple[PageCursor, _Row]]:
    """Yield the latest epoch of each conversation that may be wanted, newest first, with its place in the list."""
    in_scope, values = scope.latest(database, wanted.labels)
    query = f"SELECT {', '.join(_Row._fields)} FROM epochs WHERE {in_scope} AND "
    after = wanted.after if wanted.until_ms is None else min(wanted.after, (wanted.until_ms, ""))
    # 0 is no time at all, which is in no range.
    since_ms = 0 if wanted.since_ms is None and wanted.until_ms is None else max(wanted.since_ms or 0, 1)
    if wanted.requested_id is not None:
        query += "session IN (SELECT value FROM json_each(?)) AND "
        values.append(msgspec.json.encode(sessions_asking_for(database, wanted.requested_id)).decode())
    if search and wanted.session is None and scope.session is None:
        with_labels = Scope(labels={**wanted.labels, **scope.labels})
        for last_ms, session, conversation in search.candidates(database, with_labels, after, since_ms):
            for row in map(_Row._make, database.execute(query + "conversation = ?", (*values, conversation))):
                if row.last_ms >= since_ms and (wanted.until_ms is None or row.last_ms < wanted.until_ms):
                    yield (last_ms, session), row
    else:
        is_wanted, given = ("1", []) if wanted.session is None else ("session = ?", [wanted.session])
        query += f"{is_wanted} AND (last_ms, session) < (?, ?) AND last_ms >= ? ORDER BY last_ms DESC, session DESC"
        for row in map(_Row._make, database.execute(query, (*values, *given, *after, since_ms))):
            yield (row.last_ms, row.session), row
