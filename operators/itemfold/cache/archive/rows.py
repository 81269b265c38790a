"""Copies a session's rows out of a database and into another. The schema says which rows those are."""

import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

from itemfold.wire.session_ids import requested_id

UNDECLARED = {"places": {"item": "items"}, "compactions": {"result": "items"}, "forks": {"parent": "timelines"}}
"""Columns that hold a row's id and have no REFERENCES."""
ALSO_RESIDENT = ("labels", "label_digests")
BATCH_BYTES = 1024 * 1024
_NO_ROW = -1
_OF_SESSION = "(session = :session OR session > :low AND session < :high) AND requested_id(session) = :session"

Batch = tuple[str, list[str], list[list[Any]]]
"""A table, its columns, and some rows. Their ids count from 1, and padding is given as its length."""


class Table(NamedTuple):
    columns: list[str]
    ids: dict[str, str]
    """The columns that hold a row's id, each with that row's table."""
    has_rowid: bool
    owners: dict[str, str]
    """The columns by which a delete cascades, each with the key that it refers to."""


class SessionRows:
    """A table with a column `session` is resident: it keeps its rows while the session is cold.

    The session also has the rows that a delete cascades to, and the rows that those refer to.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database, self._execute = database, database.execute
        database.create_function("requested_id", 1, requested_id, deterministic=True)
        tables = _read_schema(database)
        order = TopologicalSorter({name: {*_parents(table)} - {name} for name, table in tables.items()}).static_order()
        self._tables = {name: tables[name] for name in order}
        self.roots = [name for name, table in self._tables.items() if "session" in table.columns]
        self._resident = {*self.roots, *ALSO_RESIDENT}
        self._where = dict.fromkeys(self.roots, _OF_SESSION)
        for name, table in self._tables.items():
            for column, key in table.owners.items():
                parent, _, parent_column = key.partition(".")
                if parent in self._where and name not in self._where:
                    self._where[name] = f"{column} IN ({self._select(parent, parent_column)})"
        self._shared = self._find_shared()
        self._where |= self._shared
        self._any_row = " UNION ALL ".join(self._select(name, "1") for name in self.roots)

    def _select(self, table: str, columns: str) -> str:
        return f"SELECT {columns} FROM {table} WHERE {self._where[table]}"

    def _find_shared(self) -> dict[str, str]:
        users: dict[str, list[str]] = {}
        for name in self._where:
            for column, target in self._tables[name].ids.items():
                if target not in self._where:
                    users.setdefault(target, []).append(self._select(name, column))
        return {name: f"rowid IN ({' UNION ALL '.join(queries)})" for name, queries in users.items()}

    def values(self, table: str, columns: str, session: str) -> list[Any]:
        """Return some columns of the session's rows in one table."""
        return self._execute(self._select(table, columns), _names(session)).fetchall()

    def dump(self, session: str, *, only_resident: bool = False) -> Iterator[Batch]:
        ranks: dict[str, dict[int, int]] = {}
        for name, table in self._tables.items():
            if name not in (self._resident if only_resident else self._where):
                continue
            order = " ORDER BY rowid" if table.has_rowid else ""
            if name in table.ids.values():
                found = self._execute(self._select(name, "rowid") + order, _names(session))
                ranks[name] = {row_id: rank for rank, (row_id,) in enumerate(found, 1)}
            ids = [(table.columns.index(column), ranks.get(target, {})) for column, target in table.ids.items()]
            columns = ", ".join("length(padding)" if column == "padding" else f'"{column}"' for column in table.columns)
            rows, size = [], 0
            for row in map(list, self._execute(self._select(name, columns) + order, _names(session))):
                for index, rank_of in ids:
                    if row[index] is not None:
                        row[index] = rank_of.get(row[index], _NO_ROW)
                rows.append(row)
                if (size := size + 100 + sum([len(value) for value in row if type(value) is bytes])) > BATCH_BYTES:
                    yield name, table.columns, rows
                    rows, size = [], 0
            if rows:
                yield name, table.columns, rows

    def restore(self, batches: Iterable[Batch]) -> None:
        """Insert dumped rows, with ids above all that are in use."""
        last_id = cache(lambda table: self._execute(f"SELECT coalesce(max(rowid), 0) FROM {table}").fetchone()[0])
        for name, columns, rows in batches:
            self._shift_ids(name, columns, rows, last_id)
            self._database.executemany(_insert(name, *columns), rows)

    def merge(self, dumps: Iterable[list[Batch]]) -> list[Batch]:
        """Join the dumps of several sessions into one, which is quicker to restore."""
        merged: dict[tuple[str, ...], Batch] = {}
        counts: Counter[str] = Counter()
        for dump in dumps:
            for name, columns, rows in dump:
                self._shift_ids(name, columns, rows, counts.__getitem__)
                merged.setdefault((name, *columns), (name, columns, []))[2].extend(rows)
            for name, _, rows in dump:
                counts[name] += len(rows)
        return sorted(merged.values(), key=lambda batch: list(self._tables).index(batch[0]))

    def _shift_ids(self, name: str, columns: list[str], rows: list[list[Any]], shift: Callable[[str], int]) -> None:
        for column, target in self._tables[name].ids.items():
            if column in columns:
                index, by = columns.index(column), shift(target)
                for row in rows:
                    if row[index] not in (None, _NO_ROW):
                        row[index] += by

    def delete(self, session: str, *, keep_resident: bool = False) -> None:
        shared = {name: self.values(name, "rowid", session) for name in self._shared}
        for name in reversed(self._tables):
            if name in self._where and name not in shared and not (keep_resident and name in self._resident):
                self._execute(f"DELETE FROM {name} WHERE {self._where[name]}", _names(session))
        for name, ids in shared.items():
            self._database.executemany(f"DELETE FROM {name} WHERE rowid = ?", ids)

    def has(self, session: str) -> bool:
        return self._execute(self._any_row, _names(session)).fetchone() is not None

    def sessions(self) -> set[str]:
        query = " UNION ".join(f"SELECT session FROM {name}" for name in self.roots)
        return {requested_id(session) for (session,) in self._execute(query)}


