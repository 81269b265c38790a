"""The five tables, kept current.

Delta has no commit across tables. So `items` commits last, with the offsets, and whatever a crash makes come again
changes nothing in the other four.
"""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from itemfold.analytics.batch import Batch, Choices, is_erasure, keys_of, needs_whole_session
from itemfold.analytics.columns import COLUMNS, FIRST_EXPORTED
from itemfold.errors import ItemfoldError
from itemfold.wire.events import SessionEvent

if TYPE_CHECKING:
    from itemfold.analytics.delta import Table

TIDY_SECONDS = 600
_ERASING, _ERASED = "itemfold/erasing", "itemfold/erased"
"""While the first mark is ahead, files of old versions may still hold an erased session."""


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
            raise ItemfoldError(f"{location} has no tables of `itemfold export`")
        self.tables: dict[str, Table] = {name: delta.Table(location, name, create=is_new) for name in COLUMNS}
        self._last, self._kept_hours, self._tidy_at = self.tables["items"], delta.KEPT_HOURS, 0.0

    def offset(self, source: str) -> int | None:
        return self._last.mark(f"itemfold/{source}")

    @property
    def has_erased_files(self) -> bool:
        return self._last.mark(_ERASING) != self._last.mark(_ERASED)

    def commit(self, events: Sequence[SessionEvent], offsets: Mapping[str, int], choices: Choices) -> None:
        batch, erased = Batch(choices, int(time.time() * 1000)), {e.session for e in events if is_erasure(e)}
        self._load(batch, events, erased)
        batch.apply(events)
        marks = {f"itemfold/{source}": offset for source, offset in offsets.items()}
        if erased:
            marks[_ERASING] = (self._last.mark(_ERASING) or 0) + 1
        for name, table in self.tables.items():
            table.write(*batch.sheets[name].changes(), marks if table is self._last else {})
        self.tidy()

    def _load(self, batch: Batch, events: Sequence[SessionEvent], erased: set[str]) -> None:
        sessions = batch.sheets["sessions"]
        sessions.load(self.tables["sessions"].rows({"epoch": {event.epoch for event in events}, "session": erased}))
        keys: dict[str, set[str]] = defaultdict(set)
        for event in events:
            for name, key in keys_of(event):
                keys[name].add(key)
        whole = erased | {e.session for e in events if needs_whole_session(e) and e.epoch in sessions.stored}
        since_ms = min((row[FIRST_EXPORTED] for row in sessions.stored.values()), default=None)
        for name, sheet in batch.sheets.items():
            # A response may have come in any session. Any other row is of an epoch that `sessions` has.
            is_anywhere = name == "responses" or bool(erased)
            if name != "sessions" and (is_anywhere or since_ms is not None):
                having = {sheet.key: keys[name], "session": whole}
                sheet.load(self.tables[name].rows(having, 0 if is_anywhere else since_ms or 0))

    def tidy(self) -> None:
        for table in self.tables.values():
            table.compact_if_due()
        if (is_erasing := self.has_erased_files) or time.monotonic() >= self._tidy_at:
            for table in self.tables.values():
                table.delete_old_files(0 if is_erasing else self._kept_hours)
            self._tidy_at = time.monotonic() + TIDY_SECONDS
        if is_erasing:
            self._last.write([], [], {_ERASED: self._last.mark(_ERASING) or 0})
