"""The official client on a cache's routes, with no broker between the folder and the cache."""

import asyncio
import random
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from itemfold.cache.ag_ui.runs import Runs
from itemfold.cache.database import open_database
from itemfold.cache.scope import NotFound
from itemfold.cache.store import Store
from itemfold.cache.transcript.conversation import TranscriptBuilder
from itemfold.capture.files import expand, read_records
from itemfold.wire.decoding import WITH_ACTIVITY
from itemfold.wire.jsontext import encode
from tests.ag_ui.page import Page
from tests.cache.live import exchange, replica, say_in_pieces
from tests.cache.stories import apply, reasoning, user
from tests.core.chat import Chat

pytestmark = pytest.mark.browser
RECORDINGS = sorted((Path(__file__).parents[1] / "recordings").glob("*-v169.jsonl"))


@asynccontextmanager
async def following(folder, chat, query=""):
    """Give a page, and a function that lets the cache read the chat and waits for a condition."""
    async with replica(folder) as cache:
        cache.read(chat)
        with Page(url := cache.client.make_url(f"/v1/sessions/chat/ag-ui{query}")) as page:
            page.url = url

            async def until(condition):
                cache.read(chat)
                await asyncio.to_thread(page.until, condition)

            yield page, until


async def test_reasoning_an_approval_a_plan_and_a_failing_command(tmp_path):
    (chat := Chat(restoring=False)).start_turn()
    chat.show("userMessage", "u", content=[{"type": "text", "text": "a\n\ndata: b"}, {"type": "image", "url": "x"}])
    chat.view("started", "reasoning", "r", summary=[])
    chat.activity("item/reasoning/summaryTextDelta", itemId="r", summaryIndex=0, delta="First")
    async with following(tmp_path, chat) as (page, until):
        await until(lambda: page.shown == [("user", "a\n\ndata: b\n\n[image]"), ("reasoning", "First")])
        chat.activity("item/reasoning/summaryTextDelta", itemId="r", summaryIndex=1, delta="Second")
        await until(lambda: page.shown[-1] == ("reasoning", "First\n\nSecond"))
        chat.view("completed", "reasoning", "r", summary=["First", "Second"])
        call = chat.view("started", "commandExecution", "c", command="make")
        asking = {"threadId": chat.thread, "turnId": chat.turn, "itemId": "c"}
        chat.fold({"id": 1, "method": "item/commandExecution/requestApproval", "params": asking})
        await until(lambda: page.shown[-1][0] == "request")
        assert (page.shown[-1][1]["callId"], page.shown[-1][1]["outcome"]) == (call, "waiting")
        chat.view("completed", "commandExecution", "c", command="make", aggregatedOutput="no rule", exitCode=2)
        chat.activity("turn/plan/updated", plan=(plan := [{"step": "build", "status": "pending"}]))
        chat.end_turn()
        await until(lambda: page.ends == ["success"])
    shown = dict(page.shown)
    assert (shown["exec_command"], shown["tool"]) == ('{"command":"make"}', "no rule")
    assert (shown["request"]["outcome"], shown["todoList"]) == ("accepted", {"plan": plan})
    assert page.of("TOOL_CALL_RESULT")[0]["metadata"] == {"status": "failed", "exitCode": 2}
    assert len(page.of("MESSAGES_SNAPSHOT")) == 1


async def test_a_reverted_turn_leaves_the_page_and_a_closed_session_goes_on(tmp_path):
    (chat := Chat(restoring=False)).play(user("one"))
    second = chat.play(user("two"))
    async with following(tmp_path, chat) as (page, until):
        await until(lambda: page.shown == [("user", "one"), ("user", "two")])
        chat.reply(chat.request("thread/revert", beforeTurnId=second))
        chat.notify("thread/reverted")
        await until(lambda: page.shown == [("user", "one")])
        chat.harness("sessionClosed")
        exchange(chat, "three")
        await until(lambda: page.shown == [("user", "one"), ("user", "three"), ("assistant", "ok")])


async def test_a_past_that_is_too_large_for_one_event_arrives_whole_and_again_on_reconnecting(tmp_path):
    chat, answer = Chat(restoring=False), "🦉" * 200_000
    for number in range(15):
        exchange(chat, str(number), answer)
    chat.start_turn(reasoning("r") | {"summary": [{"type": "summary_text", "text": "hm"}]})
    chat.view("started", "agentMessage", "m", text="")
    say_in_pieces(chat, "m", "So ")
    async with following(tmp_path, chat, f"?turn={chat.turn}") as (page, until):
        await until(lambda: page.shown[-1:] == [("assistant", "So ")])
        page.connect(page.url)  # It posts all that it has.
        await until(lambda: len(page.of("RUN_STARTED")) == 2)
        chat.view("completed", "agentMessage", "m", text="So far")
        chat.end_turn()
        await until(lambda: page.ends and page.has_ended)
    past = [pair for number in range(15) for pair in (("user", str(number)), ("assistant", 2 * len(answer)))]
    assert page.shown == [*past, ("reasoning", "hm"), ("assistant", "So far")]


def followed_and_reloaded(recording, chance):
    """The events of a client that follows while the topics are read at uneven paces, and of one that comes after."""
    chat = Chat(restoring=False)
    for record in read_records(expand([recording]), "chat"):
        chat.take(record)
    unread = [[pair for pair in chat.emitted if pair[0] == topic] for topic in WITH_ACTIVITY]
    runs, events = Runs("chat", None, None), []
    with open_database() as database:
        while unread := [topic for topic in unread if topic]:
            topic, count = chance.choice(unread), chance.randint(1, 6)
            apply(Store(database), topic[:count])
            del topic[:count]
            try:
                builder = TranscriptBuilder(database, "chat", is_live=True)
            except NotFound:
                continue
            events += runs.update(builder, if_settled=chance.random() < 0.9)
        assert not runs.is_unsettled
        return events, list(Runs("chat", None, None).update(builder, if_settled=True))


@pytest.mark.parametrize("seed", range(2))
async def test_however_the_topics_interleave_a_page_that_followed_has_what_a_new_one_gets(seed):
    async def replay(request):
        lines = (b"data: %b\n\n" % encode(event) for event in streams[request.path])
        return web.Response(body=b"".join(lines), content_type="text/event-stream")

    async def messages(path):
        page.has_ended = False
        page.connect(server.make_url(path), messages=[])
        await asyncio.to_thread(page.until, lambda: page.has_ended)
        return page.messages

    async with RawTestServer(replay) as server:
        with Page() as page:
            for recording in RECORDINGS:
                pair = followed_and_reloaded(recording, random.Random(seed))
                streams = dict(zip(("/followed", "/reloaded"), pair, strict=True))
                assert await messages("/followed") == await messages("/reloaded") != [], recording.name
