"""One Delta table. Each write is one commit, which fails if anybody else has written since the table was read."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from deltalake import CommitProperties, DeltaTable, Transaction, write_deltalake
from deltalake.exceptions import CommitFailedError, DeltaError

from itemfold.analytics.columns import COLUMNS, FIRST_EXPORTED
from itemfold.analytics.sheet import Row
from itemfold.errors import ItemfoldError

FILE_BYTES = 32 * 1024 * 1024
MOST_SMALL_FILES = 16
KEPT_HOURS = 1
"""How long a replaced file stays, for queries that are running."""
_TYPES = {
    "text": pa.string(),
    "number": pa.int64(),
    "flag": pa.bool_(),
    "time": pa.timestamp("us", "UTC"),
    "labels": pa.map_(pa.string(), pa.string()),
}
_MILLISECONDS = pa.timestamp("ms", "UTC")
_SETTINGS = {
    "delta.dataSkippingStatsColumns": FIRST_EXPORTED,
    "delta.logRetentionDuration": "interval 1 day",
    "delta.checkpointInterval": "20",
}


@contextmanager
def _in_words(uri: str) -> Iterator[None]:
    try:
        yield
    except CommitFailedError:
        raise ItemfoldError(f"another process has written to {uri}. Run one export for these tables") from None
    except DeltaError as error:
        raise ItemfoldError(f"cannot use {uri}: {str(error).splitlines()[0]}") from None


def exists(location: str, name: str) -> bool:
    with _in_words(location):
        return DeltaTable.is_deltatable(f"{location}/{name}")


class Table:
    """In a row, times are milliseconds."""

    def __init__(self, location: str, name: str, *, create: bool = False) -> None:
        self._uri, self._kinds = f"{location}/{name}", COLUMNS[name]
        self._key = next(iter(self._kinds))
        self._schema = pa.schema({column: _TYPES[kind] for column, kind in self._kinds.items()})
        self._plain = self._with_times(pa.int64())
        with _in_words(self._uri):
            if create:
                DeltaTable.create(self._uri, self._schema, mode="ignore", configuration=_SETTINGS)
            self._table = DeltaTable(self._uri)

    def _with_times(self, kind: Any) -> Any:
        return pa.schema({column: kind if own == "time" else _TYPES[own] for column, own in self._kinds.items()})

    def mark(self, name: str) -> int | None:
        """A number that was committed with the rows."""
        return self._table.transaction_version(name)

    def rows(self, having: Mapping[str, Collection[str]] | None = None, since_ms: int = 0) -> Iterator[Row]:
        """All, or those that have one of these values in any of these columns."""
        wanted = None
        for column, values in (having or {}).items():
            if values:
                found = pc.field(column).isin(list(values))
                wanted = found if wanted is None else wanted | found
        if having is not None and wanted is None:
            return
        with _in_words(self._uri):
            files = self._table.to_pyarrow_dataset()
            if since_ms:
                files = files.filter(pc.field(FIRST_EXPORTED) >= pa.scalar(since_ms * 1000, _TYPES["time"]))
            for batch in files.to_batches(filter=wanted, batch_readahead=1, fragment_readahead=1, use_threads=False):
                plain = batch.cast(self._with_times(_MILLISECONDS)).cast(self._plain)
                yield from plain.to_pylist(maps_as_pydicts="strict")

    def write(self, rows: list[Row], replaced: list[Row], marks: Mapping[str, int]) -> None:
        """Add rows in place of those stored ones."""
        if not (rows or replaced or marks):
            return
        commit = CommitProperties(max_commit_retries=0, app_transactions=[Transaction(*pair) for pair in marks.items()])
        with _in_words(self._uri):
            if not replaced:
                write_deltalake(self._table, self._arrow(rows), mode="append", commit_properties=commit)
                return
            keys = {row[self._key] for row in rows}
            gone = [{self._key: row[self._key]} for row in replaced if row[self._key] not in keys]
            source = self._arrow(rows + gone).append_column("gone", pa.array([False] * len(rows) + [True] * len(gone)))
            since = f"to_timestamp_millis({min(int(row[FIRST_EXPORTED]) for row in replaced)})"
            same = f'old."{self._key}" = new."{self._key}" AND old.{FIRST_EXPORTED} >= {since}'
            merge = self._table.merge(source, same, "new", "old", streamed_exec=False, commit_properties=commit)
            merge = merge.when_matched_delete("new.gone").when_matched_update_all(except_cols=["gone"])
            merge.when_not_matched_insert_all("NOT new.gone", except_cols=["gone"]).execute()

    def _arrow(self, rows: list[Row]) -> Any:
        return pa.Table.from_pylist(rows, self._plain).cast(self._with_times(_MILLISECONDS)).cast(self._schema)

    def compact_if_due(self) -> None:
        with _in_words(self._uri):
            sizes = self._table.get_add_actions().column("size_bytes").to_pylist()
            if sum(size < FILE_BYTES // 2 for size in sizes) > MOST_SMALL_FILES:
                self._table.optimize.compact(target_size=FILE_BYTES, max_concurrent_tasks=1)

    def delete_old_files(self, hours: int) -> None:
        """Also those of commits that never happened."""
        with _in_words(self._uri):
            self._table.vacuum(hours, dry_run=False, enforce_retention_duration=False, full=True)
