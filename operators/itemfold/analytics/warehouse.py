"""Keeps the five tables current.

Delta has no commit across tables. So `items` commits last, with the offsets, and whatever a crash makes come again
changes nothing in the other four.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING
from zlib import crc32

from itemfold.analytics.batch import Batch, ExportOptions, keys_of, may_be_a_repeat, needs_whole_session
from itemfold.analytics.columns import COLUMNS, FIRST_EXPORTED
from itemfold.analytics.dollars import price_columns
from itemfold.analytics.table_buffer import Row, TableBuffer
from itemfold.errors import ItemfoldError
from itemfold.pricing.prices import Prices
from itemfold.wire.erasures import erasure_of
from itemfold.wire.events import SessionEvent

if TYPE_CHECKING:
    from itemfold.analytics.delta import Table

TIDY_SECONDS = 600
SESSIONS_AT_ONCE = 1000
MOST_RECENT_SESSIONS = 100_000
_ERASING, _ERASED = "itemfold/erasing", "itemfold/erased"
"""Counts of the erasures that have begun and ended. While they differ, old files may hold an erased session."""
_PRICED = "itemfold/priced"
_ERASED_EPOCH = "itemfold/erased/"


def is_warehouse(location: str) -> bool:
    return location.startswith("s3://") or (Path(location) / "responses/_delta_log").is_dir()


class Warehouse:
    def __init__(self, location: str, *, create: bool = False) -> None:
        try:
            from itemfold.analytics import delta
        except ImportError:
            raise ItemfoldError("tables need the extra: pip install 'itemfold[export]'") from None
        if "://" in location and not location.startswith("s3://"):
            raise ItemfoldError("tables go in a folder, or under s3://BUCKET/PREFIX")
        location = location.rstrip("/") if "://" in location else str(Path(location).absolute())
        is_new = not delta.exists(location, "items")
        if is_new and not create:
            raise ItemfoldError(f"{location} has no tables of `itemfold export`. Give the --tables of an export")
        # The offsets are read first, so they are never ahead of the rows.
        opened = {
            name: delta.Table(location, name, create=is_new) for name in (COLUMNS if is_new else reversed(COLUMNS))
        }
        self.tables: dict[str, Table] = {name: opened[name] for name in COLUMNS}
        self._last, self._kept_hours, self._tidy_at = self.tables["items"], delta.KEPT_HOURS, 0.0
        self._first_exported: dict[str, int] = {}
        """For each recent session, a lower bound on `first_exported` in its rows, which narrows a lookup."""

    def offset(self, source: str) -> int | None:
        return self._last.mark(f"itemfold/{source}")

    @property
    def has_erased_files(self) -> bool:
        return self._last.mark(_ERASING) != self._last.mark(_ERASED)

    def upgrade(self, prices: Prices, *, reprice: bool = False) -> None:
        """Add the columns that earlier tables lack, and price the responses that have no dollars, or all of them."""

        def priced(row: Row) -> Row:
            return row | price_columns(row, prices) if reprice or row["dollars"] is None else row

        sessions, responses = self.tables["sessions"], self.tables["responses"]
        if sessions.lacks_columns:
            sessions.overwrite(sessions.rows())
        # Reading every response takes long, so it is done once for each set of prices.
        version = crc32(" ".join(prices.versions).encode())
        if reprice or responses.lacks_columns or responses.mark(_PRICED) != version:
            if responses.lacks_columns or any(priced(row) != row for row in responses.rows()):
                responses.overwrite(map(priced, responses.rows()))
            responses.write([], [], {_PRICED: version})

    def commit(self, events: Sequence[SessionEvent], offsets: Mapping[str, int], options: ExportOptions) -> None:
        self._catch_up()
        sessions, erased = self.tables["sessions"], {event.session for event in events if erasure_of(event)}
        batch = Batch(
            options,
            int(time.time() * 1000),
            has_response=self.tables["responses"].index("key").__contains__,
            was_erased=lambda epoch: sessions.mark(_ERASED_EPOCH + epoch) is not None,
        )
        self._load(batch, events, erased)
        batch.apply(events)
        # An erasure commits to every table, so that no writer from before it can add to one afterwards.
        erasing = {_ERASING: (self._last.mark(_ERASING) or 0) + 1} if erased else {}
        marks = {
            "sessions": {_ERASED_EPOCH + epoch: 1 for epoch in batch.erased_by_label},
            "items": {f"itemfold/{source}": offset for source, offset in offsets.items()},
        }
        for name, table in self.tables.items():
            table.write(*batch.buffers[name].changes(), marks.get(name, {}) | erasing)
        self._tidy()

    def _load(self, batch: Batch, events: Sequence[SessionEvent], erased: set[str]) -> None:
        epochs = batch.buffers["sessions"]
        self._load_sessions(epochs, {event.session for event in events}, batch.now_ms)
        keys: dict[str, set[str]] = defaultdict(set)
        for event in events:
            for name, key in keys_of(event):
                keys[name].add(key)
        known = [(event, epochs.stored[event.epoch]) for event in events if event.epoch in epochs.stored]
        whole = erased | {event.session for event, epoch in known if needs_whole_session(event, epoch)}
        names: dict[str, set[str]] = defaultdict(set)
        for row in epochs.stored.values():
            names[row["session"]].add(row["epoch"])
        going_on = {
            event.session for event in events if may_be_a_repeat(event) and names[event.session] - {event.epoch}
        }
        whole |= going_on
        needed = [epoch for _, epoch in known] + [row for row in epochs.stored.values() if row["session"] in going_on]
        # An erasure that was cut short has left rows of epochs that `sessions` has lost.
        since_ms = 0 if erased else min((epoch[FIRST_EXPORTED] for epoch in needed), default=None)
        for name, buffer in batch.buffers.items():
            if name != "sessions" and since_ms is not None:
                buffer.load(self.tables[name].rows({buffer.key: keys[name], "session": whole}, since_ms))

    def _load_sessions(self, buffer: TableBuffer, sessions: set[str], now_ms: int) -> None:
        table, recent = self.tables["sessions"], self._first_exported
        if stored := set(filter(table.index("session").__contains__, sessions)):
            buffer.load(table.rows({"session": stored}, min(recent.get(session, 0) for session in stored)))
        if len(recent) > MOST_RECENT_SESSIONS:
            recent.clear()
        for session in sessions:
            recent[session] = min([now_ms, *(row[FIRST_EXPORTED] for row in buffer.of_session(session))])

    def rewrite(
        self, sessions: Collection[str], change: Callable[[dict[str, TableBuffer], str], None], order: Sequence[str]
    ) -> None:
        """Have a function change the rows of each of these sessions, and commit the tables in this order."""
        names = sorted(sessions)
        for start in range(0, len(names), SESSIONS_AT_ONCE):
            self._catch_up()
            some, buffers = names[start : start + SESSIONS_AT_ONCE], {name: TableBuffer(name) for name in COLUMNS}
            for name, buffer in buffers.items():
                buffer.load(self.tables[name].rows({"session": some}))
            for session in some:
                change(buffers, session)
            for name in order:
                self.tables[name].write(*buffers[name].changes(), {})
        for table in self.tables.values() if names else ():
            table.forget_index()

    def _catch_up(self) -> None:
        for table in self.tables.values():
            table.catch_up()

    def tidy(self) -> None:
        self._catch_up()
        self._tidy()

    def _tidy(self) -> None:
        for table in self.tables.values():
            table.compact_if_due()
        if (is_erasing := self.has_erased_files) or time.monotonic() >= self._tidy_at:
            for table in self.tables.values():
                table.delete_old_files(0 if is_erasing else self._kept_hours)
            self._tidy_at = time.monotonic() + TIDY_SECONDS
        if is_erasing:
            self._last.write([], [], {_ERASED: self._last.mark(_ERASING) or 0})
