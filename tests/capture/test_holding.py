"""A thread that waits for its rollout or for Kafka holds back its own messages, and no others."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest
from aiohttp import web

from itemfold.capture.following import follower
from itemfold.capture.publisher import Connection, Publisher
from itemfold.capture.spooling import sink
from itemfold.capture.transports.sockets import Address, SocketRelay
from itemfold.observe.http import quiet_runner
from tests.capture.journey import Journey, Thread
from tests.capture.support import line, notification, raw_item, read_lines, request, thread_started
from tests.support.waiting import wait_until

PATIENT_TAP = """
from itemfold.capture.following import follower
from itemfold.cli.main import main
follower.END_SECONDS = 3600
main()
"""


class SlowRollout:
    """A thread whose turn ends on the wire, and in its file only when the test says so."""

    def __init__(self, folder):
        self.thread = thread = Thread(Journey(folder, 0).run(steps=0))
        thread.write("event_msg", type="task_started", turn_id="turn")
        self.request = request(1, "thread/start")
        self.opening = [
            {"id": 1, "result": {"thread": {"id": thread.id, "path": str(thread.path)}}},
            notification("turn/started", thread.id, turn={"id": "turn"}),
            thread_started("other"),
        ]
        self.end = notification("turn/completed", thread.id, turn={"id": "turn", "status": "completed"})
        self.later = notification("thread/status/changed", thread.id)

    def write_the_end(self):
        self.thread.write("event_msg", type="task_complete", turn_id="turn")


def test_a_publisher_goes_on_with_other_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(follower, "END_SECONDS", 3600)
    slow, out = SlowRollout(tmp_path), tmp_path / "out.jsonl"
    with Publisher(out) as publisher, ThreadPoolExecutor() as pool:
        publisher.observe("client", line(slow.request))
        for message in slow.opening:
            publisher.observe("server", line(message))
        ending = pool.submit(publisher.observe, "server", line(slow.end))
        wait_until(lambda: not publisher.is_settled(slow.thread.id), "the end to be held")

        publisher.observe("server", line(raw_item("beside", "other")))

        assert (read_lines(out)[-1]["message"], ending.done()) == (raw_item("beside", "other"), False)
        slow.write_the_end()
        ending.result(60)
        assert [each["message"] for each in read_lines(out)].count(slow.end) == 1


def test_a_tap_passes_other_threads_on_and_keeps_the_order_within_each(tmp_path):
    slow, beside = SlowRollout(tmp_path), raw_item("beside", "other")
    command = [sys.executable, "-c", PATIENT_TAP, "tap", "--out", tmp_path / "out.jsonl", "cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as tap:
        passing, held = [slow.request, *slow.opening], [slow.end, slow.later, {"method": "of/no/thread"}]
        tap.stdin.write(b"".join(map(line, [*passing, *held, beside])))

        assert [json.loads(tap.stdout.readline()) for _ in range(5)] == [*passing, beside]
        slow.write_the_end()
        assert [json.loads(tap.stdout.readline()) for _ in held] == held


async def test_a_socket_tap_does_the_same(tmp_path, monkeypatch):
    async def echo(asked):
        await (server := web.WebSocketResponse()).prepare(asked)
        async for message in server:
            await server.send_str(message.data)
        return server

    monkeypatch.setattr(follower, "END_SECONDS", 3600)
    monkeypatch.chdir(tmp_path)
    slow, beside, app = SlowRollout(tmp_path), raw_item("beside", "other"), web.Application()
    app.router.add_get("/", echo)
    with Publisher(tmp_path / "out.jsonl") as publisher:
        relay = SocketRelay(Address.parse("unix://up"), publisher)
        async with quiet_runner(app) as runner, relay.listening(Address.parse("unix://tap")):
            await web.UnixSite(runner, "up").start()
            async with aiohttp.ClientSession(connector=aiohttp.UnixConnector("tap")) as http:
                client = await http.ws_connect("ws://localhost/")
                passing = [slow.request, *slow.opening]
                for message in (*passing, slow.end, slow.later, beside):
                    await client.send_json(message)

                assert [await client.receive_json() for _ in range(5)] == [*passing, beside]
                slow.write_the_end()
                assert [await client.receive_json() for _ in range(2)] == [slow.end, slow.later]
                await client.close()


def end_of(turn):
    return line(notification("turn/completed", turn={"id": turn, "status": "completed"}))


def test_kafka_has_a_turn_by_the_time_that_its_end_may_be_passed_on(deployment, tmp_path, monkeypatch):
    monkeypatch.setattr(sink, "DELIVERY_SECONDS", 3600)
    with Publisher(deployment.create_topics().connection, session="s", spool_dir=tmp_path) as publisher:
        publisher.observe("server", line(raw_item("hi")))
        publisher.observe("server", end_of("turn"))
        publisher.close(0)

    assert [event["method"] for event in deployment.events("raw")] == ["rawResponseItem/completed", "turn/completed"]


@pytest.fixture
def silent_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def test_only_the_first_turn_of_an_outage_waits_even_with_a_process_for_each(silent_port, tmp_path, monkeypatch):
    monkeypatch.setattr(sink, "DELIVERY_SECONDS", 0.3)
    first = Publisher(Connection(silent_port), session="s", spool_dir=tmp_path)
    first.observe("server", end_of("one"))
    first.close(0)

    second = Publisher(Connection(silent_port), session="s", spool_dir=tmp_path)
    assert second.offer("server", end_of("two")) is None
    second.close(0)
