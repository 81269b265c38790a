"""A live feed, and coming back to it."""

import asyncio
import random
import socket

import pytest

from itemfold.cache import activity_buffer
from itemfold.cache.http import feed as feeds
from itemfold.cache.http import streams
from tests.cache.live import exchange, replica, say_in_pieces


@pytest.fixture
def streaming(chat):
    chat.start_turn()
    chat.view("started", "agentMessage", "m", text="")
    return chat


@pytest.mark.parametrize("in_memory", [True, False])
async def test_a_client_that_keeps_changing_replicas_misses_and_repeats_nothing(
    served, streaming, in_memory, monkeypatch
):
    monkeypatch.setattr(activity_buffer, "SECONDS", 10 if in_memory else -1)
    chance, pieces = random.Random(1), [f"{number}\n\ndata: " for number in range(60)]
    say_in_pieces(streaming, "m", *pieces[:5])
    transcript = await served.transcript(streaming)
    cursor, text = transcript["cursor"], transcript["turns"][0]["entries"][0]["item"]["text"]
    async with replica() as other:
        other.read(streaming)
        for start in range(5, 60, 5):
            say_in_pieces(streaming, "m", *pieces[start : start + 5])
            feed = await (chosen := chance.choice([served, other])).follow(cursor)  # It may be behind the cursor.
            chosen.read(streaming)
            chosen.buffer.trim()
            for _ in range(chance.randint(1, 5) if start < 55 else 60 - text.count("data")):
                text += (await feed.next())["params"]["delta"]
            cursor = feed.cursor
            feed.response.close()
    assert text == "".join(pieces)


async def test_one_that_keeps_up_gets_every_fragment_and_the_end_before_the_close(served, streaming):
    feed = await served.follow((await served.transcript(streaming))["cursor"])
    say_in_pieces(streaming, "m", "a", "b")
    streaming.view("completed", "agentMessage", "m", text="ab")
    streaming.harness("sessionClosed")
    served.read(streaming)
    methods = [(await feed.next())["method"] for _ in range(4)]
    assert methods == [*["item/agentMessage/delta"] * 2, "item/completed", "harness/sessionClosed"]
    assert await feed.next() == "closed"
    late = await served.follow((await served.transcript(streaming))["cursor"])
    assert await late.next() == "closed"


async def test_a_cursor_that_is_too_old_is_told_to_reload(served, chat, monkeypatch):
    monkeypatch.setattr(activity_buffer, "SECONDS", -1)
    monkeypatch.setattr(feeds, "MOST_BEHIND", 10)
    cursors = []
    for prompt in ("one", "two", "three"):
        exchange(chat, prompt)
        cursors.append((await served.transcript(chat))["cursor"])
    served.buffer.trim()
    assert (await (await served.follow(cursors[1])).next())["method"] == "turn/started"
    assert [await (await served.follow(cursor)).next() for cursor in (cursors[0], "other-epoch:3")] == ["reload"] * 2
    assert (await served.follow("nonsense")).response.status == 400

    exchange(chat, "four")
    del chat.emitted[-3]  # Lost to retention.
    served.read(chat)
    served.buffer.trim()
    assert await (await served.follow(cursors[2])).next() == "reload"


async def test_a_client_that_never_reads_is_dropped_and_holds_up_nobody(served, streaming, monkeypatch):
    monkeypatch.setattr(streams, "CHUNK_SECONDS", 0.5)
    cursor = (await served.transcript(streaming))["cursor"]
    with socket.create_connection(("127.0.0.1", served.client.port)) as stalled:
        stalled.sendall(f"GET /v1/sessions/chat/activity?after={cursor} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        feed = await served.follow(cursor)
        for _ in range(300):
            say_in_pieces(streaming, "m", "x" * 50_000)
            served.read(streaming)
            assert len((await feed.next())["params"]["delta"]) == 50_000
        while 'ended_total{reason="slow"} 1' not in await (await served.client.get("/metrics")).text():
            await asyncio.sleep(0.05)
