"""The routes, on a real socket, over a database that the test fills."""

import asyncio
from contextlib import AsyncExitStack

import jsonschema
import pytest
from aiohttp.test_utils import TestClient, TestServer
from openapi_spec_validator import validate
from yarl import URL

from itemfold.cache.database import open_database
from itemfold.cache.http.access import Access
from itemfold.cache.http.api import Api
from itemfold.cache.lag import LagTracker
from itemfold.cache.store import Store
from itemfold.observe.http import is_loopback
from itemfold.observe.metrics import CacheMetrics
from itemfold.wire.shapes import MAX_ID_LENGTH
from tests.cache.service import history_path
from tests.cache.stories import Story, apply, assistant, judgement, texts


class Cache:
    def __init__(self, database, token):
        self.store, self.lag, self.metrics = Store(database), LagTracker(), CacheMetrics()
        self.lag.caught_up()
        self.client = TestClient(TestServer(Api(database, self.lag, self.metrics, Access(token)).application()))

    def receive(self, records):
        apply(self.store, records)
        self.lag.announce({event.session for _, event in records})

    async def get(self, path, **headers):
        return await self.client.get(URL(path, encoded=True), headers=headers)

    async def history(self, session="chat", **query):
        return await (await self.get(history_path(session, **query))).json()


@pytest.fixture
async def start():
    async with AsyncExitStack() as stack:

        async def started(token=None):
            cache = Cache(stack.enter_context(open_database()), token)
            await stack.enter_async_context(cache.client)
            return cache

        yield started


@pytest.fixture
async def cache(start):
    return await start()


@pytest.fixture
def story():
    story = Story()
    story.add(assistant("one", id="msg_1"))
    return story


async def test_session_ids_stay_data(cache):
    sessions = ["a/b", "a%2Fb", "/history", "'; DROP TABLE items; --", '"{x}"', "会話 🎉", "a\nb", "a\0b", "?#+ "]
    sessions.append("🎉" * MAX_ID_LENGTH)
    for number, session in enumerate(sessions):
        story = Story(session, epoch=str(number))
        story.says(session)
        cache.receive(story.records())

    assert [texts(await cache.history(session)) for session in sessions] == [[session] for session in sessions]
    assert texts(await (await cache.get("/v1/sessions/a/b/history")).json()) == ["a/b"]
    assert (await cache.get("/v1/sessions/%ff/history?timeline=%ff")).status == 404


async def test_the_etag_changes_with_the_history_and_only_then(cache, story):
    cache.receive(story.records())
    known = {"If-None-Match": (await cache.get(history_path("chat"))).headers["ETag"]}

    story.end_turn("turn-1")
    cache.receive(story.records())
    assert (await cache.get(history_path("chat"), **known)).status == 304

    story.incomplete()
    cache.receive(story.records())
    assert (await cache.get(history_path("chat"), **known)).status == 200


@pytest.mark.parametrize("first", ["items", "identities"])
@pytest.mark.parametrize("by_public_id", [True, False])
async def test_after_turn_waits_for_the_turn_and_its_mappings(cache, story, first, by_public_id):
    public_id = story.end_turn("turn-1")
    answer = asyncio.create_task(cache.history(after_turn=public_id if by_public_id else "turn-1"))

    cache.receive([record for record in story.records() if record[0] == first])
    assert not (await asyncio.wait([answer], timeout=0.05))[0]
    cache.receive(story.records())

    assert await answer == {"items": [assistant("one", id="msg_1")], "verdict": "complete", "reasons": []}


async def test_a_turn_that_does_not_arrive_in_time_makes_the_history_incomplete(cache, story):
    story.end_turn("turn-1")
    story.public("turn", "turn-1")  # Another thread uses the id again, and has not finished.
    cache.receive(story.records())

    for turn in ("turn-1", "turn-2", ""):
        history = await cache.history(after_turn=turn, wait_ms=10)
        assert (texts(history), judgement(history)) == (["one"], ("incomplete", "turn_not_arrived"))


