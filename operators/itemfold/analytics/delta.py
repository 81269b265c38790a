"""One Delta table. Each write is one commit, which fails if anybody else has written since the table was read."""

import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice, pairwise
from tempfile import TemporaryFile
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
from deltalake import CommitProperties, DeltaTable, Transaction, write_deltalake
from deltalake.exceptions import CommitFailedError, DeltaError
from deltalake.fs import DeltaStorageHandler
from pyarrow import fs

from itemfold.analytics.columns import COLUMNS, DOLLAR_DIGITS, DOLLAR_PLACES, FIRST_EXPORTED
from itemfold.analytics.keys import KeyIndex
from itemfold.analytics.table_buffer import Row
from itemfold.errors import ItemfoldError

FILE_BYTES = (1024 * 1024, 32 * 1024 * 1024)
"""Files grow in two steps, so that the frequent compactions rewrite little."""
MOST_SMALL_FILES = 16
ROWS_AT_ONCE = 20_000
KEPT_HOURS = 1
"""How long a replaced file stays, for queries that are running."""
_TYPES = {
    "text": pa.string(),
    "number": pa.int64(),
    "flag": pa.bool_(),
    "time": pa.timestamp("us", "UTC"),
    "labels": pa.map_(pa.string(), pa.string()),
    "dollars": pa.decimal128(DOLLAR_DIGITS, DOLLAR_PLACES),
}
_MILLISECONDS = pa.timestamp("ms", "UTC")
_SETTINGS = {
    "delta.dataSkippingStatsColumns": FIRST_EXPORTED,
    "delta.logRetentionDuration": "interval 1 day",
    "delta.checkpointInterval": "20",
}
_FENCE = "itemfold.fence"
_UPKEEP = ("OPTIMIZE", "VACUUM START", "VACUUM END", "SET TBLPROPERTIES")
"""Operations that change no row."""


def _overtaken(uri: str) -> ItemfoldError:
    return ItemfoldError(f"another process has written to {uri}. Run one export for these tables")


@contextmanager
def _as_itemfold_error(uri: str) -> Iterator[None]:
    try:
        yield
    except CommitFailedError:
        raise _overtaken(uri) from None
    except DeltaError as error:
        raise ItemfoldError(f"cannot use {uri}: {str(error).splitlines()[0]}") from None


def exists(location: str, name: str) -> bool:
    with _as_itemfold_error(location):
        return DeltaTable.is_deltatable(f"{location}/{name}")


