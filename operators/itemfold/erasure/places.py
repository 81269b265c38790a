"""The places beside Kafka that can hold a session. Each is asked what it has, before an erasure and after."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol

from itemfold.analytics.warehouse import Warehouse
from itemfold.blobs.store import Blobs
from itemfold.cache.http.client import RemoteCache
from itemfold.cache.listing import MAX_LIMIT


class Wanted(NamedTuple):
    """Sessions by their ids, or else by their labels."""

    sessions: Collection[str]
    labels: Mapping[str, str]

    def has(self, session: str | None, labels: Mapping[str, str]) -> bool:
        return session in self.sessions if self.sessions else bool(session) and self.labels.items() <= labels.items()


class Place(Protocol):
    name: str

    def find(self, wanted: Wanted) -> set[str]: ...

    def has_lost(self, sessions: Collection[str], announced: Mapping[str, int]) -> bool:
        """`announced` has the offset after the last announcement in each partition of `items`, by the export's name."""


class Cache:
    def __init__(self, url: str, token: str | None) -> None:
        self._cache, self.name = RemoteCache(url, token), f"the cache at {url}"

    def find(self, wanted: Wanted) -> set[str]:
        self._cache.get("/readyz")  # One that is catching up may not have come to the session yet.
        by_label = [("label", "=".join(pair)) for pair in wanted.labels.items()]
        found = set[str]()
        for query in [[("session", session)] for session in wanted.sessions] or [by_label]:
            after: str | None = ""
            while after is not None:
                page = self._cache.page([*query, ("limit", MAX_LIMIT), ("after", after)])
                found, after = found | {summary.session for summary in page.sessions}, page.next
        return found

    def has_lost(self, sessions: Collection[str], announced: Mapping[str, int]) -> bool:
        return not self.find(Wanted(sessions, {}))


class Tables:
    def __init__(self, location: str) -> None:
        self._location, self.name = location, f"the tables in {location}, with their old versions"

    def find(self, wanted: Wanted) -> set[str]:
        rows = (
            Warehouse(self._location).tables["sessions"].rows({"session": wanted.sessions} if wanted.sessions else None)
        )
        return {row["session"] for row in rows if wanted.has(row["session"], row["labels"])}

    def has_lost(self, sessions: Collection[str], announced: Mapping[str, int]) -> bool:
        warehouse = Warehouse(self._location)
        has_heard = all((warehouse.offset(source) or 0) >= offset for source, offset in announced.items())
        return has_heard and not warehouse.has_erased_files and not self.find(Wanted(sessions, {}))


class BlobStore:
    def __init__(self, location: str) -> None:
        self._blobs, self.name = Blobs(location), f"the blobs in {location}"

    def find(self, wanted: Wanted) -> set[str]:
        return set(filter(self._blobs.has_any, wanted.sessions))

    def has_lost(self, sessions: Collection[str], announced: Mapping[str, int]) -> bool:
        return not self.find(Wanted(sessions, {}))
