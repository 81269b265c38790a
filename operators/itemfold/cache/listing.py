"""The sessions, newest first, a page at a time."""

import sqlite3
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from itemfold.cache.history import CacheReason, Histories, Judgement, Reason
from itemfold.cache.scope import IS_SHOWN, Scope, diverted_from, labels_of
from itemfold.cache.transcript.building import first_prompt

DEFAULT_LIMIT, MAX_LIMIT = 50, 500
PAGE_SECONDS = 2
"""A verdict takes a pass over the history. After this long a page ends short, and has a `next`."""
PREVIEW_CHARACTERS = 160
_MOST_REMEMBERED = 100_000

Place = tuple[Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)], str]
Judged = tuple[Judgement | None, list[Reason], int]


class Summary(Struct):
    """A session. The verdict and the items are those of `main`, and the verdict is null before it has a history.

    `requested_id` is set where the session was kept apart, because another owner had that id.
    """

    session: str
    last_activity_ms: int | None
    labels: dict[str, str]
    verdict: Judgement | None
    reasons: list[Reason]
    items: int
    tokens: int
    echoes: int
    saved_bytes: int
    first_prompt: str
    requested_id: str | None = None


class Page(Struct):
    """While `next` is set, pass it as `after`, even if this page is short."""

    sessions: list[Summary]
    next: str | None


class Filter(Struct, kw_only=True):
    session: str | None = None
    labels: dict[str, str] = {}
    verdict: str | None = None
    search: str = ""
    after: Place = (2**63 - 1, "")
    limit: int = DEFAULT_LIMIT


def place_of(after: str) -> Place:
    """Raises ValueError."""
    place: Place = msgspec.json.decode(urlsafe_b64decode(after), type=Place)
    return place


class Listing:
    """It remembers each verdict until its session changes."""

    def __init__(self) -> None:
        self._judged: dict[int, tuple[object, Judged]] = {}

    def page(
        self,
        database: sqlite3.Connection,
        scope: Scope,
        wanted: Filter,
        is_behind: Callable[[str], bool],
        is_withheld: Callable[[str], bool] = lambda _: False,
    ) -> Page:
        (in_scope, own), (is_wanted, given) = scope.condition(), Scope(wanted.session, wanted.labels).condition()
        rows = database.execute(
            "SELECT id, session, last_ms, tokens, echoes, saved_bytes,"
            " name, next_items_seq, next_identities_seq, in_doubt"
            f" FROM epochs WHERE (last_ms, session) < (?, ?) AND {in_scope} AND {is_wanted} AND {IS_SHOWN}"
            " ORDER BY last_ms DESC, session DESC",
            (*wanted.after, *own, *given),
        )
        found, place, deadline = list[Summary](), None, time.monotonic() + PAGE_SECONDS
        for epoch, session, last_ms, tokens, echoes, saved_bytes, *version in rows:
            if is_withheld(session):
                continue
            if place and (len(found) == wanted.limit or time.monotonic() > deadline):
                return Page(found, urlsafe_b64encode(msgspec.json.encode(place)).decode())
            place, labels = (last_ms, session), labels_of(database, epoch)
            prompt = first_prompt(database, epoch)[:PREVIEW_CHARACTERS]
            if not any(wanted.search.casefold() in text.casefold() for text in (session, prompt, *labels.values())):
                continue
            doubts: list[CacheReason] = ["cache_behind"] if is_behind(session) else []
            judged = self._judge(Histories(database), epoch, session, doubts, version)
            if wanted.verdict in (None, judged[0]):
                totals = tokens, echoes, saved_bytes
                found.append(
                    Summary(session, last_ms or None, labels, *judged, *totals, prompt, diverted_from(session))
                )
        return Page(found, None)

    def _judge(
        self, histories: Histories, epoch: int, session: str, doubts: list[CacheReason], version: list[object]
    ) -> Judged:
        if not histories.knows(session):
            return None, [], 0
        if (known := self._judged.get(epoch)) is None or known[0] != (version, doubts):
            if len(self._judged) > _MOST_REMEMBERED:
                self._judged.clear()
            known = self._judged[epoch] = (version, doubts), histories.judge(session, doubts)
        return known[1]
