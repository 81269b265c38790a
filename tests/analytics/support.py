import json
from contextlib import contextmanager
from itertools import count
from unittest.mock import patch

from deltalake import DeltaTable
from pyarrow import BufferReader, parquet

from itemfold.analytics.columns import COLUMNS, FIRST_EXPORTED
from itemfold.analytics.delta import Table
from tests.cli.support import lines, run
from tests.support import disk


def rows(tables, name):
    found = DeltaTable(f"{tables}/{name}").to_pyarrow_dataset().to_table().drop_columns(FIRST_EXPORTED)
    return found.sort_by(found.column_names[0]).to_pylist(maps_as_pydicts="strict")


def everything(tables):
    return {name: rows(tables, name) for name in COLUMNS}


def recording(path, *chats):
    messages = ({"session": chat.session, "message": json.loads(r.value)} for chat in chats for r in chat.records)
    path.write_bytes(lines(*messages))
    return path


def exported(folder, *inputs, flags=()):
    assert run("fold", *inputs, "--out", folder / "out").exit_code == 0
    assert run("export", folder / "out", "--tables", folder / "tables", *flags).exit_code == 0
    return folder / "tables"


def files_with(text, *folders):
    """Parquet is compressed, so those files are read as well as searched."""

    def content(path):
        stored = path.read_bytes()
        if path.suffix != ".parquet":
            return stored
        return stored + str(parquet.ParquetFile(BufferReader(stored)).read().to_pylist()).encode()

    return disk.files_with(text, *folders, read=content)


@contextmanager
def crashing_at(number):
    """Kill the export instead of its commit with this number. Yields a list that then says so."""
    write, numbers, crashed = Table.write, count(), []

    def write_or_crash(table, *changes):
        if any(changes) and next(numbers) == number:
            raise Crash
        write(table, *changes)

    with patch.object(Table, "write", write_or_crash):
        try:
            yield crashed
        except Crash:
            crashed.append(number)


class Crash(Exception):
    pass
