"""Deleting old files, beside other writers. A pause is another writer's turn at that very point."""

import os
from contextlib import suppress
from unittest.mock import patch

import pytest
from deltalake import DeltaTable, write_deltalake
from deltalake.exceptions import CommitFailedError

from itemfold.analytics import delta
from itemfold.analytics.warehouse import Warehouse
from itemfold.errors import ItemfoldError
from tests.analytics.support import everything, files_with, rows
from tests.analytics.test_tables import CHOICES, eventful, events_of
from tests.core.chat import Chat
from tests.support.s3 import BUCKET, s3_server


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("server") / "s3") as (env, _), patch.dict(os.environ, env):
        yield f"s3://{BUCKET}"


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.s3)])
def tables(request, tmp_path):
    return str(tmp_path) if request.param == "folder" else f"{request.getfixturevalue('s3')}/{tmp_path.name}"


def holding(tables, *sessions):
    warehouse = Warehouse(str(tables), create=True)
    for session in sessions:
        warehouse.commit(events_of(eventful(session)), {}, CHOICES)
    return warehouse


def erasure(session):
    chat = Chat(session=session)
    chat.harness("sessionErased")
    return events_of(chat)


def sessions_in(tables):
    return [{row["session"] for row in table} - {None} for table in everything(tables).values()]


def optimize(tables):
    for name in everything(tables):
        DeltaTable(f"{tables}/{name}").optimize.compact()


def export_cy(tables):
    holding(tables, "cy")


def export_cy_and_forget_the_log(tables):
    export_cy(tables)
    for name in everything(tables):
        table = DeltaTable(f"{tables}/{name}")
        table.alter.set_table_properties({"delta.logRetentionDuration": "interval 0 seconds"})
        table.create_checkpoint()
        table.cleanup_metadata()


@pytest.mark.parametrize("meanwhile", [export_cy, export_cy_and_forget_the_log, optimize])
@pytest.mark.parametrize(
    ("owner", "step"), [(delta.Table, "_unused_files"), (delta.Table, "_fence"), (delta, "suppress")]
)
def test_a_frozen_erasure_deletes_nothing_of_a_later_version(tables, owner, step, meanwhile):
    warehouse = holding(tables, "ann", "al", "bob")
    original = getattr(owner, step)

    def after_a_pause(*arguments):
        pause.stop()
        meanwhile(tables)
        return original(*arguments)

    (pause := patch.object(owner, step, after_a_pause)).start()
    with suppress(ItemfoldError):
        warehouse.commit(erasure("bob"), {}, CHOICES)
    assert getattr(owner, step) is original
    assert sessions_in(tables) == [{"ann", "al"} | (set() if meanwhile is optimize else {"cy"})] * 5
    Warehouse(tables).tidy()
    assert not Warehouse(tables).has_erased_files
    assert "://" in tables or not files_with("bob", tables)


def test_a_commit_that_began_before_files_were_deleted_fails_though_it_retries(tables):
    warehouse = holding(tables, "ann")
    outside = DeltaTable(f"{tables}/items")
    warehouse.tables["items"]._fence()
    with pytest.raises(CommitFailedError):
        write_deltalake(outside, outside.to_pyarrow_dataset().to_table(), mode="append")


def test_an_export_goes_on_after_an_outside_optimize(tables):
    warehouse = holding(tables, "ann", "al", "bob")
    optimize(tables)
    warehouse.commit(erasure("bob"), {}, CHOICES)
    assert sessions_in(tables) == [{"ann", "al"}] * 5 and not warehouse.has_erased_files


def test_a_writer_from_before_an_erasure_can_add_to_no_table(tmp_path):
    warehouse, stale = holding(tmp_path, "ann"), Warehouse(str(tmp_path))
    warehouse.commit(erasure("bob"), {}, CHOICES)
    for table in stale.tables.values():
        with pytest.raises(ItemfoldError, match="another process"):
            table.write([{"session": "bob"}], [], {})


def test_an_erasure_reaches_what_a_crashed_writer_left(tmp_path):
    warehouse = holding(tmp_path, "ann")
    (tmp_path / "items/part-00000-half.parquet#1").write_text("I am bob")
    (tmp_path / "items/part-00000-whole.parquet").write_text("I am bob")
    warehouse.commit(erasure("bob"), {}, CHOICES)
    assert not files_with("bob", tmp_path) and rows(tmp_path, "items")


def test_without_an_erasure_leftovers_go_after_an_hour_and_replaced_files_stay_as_long(tmp_path):
    holding(tmp_path, "ann", "al")
    optimize(tmp_path)
    kept = {*(tmp_path / "items").glob("*.parquet"), tmp_path / "items/new.parquet"}
    for path in (*kept, tmp_path / "items/old.parquet", tmp_path / "items/old.parquet#1"):
        path.touch()
        if path.stem != "new":
            os.utime(path, (0, 0))
    Warehouse(str(tmp_path)).tidy()
    assert set((tmp_path / "items").glob("*.parquet*")) == kept
