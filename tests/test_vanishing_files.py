"""Codex, a person or another replica can remove a file or a folder while it is being listed."""

import asyncio
import errno
import json
import os
import shutil
from contextlib import aclosing, nullcontext

import pytest

from itemfold.blobs.store import Blobs
from itemfold.capture.files import expand
from itemfold.capture.rollouts.files import Home
from itemfold.capture.watching.watch import changes
from itemfold.wire.references import LONG
from tests.support.disk import files_with

THREAD = "019a0000-0000-7000-8000-000000000000"
TIME = "2026-01-10T00:00:00Z"
HEADER = json.dumps(
    {"timestamp": TIME, "type": "session_meta", "payload": {"id": THREAD, "timestamp": TIME, "cwd": "text"}}
)


class Listing(nullcontext):
    def __init__(self, entries):
        super().__init__(self)
        self._entries = iter(entries)

    def __iter__(self):
        return self

    def __next__(self):
        return next(self._entries)


@pytest.fixture
def vanish(monkeypatch):
    """A folder goes just before it is read, and a file just after its folder was."""

    def arrange(doomed):
        def scandir(path, real=os.scandir):
            if os.fspath(path) == str(doomed):
                monkeypatch.undo()
                shutil.rmtree(doomed)
            with real(path) as listing:
                entries = list(listing)
            if os.fspath(path) == str(doomed.parent) and doomed.is_file():
                doomed.unlink()
            return Listing(entries)

        monkeypatch.setattr(os, "scandir", scandir)

    return arrange


async def watched(home):
    async with aclosing(changes(home, asyncio.Event())) as ticks:
        return await anext(ticks)


EVERY_SEARCH = pytest.mark.parametrize(
    "found",
    [
        pytest.param(lambda home: expand([home]), id="backfill"),
        pytest.param(lambda home: [each.path for each in Home(home, 1000).rollouts_of(THREAD)], id="tap"),
        pytest.param(lambda home: asyncio.run(watched(home)), id="follow"),
        pytest.param(lambda home: files_with("text", home), id="search"),
    ],
)


@EVERY_SEARCH
def test_the_other_rollouts_are_found_when_a_day_is_removed(tmp_path, vanish, found):
    old, kept = (tmp_path / f"sessions/2026/01/{day}/rollout-2026-01-{day}T00-00-00-{THREAD}.jsonl" for day in (10, 11))
    for path in (old, kept):
        path.parent.mkdir(parents=True)
        path.write_text(HEADER)
    vanish(old.parent)
    assert found(tmp_path) == [kept]


@EVERY_SEARCH
def test_a_disk_error_is_not_taken_for_a_removed_folder(tmp_path, monkeypatch, found):
    (day := tmp_path / "sessions/2026/01/10").mkdir(parents=True)

    def scandir(path, real=os.scandir):
        if os.fspath(path) == str(day):
            raise OSError(errno.EIO, "the disk failed")
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(OSError, match="the disk failed"):
        found(tmp_path)


@pytest.mark.parametrize(("doomed", "deleted"), [("*", 0), ("*/*", 1)])
def test_blobs_are_deleted_while_another_replica_deletes_them(tmp_path, vanish, doomed, deleted):
    blobs = Blobs(tmp_path)
    blobs.offload("s", b'{"params": ["%s", "%s"]}' % (b"a" * (LONG + 1), b"b" * (LONG + 1)))
    vanish(next(tmp_path.glob(doomed)))
    assert blobs.delete("s") == deleted
    assert not blobs.has_any("s")
