import json

from deltalake import DeltaTable
from pyarrow import parquet

from itemfold.analytics.columns import COLUMNS, FIRST_EXPORTED
from tests.cli.support import lines, run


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
        return path.read_bytes() + (
            str(parquet.read_table(path).to_pylist()).encode() if path.suffix == ".parquet" else b""
        )

    return [
        path for folder in folders for path in folder.rglob("*") if path.is_file() and text.encode() in content(path)
    ]
