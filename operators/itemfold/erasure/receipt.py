"""Checks an erasure, and words its receipt."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime, timedelta

from msgspec import Struct

from itemfold.erasure.targets import BlobStore, Cache, Erased, Tables, Target
from itemfold.errors import ItemfoldError

CHECK_SECONDS = 0.5
_IF_NOT_GIVEN = {
    Cache: "caches: give each one's --cache-url",
    Tables: "tables: give --tables",
    BlobStore: "blobs: give --blobs",
}
_NEVER_CHECKED = (
    "the files of operators and caches: each overwrites or rewrites its own, but not while it is stopped",
    "the local stores of partitions that moved to another instance, which stay for a day or more",
)
_SHARED_FOLDER = "another owner has the same folder, and only a cache with --blobs can still tell whose each is"
_YOURS = (
    "Codex's rollouts, logs and databases, in each home where the session ran",
    "the owner files in CODEX_HOME/itemfold/, which name each thread's session and labels",
    "taps' spools and recordings, and the output of `fold`",
    "what your own consumers keep, volumes of instances that no longer run, backups, and a bucket's old versions",
)


class Receipt(Struct):
    sessions: list[str]
    erased_at: datetime
    threads: list[str]
    """Codex's ids, as far as `identities` still has them."""
    topics: dict[str, datetime | None]
    """By when Kafka removes the rest. None where its settings give no date."""
    gone: list[str] = []
    not_gone: list[str] = []
    not_checked: list[str] = []
    yours: Sequence[str] = _YOURS

    def check(self, targets: Collection[Target], erased: Erased, seconds: float) -> None:
        """Ask each place until it has lost the sessions or the deadline has passed, also through errors."""
        deadline, errors = time.monotonic() + seconds, dict[Target, Exception]()
        waiting = list(targets)
        while True:
            for target in waiting.copy():
                errors.pop(target, None)
                try:
                    if target.is_gone(erased):
                        waiting.remove(target)
                except (ItemfoldError, OSError) as error:
                    errors[target] = error
            if not waiting or time.monotonic() >= deadline:
                break
            time.sleep(CHECK_SECONDS)
        self.gone.append("the operator's state, but for what it needs to refuse later records and count their usage")
        unknown = sorted(session for session, own in erased.own_blobs.items() if own is None)
        done = [target for target in targets if target not in waiting and not (unknown and type(target) is BlobStore)]
        self.gone += [target.name for target in done]
        self.not_gone += [target.name for target in waiting if target not in errors]
        self.not_checked += [f"{target.name}: {error}" for target, error in errors.items()]
        self.not_checked += [text for kind, text in _IF_NOT_GIVEN.items() if kind not in map(type, targets)]
        self.not_checked += [f"the blobs of {session}: {_SHARED_FOLDER}" for session in unknown]
        self.not_checked += _NEVER_CHECKED

    def lines(self) -> Iterator[str]:
        advice = "no date: set its retention.ms or, for the state topic, max.compaction.lag.ms"
        threads = [f"the rollouts are those of the threads {', '.join(self.threads)}"] if self.threads else []
        sections = {
            f"Erased at {self.erased_at:%F %T} UTC": self.sessions,
            "Gone from": self.gone,
            "NOT YET GONE from": self.not_gone,
            "Not checked": self.not_checked,
            "Kafka removes the rest by": [
                f"{topic}: {f'{by:%F %R} UTC' if by else advice}" for topic, by in self.topics.items()
            ],
            "Yours to delete": [*self.yours[:1], *threads, *self.yours[1:]],
        }
        for title, entries in sections.items():
            yield from (f"{title}:", *(f"  {entry}" for entry in entries)) if entries else ()


def deadlines(erased_at: datetime, lifetimes_ms: Mapping[str, int | None]) -> dict[str, datetime | None]:
    return {topic: None if ms is None else erased_at + timedelta(milliseconds=ms) for topic, ms in lifetimes_ms.items()}
