"""Asks the stores beside Kafka what they have of a session, before an erasure and after."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple, Protocol

from itemfold.analytics.warehouse import Warehouse
from itemfold.blobs.store import Blobs
from itemfold.cache.http.client import CacheError, RemoteCache
from itemfold.cache.listing import MAX_LIMIT, Summary
from itemfold.wire.session_ids import requested_id

Epochs = dict[str, set[str]]
"""Session ids, each with the epochs that were found. The set is empty if the store does not know epochs."""


class Selection(NamedTuple):
    """Sessions by their ids, or by their labels. With both, it is one owner's part of those ids."""

    sessions: Collection[str]
    labels: Mapping[str, str]

    def has(self, session: str | None, labels: Mapping[str, str]) -> bool:
        is_named = session in self.sessions if self.sessions else bool(session)
        return is_named and self.labels.items() <= labels.items()


class Erased(NamedTuple):
    """What must be gone from every target."""

    wanted: Selection
    announced: Mapping[str, int]
    """The offset after the last announcement in each partition of `items`, by the export's name."""
    own_blobs: Mapping[str, set[str] | None]
    """For each session whose folder another owner still uses, the blobs that were its alone, or None if not known."""


class Target(Protocol):
    name: str

    def find(self, wanted: Selection) -> Epochs: ...

    def is_gone(self, erased: Erased) -> bool: ...


class Cache:
    def __init__(self, url: str, token: str | None) -> None:
        self._cache, self.name = RemoteCache(url, token), f"the cache at {url}, with its archive"

    def find(self, wanted: Selection) -> Epochs:
        self._cache.fetch("/readyz")  # One that is catching up may not have come to the session yet.
        found = Epochs()
        for summary in self._list(wanted):
            if wanted.sessions and set(wanted.sessions).isdisjoint(summary.epochs.values()):
                continue
            for epoch, session in summary.epochs.items():
                # A conversation that went on under a diverted id has a copy of its past there.
                if wanted.labels or session in wanted.sessions or session != requested_id(session):
                    found.setdefault(session, set()).add(epoch)
        return found

    def neighbours(self, sessions: Collection[str]) -> Epochs:
        """Return the epochs, of whichever owner, that keep their blobs in the same folders as these sessions."""
        found = Epochs()
        for summary in self._list(Selection(sessions, {})):
            for epoch, session in summary.epochs.items():
                found.setdefault(session, set()).add(epoch)
        return found

    def _list(self, wanted: Selection) -> Iterator[Summary]:
        by_label = [("label", "=".join(pair)) for pair in wanted.labels.items()]
        ids = sorted(set(map(requested_id, wanted.sessions)))
        for query in [[("requested_id", each), *by_label] for each in ids] or [by_label]:
            after: str | None = ""
            while after is not None:
                page = self._cache.page([*query, ("limit", MAX_LIMIT), ("after", after)])
                yield from page.sessions
                after = page.next

    def is_gone(self, erased: Erased) -> bool:
        if self.find(erased.wanted):
            return False
        try:
            return not self._cache.get("/v1/archive", (), dict[str, object]).get("is_erasing")
        except CacheError as error:
            if error.code != "unknown_archive":
                raise
        return True


class Tables:
    def __init__(self, location: str) -> None:
        self._location, self.name = location, f"the tables in {location}, with their old versions"

    def find(self, wanted: Selection) -> Epochs:
        table, found = Warehouse(self._location).tables["sessions"], Epochs()
        for row in table.rows({"session": wanted.sessions} if wanted.sessions else None):
            if wanted.has(row["session"], row["labels"]):
                found.setdefault(row["session"], set()).add(row["epoch"])
        return found

    def is_gone(self, erased: Erased) -> bool:
        warehouse = Warehouse(self._location)
        has_read = all((warehouse.offset(source) or 0) >= offset for source, offset in erased.announced.items())
        return has_read and not warehouse.has_erased_files and not self.find(erased.wanted)


class BlobStore:
    def __init__(self, location: str) -> None:
        self._blobs, self.name = Blobs(location), f"the blobs in {location}"

    def find(self, wanted: Selection) -> Epochs:
        return {session: set() for session in wanted.sessions if self._blobs.has_any(session)}

    def is_gone(self, erased: Erased) -> bool:
        for session in erased.wanted.sessions:
            left = set(self._blobs.written(session))
            if left & (erased.own_blobs.get(session, left) or set()):
                return False
        return True
