"""Holds the rows of one table that a batch reads or changes."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from itemfold.analytics.columns import COLUMNS, FIRST_EXPORTED

Row = dict[str, Any]


class TableBuffer:
    def __init__(self, table: str) -> None:
        self.key = next(iter(COLUMNS[table]))
        self.rows: dict[str, Row] = {}
        self.stored: dict[str, Row] = {}
        """The loaded rows as the table has them, before any change."""
        self._by_session: dict[str, list[str]] = defaultdict(list)
        self._put: list[Row] = []
        self._indexes: dict[str, tuple[int, dict[str, list[Row]]]] = {}
        """For each column that was searched, how many rows of `_put` are indexed, and the index."""

    def load(self, rows: Iterable[Row]) -> None:
        for row in rows:
            if row[self.key] not in self.stored:
                self.stored[row[self.key]] = row
                self.put(row.copy())
            else:  # Events came again after an erasure was cut short. A change has to reach both rows.
                kept = self.stored[row[self.key]]
                kept[FIRST_EXPORTED] = min(kept[FIRST_EXPORTED], row[FIRST_EXPORTED])

    def put(self, row: Row) -> Row:
        self.rows[row[self.key]] = row
        self._by_session[row["session"]].append(row[self.key])
        self._put.append(row)
        return row

    def having(self, column: str, value: str) -> list[Row]:
        """Return the rows with this value. A row whose value has changed is found only if it was put again."""
        taken, index = self._indexes.get(column) or (0, defaultdict(list))
        for row in self._put[taken:]:
            index[row.get(column, "")].append(row)
        self._indexes[column] = len(self._put), index
        found = {row[self.key]: row for row in index.get(value, ()) if self.rows.get(row[self.key]) is row}
        return [row for row in found.values() if row[column] == value]

    def of_session(self, session: str) -> list[Row]:
        """Return the session's rows, which are all of them only if the session was loaded whole."""
        keys = self._by_session[session] = [key for key in dict.fromkeys(self._by_session[session]) if key in self.rows]
        return [self.rows[key] for key in keys]

    def remove(self, rows: Iterable[Row]) -> None:
        for row in rows:
            del self.rows[row[self.key]]

    def changes(self) -> tuple[list[Row], list[Row]]:
        """Return the rows to write, and the stored ones that go or are replaced by those."""
        written = [row for key, row in self.rows.items() if self.stored.get(key) != row]
        return written, [row for key, row in self.stored.items() if self.rows.get(key) != row]