class Table:
    """Reads and writes one Delta table. In a row, times are milliseconds."""

    def __init__(self, location: str, name: str, *, create: bool = False) -> None:
        self._uri, self._kinds = f"{location}/{name}", COLUMNS[name]
        self._key = next(iter(self._kinds))
        self._schema = pa.schema({column: _TYPES[kind] for column, kind in self._kinds.items()})
        self._plain = self._with_times(pa.int64())
        with _as_itemfold_error(self._uri):
            if create:
                DeltaTable.create(self._uri, self._schema, mode="ignore", configuration=_SETTINGS)
            self._table = DeltaTable(self._uri)
        self._version = self._table.version()
        """The latest version of the table that this object has read or written."""
        self._indexes: dict[str, KeyIndex] = {}

    def catch_up(self) -> None:
        """Follow compactions, whoever made them. Fail if another process has changed rows."""
        with _as_itemfold_error(self._uri):
            self._table.update_incremental()
            if (version := self._table.version()) != self._version:
                commits = self._table.history(version - self._version)
                upkeep = {commit["version"] for commit in commits if commit.get("operation") in _UPKEEP}
                if upkeep != set(range(self._version + 1, version + 1)):
                    raise _overtaken(self._uri)
                self._version = version

    def index(self, column: str) -> KeyIndex:
        """Return an index of a column's values, deleted ones included. Only the first call reads the table."""
        if column not in self._indexes:
            with _as_itemfold_error(self._uri):
                batches = self._table.to_pyarrow_dataset().to_batches(columns=[column], use_threads=False)
                self._indexes[column] = KeyIndex(value for batch in batches for value in batch[0].to_pylist())
        return self._indexes[column]

    def forget_index(self) -> None:
        self._indexes.clear()

    def _with_times(self, kind: Any) -> Any:
        return pa.schema({column: kind if own == "time" else _TYPES[own] for column, own in self._kinds.items()})

    def mark(self, name: str) -> int | None:
        """Return a number that was committed with the rows."""
        return self._table.transaction_version(name)

    def rows(self, having: Mapping[str, Collection[str]] | None = None, since_ms: int = 0) -> Iterator[Row]:
        """Yield all rows, or those that have one of these values in any of these columns."""
        wanted = None
        for column, values in (having or {}).items():
            if values:
                found = pc.field(column).isin(list(values))
                wanted = found if wanted is None else wanted | found
        if having is not None and wanted is None:
            return
        with _as_itemfold_error(self._uri):
            files = self._table.to_pyarrow_dataset()
            if since_ms:
                files = files.filter(pc.field(FIRST_EXPORTED) >= pa.scalar(since_ms * 1000, _TYPES["time"]))
            batches = files.to_batches(filter=wanted, batch_readahead=1, fragment_readahead=1, use_threads=False)
            for batch in filter(len, batches):
                for field in (field for field in self._schema if field.name not in batch.schema.names):
                    batch = batch.append_column(field, pa.nulls(len(batch), field.type))
                plain = batch.cast(self._with_times(_MILLISECONDS)).cast(self._plain)
                yield from plain.to_pylist(maps_as_pydicts="strict")

    def write(self, rows: list[Row], replaced: list[Row], marks: Mapping[str, int]) -> None:
        """Write `rows`, delete the stored rows in `replaced`, and store the marks, all in one commit."""
        if not (rows or replaced or marks):
            return
        commit = CommitProperties(max_commit_retries=0, app_transactions=[Transaction(*pair) for pair in marks.items()])
        with _as_itemfold_error(self._uri):
            if replaced:
                self._merge(rows, replaced, commit)
            else:
                write_deltalake(self._table, self._arrow(rows), mode="append", commit_properties=commit)
        self._version += 1
        for column, index in self._indexes.items():
            index.add(row[column] for row in rows)

    @property
    def lacks_columns(self) -> bool:
        """Whether it lacks the columns of this release. They read as null, and `overwrite` must come before a write."""
        return len(self._table.schema().fields) < len(self._schema)

    def overwrite(self, rows: Iterable[Row]) -> None:
        """Replace all rows, and add any columns that the table lacks, in one commit."""
        remaining, commit = iter(rows), CommitProperties(max_commit_retries=0)
        # The rows may come from this table, which Delta cannot read while it writes.
        with TemporaryFile() as spool, _as_itemfold_error(self._uri):
            with pa.ipc.new_stream(spool, self._schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
                while some := list(islice(remaining, ROWS_AT_ONCE)):
                    writer.write_table(self._arrow(some))
            spool.seek(0)
            stream = pa.ipc.open_stream(spool)
            write_deltalake(self._table, stream, mode="overwrite", schema_mode="merge", commit_properties=commit)
        self._version += 1

    def _merge(self, rows: list[Row], replaced: list[Row], commit: CommitProperties) -> None:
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
        with _as_itemfold_error(self._uri):
            sizes = self._table.get_add_actions().column("size_bytes").to_pylist()
            for smaller, target in pairwise((0, *FILE_BYTES)):
                if sum(smaller // 2 <= size < target // 2 for size in sizes) > MOST_SMALL_FILES:
                    self._table.optimize.compact(target_size=target, max_concurrent_tasks=1)
                    self.catch_up()

    def delete_old_files(self, hours: int) -> None:
        """Delete the files that no version has used for so long, and those of commits that never happened.

        Delta's own vacuum takes a later version's files for leftovers. Here the order makes a pause at any point safe:
        the files are listed, the fence stops whoever has yet to commit one of them, and the table is read afresh.
        """
        with _as_itemfold_error(self._uri):
            store = self._store()
            if unused := self._unused_files(store, hours):
                self._fence()
                for name in unused - _files_of(DeltaTable(self._uri)):
                    with suppress(FileNotFoundError):
                        store.delete_file(name)

    def _store(self) -> Any:
        if "://" in self._uri:
            return fs.PyFileSystem(DeltaStorageHandler(self._uri))
        return fs.SubTreeFileSystem(self._uri, fs.LocalFileSystem())  # Delta's hides files that are half written.

    def _unused_files(self, store: Any, hours: int) -> set[str]:
        listed = store.get_file_info(fs.FileSelector(""))
        files = [file for file in listed if file.is_file and ".parquet" in file.base_name]
        if not hours:
            return {file.base_name for file in files} - _files_of(self._table)
        expired = self._table.vacuum(hours, dry_run=True, enforce_retention_duration=False, full=True)
        drafts = (file for file in files if "#" in file.base_name and file.mtime_ns / 1e9 < time.time() - hours * 3600)
        return {file.base_name for file in files} & {*expired, *(file.base_name for file in drafts)}

    def _fence(self) -> None:
        """Make every commit that is under way fail. A change of the table's properties conflicts with them all."""
        commit = CommitProperties(max_commit_retries=0)
        properties = {_FENCE: str(self._version)}
        self._table.alter.set_table_properties(properties, raise_if_not_exists=False, commit_properties=commit)
        self._version += 1


def _files_of(table: DeltaTable) -> set[str]:
    return {unquote(uri.rpartition("/")[2]) for uri in table.file_uris()}