@cache
def _insert(table: str, *columns: str) -> str:
    values = (
        f"iif(?{number} NOT NULL, zeroblob(?{number}), NULL)" if column == "padding" else f"?{number}"
        for number, column in enumerate(columns, 1)
    )
    names = ", ".join(f'"{column}"' for column in columns)
    return f"INSERT OR REPLACE INTO {table} ({names}) VALUES ({', '.join(values)})"


def _names(session: str) -> dict[str, str]:
    return {"session": session, "low": session + "~", "high": session + "\x7f"}


def _parents(table: Table) -> Iterator[str]:
    yield from table.ids.values()
    yield from (key.partition(".")[0] for key in table.owners.values())


def _read_schema(database: sqlite3.Connection) -> dict[str, Table]:
    query = "SELECT name, sql FROM sqlite_master WHERE type = 'table' AND name NOT GLOB 'archive*' ORDER BY rowid"
    has_rowid = {name: "WITHOUT ROWID" not in sql for name, sql in database.execute(query)}
    columns = {name: database.execute(f"PRAGMA table_info({name})").fetchall() for name in has_rowid}
    keys = {name: [(column[1], column[2]) for column in found if column[5]] for name, found in columns.items()}
    id_of = {name: key[0][0] for name, key in keys.items() if has_rowid[name] and [k for _, k in key] == ["INTEGER"]}
    tables = {}
    for name in has_rowid:
        ids, owners = ({id_of[name]: name} if name in id_of else {}) | UNDECLARED.get(name, {}), {}
        for _, _, parent, column, key, _, on_delete, _ in database.execute(f"PRAGMA foreign_key_list({name})"):
            key = key or keys[parent][0][0]
            if key == id_of.get(parent):
                ids[column] = parent
            if on_delete == "CASCADE":
                owners[column] = f"{parent}.{key}"
        tables[name] = Table([column[1] for column in columns[name]], ids, has_rowid[name], owners)
    return tables
