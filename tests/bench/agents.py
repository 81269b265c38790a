"""Real App Servers that stream behind taps, and the clients that watch them through the cache."""

import json
import os
import re
import threading
import time
import urllib.request
from collections import Counter
from contextlib import suppress
from http.client import HTTPException

import psutil

from tests.bench.meter import verify
from tests.cache.service import history_path
from tests.support.appserver import AppServer, say, stream
from tests.support.deployment import ITEMFOLD

DELTAS_A_SECOND = 60
SAID_AT = re.compile(rb"<(\d+)>")


def now_ms():
    return time.monotonic() * 1000


def script(shown):
    """The prompt is how many deltas to stream. Each has the time at which it was due."""

    def paced(deltas):
        start = now_ms()
        for number in range(deltas):
            due = start + 1000 * number / DELTAS_A_SECOND
            time.sleep(max(due - now_ms(), 0) / 1000)
            yield f"<{due:.0f}>"

    deltas = int(shown[-1]["content"][0]["text"])
    return [stream(paced(deltas)) if deltas else say("ok")]


class Worker:
    """A Codex home and its tapped server, as the SDK runs it. All share one spool, as on one machine."""

    def __init__(self, deployment, model, name):
        tap = ITEMFOLD, "tap", "--spool-dir", deployment.directory / "spool", "--"
        options = {"wrapper": tap, "env": deployment.env, "raw": False}
        self._new_server = lambda: AppServer(deployment.directory / name, model, **options).__enter__()
        self._earlier = Counter()
        self.server = self._new_server()

    def cpu_seconds(self):
        tap = psutil.Process(self.server.process.pid)
        times = tap.cpu_times()
        running = sum(sum(child.cpu_times()[:4]) for child in tap.children())
        return self._earlier + Counter({"Taps": sum(times[:2]), "Codex": sum(times[2:4]) + running})

    def resume_on_a_new_server(self, thread):
        self.server.process.stdin.close()
        os.waitid(os.P_PID, self.server.process.pid, os.WEXITED | os.WNOWAIT)  # Its times can still be read.
        self._earlier = self.cpu_seconds()
        verify("the tap's exit status", self.server.process.wait(), 0)
        self.server = self._new_server()
        self.server.request("thread/resume", threadId=thread)

    def close(self):
        self.server.kill()


class Agent:
    """One thread, with a client on its feed. Delays are in milliseconds."""

    def __init__(self, worker, cache):
        self.worker, self._cache = worker, cache
        self.thread = worker.server.start_thread()
        self.delta_delays, self.turn_delays = [], []
        self.take_turn(0)
        self.turn_delays.clear()
        feed = urllib.request.urlopen(f"http://127.0.0.1:{cache.port}/v1/sessions/{self.thread}/activity")
        threading.Thread(target=self._watch, args=[feed], daemon=True).start()

    def _watch(self, feed):
        with feed, suppress(OSError, HTTPException):  # It ends with the cache.
            for line in feed:
                if b"agentMessage/delta" in line:
                    self.delta_delays += [now_ms() - int(due) for due in SAID_AT.findall(line)]

    def take_turn(self, deltas):
        server = self.worker.server
        first, turn = len(server.received), server.start_turn(self.thread, str(deltas))
        time.sleep(max(deltas / DELTAS_A_SECOND - 0.2, 0))  # Waiting costs this process a search for each message.
        server.wait_for(lambda m: m.get("method") == "turn/completed" and m["params"]["turn"]["id"] == turn, first)
        ended = now_ms()
        _, history, _ = self._cache.get(history_path(self.thread, after_turn=turn, wait_ms=50_000))
        self.turn_delays.append(now_ms() - ended)
        verify("the history's verdict", json.loads(history).get("verdict"), "complete")
