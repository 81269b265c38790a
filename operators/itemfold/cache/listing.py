"""Lists the sessions, newest first, a page at a time."""

import sqlite3
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable
from typing import Annotated

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from itemfold.cache.history import CacheReason, Histories, HistoryVerdict, Reason
from itemfold.cache.lag import Loading
from itemfold.cache.scope import Scope, conversation_of, diverted_from, labels_of
from itemfold.cache.totals import totals_of
from itemfold.cache.transcript.building import first_prompt

DEFAULT_LIMIT, MAX_LIMIT = 50, 500
PAGE_SECONDS = 2
"""A verdict takes a pass over the history. After this long a page ends short, and has a `next`."""
PREVIEW_CHARACTERS = 160
_MOST_REMEMBERED = 100_000

PageCursor = tuple[Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)], str]
VerdictDetails = tuple[HistoryVerdict | None, list[Reason], int]


class Summary(Struct):
    """A session. The verdict and the items are those of `main`, and the verdict is null before it has a history.

    `requested_id` is set where the session was kept apart, because another owner had that id. `closed` is the reason,
    unless it has gone on since. `epochs` has those of the conversation, oldest first, each with its session's id.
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


class Page(Struct):
    """A page of sessions. While `next` is set, pass it as `after`, even if this page is short."""

    sessions: list[Summary]
    next: str | None
    loading: Loading | UnsetType = UNSET


class Filter(Struct, kw_only=True):
    session: str | None = None
    labels: dict[str, str] = {}
    verdict: str | None = None
    search: str = ""
    after: PageCursor = (2**63 - 1, "")
    limit: int = DEFAULT_LIMIT


def decode_cursor(after: str) -> PageCursor:
    """Decode a page's `next`, or raise ValueError."""
    cursor: PageCursor = msgspec.json.decode(urlsafe_b64decode(after), type=PageCursor)
    return cursor


class Listing:
    """Lists sessions, and remembers each verdict until its session changes."""

    def __init__(self) -> None:
        self._verdicts: dict[int, tuple[object, VerdictDetails]] = {}

    def page(
        self,
        database: sqlite3.Connection,
        scope: Scope,
        wanted: Filter,
        is_behind: Callable[[str], bool],
        is_withheld: Callable[[str], bool] = lambda _: False,
    ) -> Page:
        in_scope, own = scope.latest(wanted.labels)
        is_wanted, given = ("1", []) if wanted.session is None else ("session = ?", [wanted.session])
        rows = database.execute(
            "SELECT id, session, last_ms, next_items_seq, next_identities_seq, in_doubt"
            f" FROM epochs WHERE (last_ms, session) < (?, ?) AND {in_scope} AND {is_wanted}"
            " ORDER BY last_ms DESC, session DESC",
            (*wanted.after, *own, *given),
        )
        found, cursor, deadline = list[Summary](), None, time.monotonic() + PAGE_SECONDS
        for epoch, session, last_ms, *version in rows:
            if is_withheld(session):
                continue
            if cursor and (len(found) == wanted.limit or time.monotonic() > deadline):
                return Page(found, urlsafe_b64encode(msgspec.json.encode(cursor)).decode())
            cursor, labels = (last_ms, session), labels_of(database, epoch)
            epochs = conversation_of(database, epoch, scope)
            prompt = next(filter(None, (first_prompt(database, each.id) for each in epochs)), "")[:PREVIEW_CHARACTERS]
            if not any(wanted.search.casefold() in text.casefold() for text in (session, prompt, *labels.values())):
                continue
            caller_reasons: list[CacheReason] = ["cache_behind"] if is_behind(session) else []
            histories = Histories(database, scope=scope._replace(epoch=epochs[-1].name))
            details = self._verdict(histories, epoch, session, caller_reasons, [version, epochs, scope.labels])
            if wanted.verdict in (None, details[0]):
                summary = Summary(session, last_ms or None, labels, *details, *totals_of(database, epochs), prompt)
                summary.requested_id, summary.closed = diverted_from(session), epochs[-1].closed
                summary.epochs = {each.name: each.session for each in epochs}
                found.append(summary)
        return Page(found, None)

    def _verdict(
        self, histories: Histories, epoch: int, session: str, caller_reasons: list[CacheReason], version: list[object]
    ) -> VerdictDetails:
        if not histories.knows(session):
            return None, [], 0
        if (known := self._verdicts.get(epoch)) is None or known[0] != (version, caller_reasons):
            if len(self._verdicts) > _MOST_REMEMBERED:
                self._verdicts.clear()
            known = self._verdicts[epoch] = (version, caller_reasons), histories.verdict(session, caller_reasons)
        return known[1]
