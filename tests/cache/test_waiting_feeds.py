"""Both feeds before a session begins, for other tenants and after an erasure, and the turn ids of Codex's clients."""

import asyncio
import json
import time

import pytest

from itemfold.cache import activity_buffer
from itemfold.cache.ag_ui.runs import Runs
from itemfold.cache.http import ag_ui, feed, streams
from itemfold.cache.http.access import Access
from itemfold.cache.http.tokens import LATE_SECONDS
from itemfold.cache.lag import Backlog
from itemfold.wire.session_ids import diverted_id
from tests.cache.live import Feed, exchange, labelled_chat, replica, say_in_pieces
from tests.cache.stories import user
from tests.cache.test_tenants import KEY, signed

both_feeds = pytest.mark.parametrize("route", ["activity", "ag-ui"])


@pytest.fixture(autouse=True)
def short_graces(monkeypatch):
    monkeypatch.setattr(ag_ui, "OTHER_TOPIC_SECONDS", 0.1)


@pytest.fixture
async def cache(tmp_path):
    async with replica(tmp_path, Access(None, KEY)) as running:
        yield running


async def opened(cache, route, **claims):
    """A feed that has sent its first lines."""
    response = await cache.client.get(f"/v1/sessions/chat/{route}", headers=signed(**claims) if claims else {})
    assert response.status == 200
    await response.content.readuntil(b"\n\n")
    return response


async def events_of(response):
    return [json.loads(line[6:]) for line in (await response.text()).split("\n") if line.startswith("data: ")]


def split(chat):
    """The chat's events on `activity`, and the rest."""
    topics = ("activity",), ("items", "identities")
    return [[pair for pair in chat.emitted if pair[0] in names] for names in topics]


@both_feeds
@pytest.mark.parametrize("limit", [{}, {"session": "chat"}], ids=["labels", "labels and session"])
async def test_a_feed_waits_past_another_tenants_use_of_the_id_for_its_own(cache, route, limit):
    response = await opened(cache, route, labels={"tenant": "b"}, **limit)
    for session, tenant in (("chat", "a"), (diverted_id("chat", {"tenant": "b"}), "b")):
        exchange(chat := labelled_chat(session, tenant=tenant), f"said by {tenant}")
        cache.read(chat)
        await cache.client.get("/healthz")  # The feed has its turn.
    assert b"said by a" not in await response.content.readuntil(b"said by b")


@both_feeds
async def test_anothers_session_an_erased_one_and_none_at_all_give_the_same_bytes(cache, route):
    claims = {"labels": {"tenant": "b"}, "exp": time.time() + 2 - LATE_SECONDS}
    theirs, erased = labelled_chat("theirs", tenant="a"), labelled_chat("erased", tenant="b")
    exchange(erased, "secret")
    cache.read(erased)
    erased.harness("sessionErased")
    cache.read(erased)
    paths = [f"/v1/sessions/{session}/{route}" for session in ("theirs", "erased", "never")]
    responses = [await cache.client.get(path, headers=signed(**claims)) for path in paths]
    exchange(theirs, "secret")
    cache.read(theirs)
    (body,) = {await response.text() for response in responses}
    assert "expired" in body


async def test_a_client_that_reconnects_before_its_first_event_misses_nothing(served, chat):
    waiting = await served.follow()
    assert b"\nid: start\n" in await waiting.response.content.readuntil(b"\n\n")
    waiting.response.close()
    assert (await served.follow("an-epoch:3")).response.status == 404
    exchange(chat, "hi")
    served.read(chat)
    assert (await (await served.follow("start")).next())["seq"] == 0


async def test_a_turns_start_and_end_wait_for_the_id_that_its_client_has(served, chat, monkeypatch):
    monkeypatch.setattr(feed, "OTHER_TOPIC_SECONDS", 60)
    chat.play(user("one"))
    following = await served.follow((await served.transcript(chat))["cursor"])
    chat.emitted.clear()
    turn = chat.play(user("two"))
    for events in split(chat):
        served.take(events)
        await served.client.get("/healthz")
    assert [(await following.next())["provider_turn_id"] for _ in range(2)] == [turn, turn]
    turns = (await served.get("/v1/sessions/chat/transcript"))["turns"]
    assert [each["provider_turn_id"] for each in turns] == ["turn-1", turn]


@pytest.mark.parametrize("late", [0, 1], ids=["activity", "items"])
async def test_a_run_ends_only_when_both_topics_have_its_end(served, chat, late):
    chat.start_turn(user("hi"))
    chat.view("started", "agentMessage", "m", text="")
    say_in_pieces(chat, "m", "So ")
    served.read(chat)
    response = await opened(served, f"ag-ui?turn={chat.turn}")
    await response.content.readuntil(b"TEXT_MESSAGE_START")
    chat.emitted.clear()
    chat.view("completed", "agentMessage", "m", text="So far")
    chat.notify("turn/completed", turn={"id": chat.turn, "status": "failed", "error": {"message": "no quota"}})
    served.take(split(chat)[1 - late])
    assert (await served.get("/v1/sessions/chat/transcript"))["turns"][0]["ending"]
    served.take(split(chat)[late])
    events = await events_of(response)
    assert (events[0]["delta"], events[-1]) == ("far", {"type": "RUN_ERROR", "code": "failed", "message": "no quota"})