async def test_a_cache_that_is_behind_vouches_for_nothing(cache, story):
    story.end_turn("turn-1")
    cache.receive(story.records())
    cache.lag.problem = "catching up with Kafka"
    patient = asyncio.create_task(cache.history(after_turn="turn-1"))

    assert judgement(await cache.history()) == ("incomplete", "cache_behind")
    assert (await cache.get(history_path("unseen"))).status == 503
    cache.lag.caught_up()
    assert judgement(await patient) == ("complete",)


async def test_an_identity_maps_back_until_its_session_is_erased(cache, story):
    cache.receive(story.records())
    path = f"/v1/identities/{story.items[0].item_id}"

    assert await (await cache.get(path)).json() == {
        "public_id": story.items[0].item_id,
        "session": "chat",
        "kind": "item",
        "provider_id": "msg_1",
        "provider_thread_id": "thread-1",
        "provider_turn_id": None,
    }
    story.close("erased")
    cache.receive([("items", story.items[-1])])
    assert (await (await cache.get(path)).json())["error"] == "unknown_identity"


@pytest.mark.parametrize(
    ("query", "error"),
    [
        ({"timeline": "unheard-of"}, "unknown_timeline"),
        ({"afterTurn": "turn-1"}, "bad_request"),
        ({"wait_ms": "-1"}, "bad_request"),
        ({"wait_ms": "60001"}, "bad_request"),
        ({"wait_ms": "²"}, "bad_request"),
    ],
)
async def test_a_wrong_parameter_is_named(cache, story, query, error):
    cache.receive(story.records())

    assert (await cache.history(**query))["error"] == error
    assert cache.metrics.registry.get_sample_value("itemfold_cache_requests_total", {"status": "4xx"}) == 1


async def test_a_token_guards_everything_but_metrics_and_health(start, story):
    cache = await start("sesame")
    cache.receive(story.records())

    for path in (history_path("chat"), f"/v1/identities/{story.items[0].item_id}", "/openapi.json"):
        assert (await cache.get(path, Authorization="bearer sesame")).status == 200
        assert (await cache.get(path)).status == 401
        for wrong in ("Bearer sesam", "Bearer ", "Basic sesame", "Bearer sésame"):
            assert (await cache.get(path, Authorization=wrong)).status == 401
    assert [(await cache.get(path)).status for path in ("/metrics", "/healthz", "/readyz")] == [200, 200, 200]


async def test_without_a_token_the_host_header_must_name_loopback(cache):
    statuses = {"localhost:8464": 200, "[::1]:8464": 200, "[::1]": 200, "127.0.0.1": 200, "cache.invalid:8464": 403}

    assert {host: (await cache.get("/openapi.json", Host=host)).status for host in statuses} == statuses


def test_only_loopback_counts_as_loopback():
    assert all(map(is_loopback, ["127.0.0.1", "127.0.0.2", "::1", "localhost"]))
    assert not any(map(is_loopback, ["0.0.0.0", "::", "", "192.0.2.1", "localhost.invalid"]))


async def test_the_openapi_description_is_valid_and_true(cache, story):
    cache.receive(story.records())
    document = await (await cache.get("/openapi.json")).json()
    validate(document)

    routes = {resource.canonical for resource in cache.client.app.router.resources()}
    assert routes == {*document["paths"], "/openapi.json", "/", "/inspector/{file}"}
    for route, path in [
        ("/v1/sessions/{id}/history", history_path("chat", after_turn="turn-9", wait_ms=0)),
        ("/v1/sessions/{id}/history", history_path("unseen")),
        ("/v1/identities/{public_id}", f"/v1/identities/{story.items[0].item_id}"),
    ]:
        response = await cache.get(path)
        described = document["paths"][route]["get"]["responses"][str(response.status)]
        schema = described["content"][response.content_type]["schema"]
        jsonschema.validate(await response.json(), schema | {"components": document["components"]})
