"""The gate in front of a server whose notifications come as late as they can."""

import json
import queue

import pytest

from itemfold.capture.publisher import Publisher
from itemfold.capture.transports.interceptor import Wires
from itemfold.cli.file_source import FileSource
from itemfold.restore.gate import RestoreGate
from itemfold.restore.restorer import Restorer
from tests.capture.support import line as message_line
from tests.capture.support import request
from tests.restore.test_command import NAME, THREAD, TURN, folded, header, line, turn

CHILD = "01a2c482-c67a-7190-b05e-a66bef5bffc5"


class SlowServer:
    """Answers at once, but sends the notifications about a request only once it has answered `delay` later ones."""

    def __init__(self, delay):
        self.delay = delay
        self.archived, self.late, self.seen_by_client = set(), [], []

    def take(self, request_line):
        asked = json.loads(request_line)
        thread, news = asked["params"].get("threadId"), []
        if asked["method"] == "thread/archive":
            self.archived |= {thread, CHILD}
            news = [{"method": "thread/archived", "params": {"threadId": each}} for each in (thread, CHILD)]
        elif asked["method"] == "thread/unarchive":
            self.archived.remove(thread)
            news = [{"method": "thread/unarchived", "params": {"threadId": thread}}]
        self.send({"id": asked["id"], "result": {"data": [THREAD]}})
        self.late.append(news)
        self.notify(keep=self.delay)

    def notify(self, keep):
        while len(self.late) > keep:
            for message in self.late.pop(0):
                self.send(message)

    def send(self, message):
        if not self.gate.hides(message_line(message)):
            self.seen_by_client.append(message)


@pytest.mark.parametrize("delay", [0, 1, 2])
def test_an_older_copy_is_unloaded_unnoticed_however_late_the_notifications_come(tmp_path, monkeypatch, delay):
    older, home = header() + turn(TURN, "one"), tmp_path / "home"
    source = folded(tmp_path, older + turn(TURN[:-1] + "c", "two"))
    (rollout := home / NAME).parent.mkdir(parents=True)
    rollout.write_bytes(older)
    child = line("session_meta", id=CHILD, timestamp="2026-12-30T01:14:00Z", parent_thread_id=THREAD)
    (home / NAME.replace(THREAD, CHILD)).write_bytes(child)
    monkeypatch.setenv("CODEX_HOME", str(home))
    server, passed = SlowServer(delay), queue.Queue()
    resume = message_line(request(1, "thread/resume", threadId=THREAD))

    with Publisher(tmp_path / "out.jsonl") as publisher:
        restorer, wires = Restorer(FileSource(source, None), False, 0), Wires(passed.put, server.take, passed.put)
        server.gate = RestoreGate(restorer, publisher, {}, wires)
        assert server.gate.holds(resume)
        assert passed.get(timeout=60) == resume
    server.notify(keep=0)

    assert (server.archived, server.seen_by_client) == (set(), [])
    assert b"two" in rollout.read_bytes()
