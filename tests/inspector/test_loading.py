"""`inspect` serves a home's newest sessions while it loads the rest."""

import asyncio
import json
import os
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest
from aiohttp.test_utils import TestClient, TestServer

from itemfold.cache.database import open_database
from itemfold.cache.http.access import Access
from itemfold.cache.http.api import Api
from itemfold.cache.lag import LagTracker, Loading
from itemfold.cache.loading import Loader
from itemfold.cli.ordering import newest_first
from itemfold.cli.outputs import EventFiles
from itemfold.observe.metrics import CacheMetrics
from itemfold.wire.decoding import WITH_ACTIVITY
from tests.bench.home import write_home
from tests.capture.journey import Journey
from tests.cli.support import run
from tests.inspector.process import inspecting
from tests.support.waiting import wait_until


def events(home, order=None):
    return list(EventFiles.at([home], WITH_ACTIVITY).events(order=order))


def sessions_of(found):
    return list(dict.fromkeys(event.session for _, event in found))


def by_session(found):
    return sorted(found, key=lambda pair: pair[1].session)


def test_the_latest_written_and_the_latest_begun_come_first_with_the_same_events(tmp_path):
    write_home(tmp_path, 4, turns=1)
    for path, written in zip(sorted(tmp_path.rglob("*.jsonl")), (9, 2, 3, 4), strict=True):
        os.utime(path, (written, written))
    in_order, reordered = events(tmp_path), events(tmp_path, newest_first)
    resumed, second, third, newest = sessions_of(in_order)
    assert sessions_of(reordered) == [resumed, newest, third, second]
    assert by_session(reordered) == by_session(in_order)


@pytest.mark.parametrize("seed", range(5))
def test_the_threads_of_one_session_keep_their_order(tmp_path, seed):
    home = Journey(tmp_path, seed).run(steps=14).home
    assert by_session(events(home, newest_first)) == by_session(events(home))


async def test_what_is_not_whole_yet_is_neither_complete_nor_unknown(tmp_path):
    write_home(tmp_path, 3, turns=1)
    found, lag = events(tmp_path), LagTracker()
    whole, half, waiting = sessions_of(found)
    with open_database() as database:
        loader = Loader(database, iter(found), lag, lambda: Loading(2, 3))
        async with TestClient(TestServer(Api(database, lag, CacheMetrics(), Access()).application())) as client:

            async def get(path):
                return await (await client.get(f"/v1/sessions{path}")).json()

            async def verdicts():
                histories = [await get(f"/{session}/history?wait_ms=0") for session in (whole, half, waiting, "other")]
                return [history.get("verdict") or history["error"] for history in histories]

            loader.load(max(at for at, (_, event) in enumerate(found) if event.session == half))
            assert await verdicts() == ["complete", "incomplete", "cache_behind", "cache_behind"]
            assert ((await get(""))["loading"], (await client.get("/readyz")).status) == ({"file": 2, "files": 3}, 503)

            await loader.load_the_rest(asyncio.Event())
            assert await verdicts() == ["complete", "complete", "complete", "unknown_session"]
            assert ("loading" in await get(""), (await client.get("/readyz")).status) == (False, 200)


def test_in_the_end_it_lists_what_sessions_does(tmp_path):
    write_home(tmp_path, 5, turns=4)  # More events than are loaded before it serves.

    def is_ready():
        try:
            return urlopen(f"{url}readyz").close() is None
        except HTTPError:
            return False

    with inspecting(tmp_path) as url:
        wait_until(is_ready, "the loading")
        with urlopen(f"{url}v1/sessions") as response:
            assert json.load(response) == json.loads(run("sessions", tmp_path, "--json").stdout)
        with urlopen(f"{url}v1/sessions?search=the") as response:
            page = json.load(response)
        assert page == json.loads(run("sessions", tmp_path, "--search", "the", "--json").stdout)
        assert [bool(summary["hits"]) for summary in page["sessions"]] == [True] * 5