@pytest.mark.parametrize("in_memory", [True, False])
async def test_an_answer_streams_without_the_transcript_while_memory_has_it(served, chat, monkeypatch, in_memory):
    monkeypatch.setattr(activity_buffer, "SECONDS", 60 if in_memory else -1)
    monkeypatch.setattr(ag_ui, "RECHECK_SECONDS", 2**40)
    chat.start_turn()
    chat.view("started", "agentMessage", "m", text="So")
    served.read(chat)
    following = Feed(await opened(served, "ag-ui"))
    while (await following.next())["type"] != "TEXT_MESSAGE_START":
        pass
    for number in range(6):
        if number == 3 and in_memory:
            monkeypatch.delattr(Runs, "update")
        say_in_pieces(chat, "m", str(number))
        served.read(chat)
        served.buffer.trim()
        assert (await following.next())["delta"] == str(number)


async def test_a_run_ends_at_last_if_activity_never_has_its_end(served, chat, monkeypatch):
    monkeypatch.setattr(ag_ui, "SETTLING_SECONDS", 0.1)
    exchange(chat, "hi")
    activity, others = split(chat)
    served.take(activity[:-1] + others)
    assert (await events_of(await opened(served, "ag-ui?turn=turn-1")))[-1]["type"] == "RUN_FINISHED"


async def test_a_sub_agents_turn_never_shows_on_main_and_is_found_by_its_id(served, chat):
    exchange(chat, "delegate")
    served.read(chat)
    chat.emitted.clear()
    chat.new_thread(parentThreadId=chat.thread)
    turn = exchange(chat, "child's task")
    response = await opened(served, f"ag-ui?turn={turn}")
    for events in split(chat):
        served.take(events)
        turns = (await served.get("/v1/sessions/chat/transcript"))["turns"]
        assert [each["title"] for each in turns if each["timeline"] == "main"] == ["delegate"]
    assert [message["content"] for message in (await events_of(response))[1]["messages"]] == ["child's task", "ok"]


async def test_a_turn_that_was_reverted_is_not_waited_for(served, chat):
    chat.reply(chat.request("thread/revert", beforeTurnId=chat.play(user("one"))))
    chat.notify("thread/reverted")
    served.read(chat)
    assert [event["code"] for event in await events_of(await opened(served, "ag-ui?turn=turn-1"))] == ["gone"]


@pytest.mark.parametrize("cause", ["sessionErased", "sessionClosed", "backlog"])
async def test_ag_ui_ends_with_its_conversation_and_never_goes_on_into_the_next_owners(cache, cause):
    exchange(chat := labelled_chat("chat", tenant="a"), "ours")
    cache.read(chat)
    response = await opened(cache, "ag-ui", session="chat")
    await response.content.readuntil(b"RUN_FINISHED")
    if cause == "backlog":
        cache.lag.backlog = Backlog(frozenset({0}), 1)
    else:
        chat.harness(cause)
        chat.harness("labels", labels={"tenant": "b"})
    chat.fold({"method": "turn/started", "params": {"threadId": "theirs", "turn": {"id": "theirs"}}})
    cache.read(chat)
    assert [event["code"] for event in await events_of(response)] == ["behind" if cause == "backlog" else "gone"]


async def test_many_pages_on_one_session_each_get_all_of_it(served, chat):
    feeds = [Feed(await opened(served, "ag-ui")) for _ in range(50)]
    exchange(chat, "hi")
    served.read(chat)
    for _ in range(3):
        events = await asyncio.gather(*(each.next() for each in feeds))
        assert events == [events[0]] * 50
    assert events[0]["type"] == "RUN_FINISHED"


@both_feeds
async def test_feeds_that_wait_count_towards_the_limit(served, route, monkeypatch):
    monkeypatch.setattr(streams, "MAX_FEEDS", 1)
    async with await opened(served, route):
        assert (await served.get(f"/v1/sessions/chat/{route}"))["error"] == "busy"


@pytest.mark.parametrize("query", ["turn=", "turn=a&timeline=b", "after=1"])
async def test_a_query_that_ag_ui_cannot_follow_is_refused(served, query):
    assert (await served.client.post(f"/v1/sessions/chat/ag-ui?{query}")).status == 400


@pytest.mark.parametrize(("route", "ending"), [("activity", "event: closed"), ("ag-ui", '"code":"gone"')])
async def test_a_feed_on_a_token_with_only_the_id_ends_when_a_second_owner_asks_for_it(cache, route, ending):
    exchange(first := labelled_chat("chat", tenant="a"), "hi")
    cache.read(first)
    response = await opened(cache, route, session="chat", exp=time.time() + 10)
    exchange(second := labelled_chat(diverted_id("chat", {"tenant": "b"}), tenant="b"), "secret of b")
    exchange(first, "secret of a")
    cache.read(second)
    cache.read(first)
    rest = await response.text()
    assert (ending in rest, "secret" in rest) == (True, False)


async def test_many_pages_on_one_session_do_not_hold_up_anothers(served, monkeypatch):
    chats, updated, update = [labelled_chat("chat"), labelled_chat("other")], [], Runs.update
    monkeypatch.setattr(Runs, "update", lambda runs, *a, **k: updated.append(runs._thread_id) or update(runs, *a, **k))
    responses = [await served.client.get(f"/v1/sessions/{session}/ag-ui") for session in [*["chat"] * 20, "other"]]
    for chat in chats:
        exchange(chat, "hi")
        served.read(chat)
    await asyncio.gather(*(each.content.readuntil(b"RUN_FINISHED") for each in responses))
    assert updated.index("other") <= 2
