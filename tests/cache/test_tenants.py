"""Tokens that are limited to a session or to labels."""

import re
import time

import jwt
import pytest

from itemfold.cache.http.access import Access
from itemfold.cache.http.openapi import description
from itemfold.cache.http.tokens import LATE_SECONDS
from tests.cache.live import exchange, labelled_chat, replica
from tests.cache.stories import user
from tests.cli.support import run

KEY, PREVIOUS_KEY = "k" * 64, "p" * 64
GUARDED = [path for path, route in description()["paths"].items() if route["get"].get("security") != []]
GUARDED.remove("/v1/archive")  # It is for no tenant.
GUARDED.remove("/v1/status")  # It names no session.


def bearer(*flags):
    return {"Authorization": f"Bearer {run('token', *flags, env={'ITEMFOLD_SIGNING_KEY': KEY}).stdout.strip()}"}


def signed(key=KEY, **claims):
    return {"Authorization": f"Bearer {jwt.encode({'aud': 'itemfold', 'exp': time.time() + 600} | claims, key)}"}


@pytest.fixture
async def cache(tmp_path):
    async with replica(tmp_path, Access("sesame", KEY, ["https://app.invalid"], PREVIOUS_KEY)) as running:
        running.chats = {
            "ours": labelled_chat("ours", tenant="acme"),
            "theirs": labelled_chat("theirs", tenant="other"),
        }
        for session, chat in running.chats.items():
            chat.thread = f"of-{session}"
            chat.play(user("hi"))
            running.read(chat)
        yield running


async def ask(cache, route, session, headers):
    """The status and the body's start. A parameter of a new kind fails here."""
    public_id = cache.chats[session].of("item.added", "item_id")[0] if session in cache.chats else "none"
    async with cache.client.get(
        route.format(id=session, public_id=public_id, thread_id=f"of-{session}"), headers=headers
    ) as response:
        return response.status, await response.content.readany()


@pytest.mark.parametrize("route", GUARDED)
@pytest.mark.parametrize("limit", [("--label", "tenant=acme"), ("--session", "ours")])
async def test_on_every_route_anothers_session_is_like_one_that_does_not_exist(cache, route, limit):
    cache.lag.half_stored["items", 0] = {"theirs"}
    own, foreign, absent = [await ask(cache, route, session, bearer(*limit)) for session in ("ours", "theirs", "never")]
    cache.lag.half_stored.clear()
    assert (own[0], foreign) == (200, absent)
    assert b"theirs" not in own[1] + foreign[1]
    waits = route.endswith(("/activity", "/ag-ui"))
    assert foreign[0] == (200 if waits else 404) if "{" in route else b"ours" in own[1]
    assert (await ask(cache, route, "theirs", {"Authorization": "Bearer sesame"}))[0] == 200
    assert (await ask(cache, route, "ours", {}))[0] == 401


async def test_a_filter_cannot_widen_a_token(cache):
    for query in ("label=tenant%3Dother", "session=theirs", "search=theirs"):
        assert await ask(cache, f"/v1/sessions?{query}", "", bearer("--session", "ours")) == (
            200,
            b'{"sessions":[],"next":null}',
        )


@pytest.mark.parametrize(
    "change",
    [
        {"exp": 1},
        {"exp": None},
        {"nbf": 2**40},
        {"labels": {"tenant": ["acme"]}},
        {"session": True},
        {"aud": "other"},
        {"labels": {}},
        {"labels": None},
        {"labels": "tenant=acme"},
        {"session": ""},
        {"key": "x" * 64},
        {"algorithm": "HS512"},
        {"algorithm": "none", "key": None},
    ],
    ids=str,
)
async def test_a_token_that_is_not_exactly_right_opens_nothing(cache, change):
    async def status(key, algorithm, **claims):
        token = jwt.encode({name: claim for name, claim in claims.items() if claim is not None}, key, algorithm)
        return (await ask(cache, "/v1/sessions", "", {"Authorization": f"Bearer {token}"}))[0]

    right = {"key": KEY, "algorithm": "HS256", "aud": "itemfold", "exp": time.time() + 60, "labels": {"tenant": "acme"}}
    assert (await status(**right), await status(**right | change)) == (200, 401)


@pytest.mark.parametrize(
    "claims",
    [
        {"session": "7", "sub": 4711, "jti": 1},
        {"session": 7},
        {"labels": {"user": 4711, "paying": True}},
        {"session": "7", "key": PREVIOUS_KEY},
    ],
    ids=str,
)
async def test_numbers_a_clock_that_is_ahead_and_the_previous_key_are_fine(cache, claims):
    chat = labelled_chat("7", user="4711", paying="true")
    chat.play(user("hi"))
    cache.read(chat)
    headers = signed(nbf=time.time() + 30, iat=time.time() + 30, **claims)
    assert [(await ask(cache, "/v1/sessions/{id}/history", s, headers))[0] for s in ("7", "ours")] == [200, 404]


async def test_a_feed_ends_when_its_token_does(cache):
    feed = await cache.follow(session="ours", **signed(session="ours", exp=time.time() + 2 - LATE_SECONDS))
    assert await feed.next() == "expired"


async def test_a_feed_never_goes_on_into_another_tenants_use_of_the_same_id(cache):
    feed, chat = await cache.follow(session="ours", **bearer("--label", "tenant=acme")), cache.chats["ours"]
    chat.harness("sessionClosed")
    chat.harness("labels", labels={"tenant": "other"})
    exchange(chat, "not for acme")
    cache.read(chat)
    assert re.findall(r"^event: (.*)|(not for acme)", await feed.response.text(), re.M) == [("closed", "")]


async def test_only_the_listed_origins_may_call_from_a_browser(cache):
    for origin, allowed in (("https://app.invalid", "https://app.invalid"), ("https://other.invalid", None)):
        for method in ("OPTIONS", "GET"):
            response = await cache.client.request(method, "/v1/sessions", headers={"Origin": origin})
            assert response.headers.get("Access-Control-Allow-Origin") == allowed
