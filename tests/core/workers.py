"""Seeded workers that share one conversation: they rebuild or resume it, stall, die, wake, and publish late.

Each has a made-up server behind a real publisher, and a spool that is delivered when the seed says. What each model saw
is known, and is the judge.
"""

import copy
import json
import random
import shutil
import uuid
from collections import deque
from datetime import UTC, datetime
from pathlib import Path

from itemfold.capture.files import read_records
from itemfold.capture.publisher import Publisher
from tests.cache.stories import call, output, user
from tests.capture import journey
from tests.capture.support import line
from tests.core.chat import Wire
from tests.core.simulation import without

EPOCH = 1_800_000_000


class Thread(journey.Thread):
    """It records each response's usage, as Codex does from 0.169 on."""

    def write(self, kind, **payload):
        if payload.get("type") == "token_count":
            super().write("token_usage_record", usage=payload["info"]["last_token_usage"])
        super().write(kind, **payload)


class Worker:
    """One server process and its tap. `log` is what its model sees."""

    def __init__(self, fleet, home, published=()):
        """With the `published` lines of another's recording, its tap leaves out the past that those have."""
        self.fleet, self.home, self.rng, self.has_ids = fleet, home, fleet.rng, True
        self.tick, self.now, self.uuid = fleet.tick, fleet.now, fleet.uuid
        self.day = home / "sessions" / f"{datetime.now():%Y/%m/%d}"
        self.day.mkdir(parents=True, exist_ok=True)
        self.file = fleet.folder / f"worker-{fleet.tick()}.jsonl"
        self.file.write_bytes(b"".join(published))
        self.publisher = Publisher(self.file, session=fleet.session, labels=fleet.labels)
        self.log, self.tokens, self.running, self.turns = [], 0, None, {}
        self.is_dead = self.has_written = False
        self._times, self._request, self._sent, self._read = [0] * len(published), 0, *[len(published)] * 2
        self._records = deque()

    def hear(self, direction, message):
        if direction == "server" and "method" in message:
            message |= {"emittedAtMs": (EPOCH + self.tick()) * 1000}
        self.publisher.observe(direction, line(message))
        self._times += [self.tick()] * (self.file.read_bytes().count(b"\n") - len(self._times))

    def ask(self, method, result, **params):
        self._request += 1
        self.hear("client", {"id": self._request, "method": method, "params": params})
        self.hear("server", {"id": self._request, "result": result})

    def open(self, method, **params):
        thread = {"id": self.thread.id, "path": str(self.thread.path), "status": {"type": "idle"}}
        self.ask(method, {"thread": thread, "model": "m"}, **params)
        if method == "thread/start":
            self.hear("server", {"method": "thread/started", "params": {"thread": thread}})

    def rebuild(self, items):
        self.thread = Thread(self)
        self.thread.is_raw = self.rng.random() < 0.5
        self.open("thread/start", experimentalRawEvents=self.thread.is_raw)
        if items:
            self.has_written = True
            self.ask("thread/inject_items", {}, threadId=self.thread.id, items=items)
            self.log = [self.thread.item(item, "auto-compact-0") for item in items]

    def resume(self, other):
        self.thread = thread = copy.copy(other.thread)
        thread.journey, thread.is_raw, thread.path = self, False, self.day / other.thread.path.name
        lines = map(json.loads, thread.path.read_bytes().splitlines())
        self.log = [each["payload"] for each in lines if each["type"] == "response_item"]
        self.open("thread/resume", threadId=thread.id)
        usage = {"last": {}, "total": {"totalTokens": thread.total}}
        thread.notify("thread/tokenUsage/updated", turnId="earlier", tokenUsage=usage)

    def step(self):
        """Go on to the next pause in a turn, or begin one."""
        self.running = self.running or self._turn()
        if next(self.running, None) is None:
            self.running = None

    def _turn(self):
        thread, self.has_written = self.thread, True
        self.ask("turn/start", {}, threadId=thread.id)
        turn, text = thread.start_turn(), f"prompt {self.tick()}"
        self.turns[turn] = "inProgress"
        self.log.append(thread.item(user(text), turn))
        thread.show(turn, type="userMessage", id=self.uuid(), content=[{"type": "text", "text": text}])
        while self.rng.random() < 0.4:
            call_id = f"call_{self.tick()}"
            self.log.append(thread.item(call(call_id), turn))
            thread.show(turn, ["started"], type="dynamicToolCall", id=call_id)
            yield True
            thread.show(turn, ["completed"], type="dynamicToolCall", id=call_id)
            self.log.append(thread.item(output(call_id), turn))
            thread.respond(turn)
        self.log.append(thread.answer(turn, f"answer {self.tick()}"))
        thread.end_turn(turn)
        self.turns[turn] = "completed"

    def finish_turn(self):
        self.step()
        while self.running:
            self.step()

    def last_published_turn(self):
        """Return the line that ends the last turn which it has published, if there is one."""
        return [each for each in self.file.read_bytes().splitlines(True)[: self._sent] if b'"sent":' in each][-1:]

    def deliver(self, count=None):
        """Publish the next records of its spool, or all of them."""
        if self._read < len(self._times):
            self._records += list(read_records([self.file]))[self._read : len(self._times)]
            self._read = len(self._times)
        for _ in range(min(len(self._records), count or len(self._records))):
            record = self._records.popleft()
            record.timestamp_ms, self._sent = self._times[self._sent], self._sent + 1
            self.fleet.wire.take(record)


class Fleet:
    """The workers of one tenant's conversation."""

    def __init__(self, folder: Path, seed, wire=None, tenant="acme", *, skips=False):
        """With `skips`, a tap that resumes a thread sends only what has not been published."""
        self.skips = skips
        self.folder, self.rng, self.wire = folder / tenant, random.Random(seed), wire or Wire(restoring=False)
        self.session, self.labels, self._clock = "s", {"tenant": tenant}, 10**6 * (ord(tenant[0]) - 96)
        self.lateness = self.rng.choice([0, 0.3, 0.8])
        self.ways = self.rng.choice([["rebuild"], ["copy"], ["share"], ["rebuild", "copy"], ["copy", "share"]])
        self.workers = [Worker(self, self.folder / "home")]
        self.workers[0].rebuild([])
        self.workers[0].finish_turn()
        self.workers[0].deliver()

    def tick(self):
        self._clock += 1
        return self._clock

    def now(self):
        return datetime.fromtimestamp(EPOCH + self.tick(), UTC).isoformat()

    def uuid(self):
        return str(uuid.UUID(int=self.tick()))

    @property
    def writer(self):
        """The last to have opened the conversation, of those that have written."""
        return next(worker for worker in reversed(self.workers) if worker.has_written)

    def act(self):
        living, roll = [worker for worker in self.workers if not worker.is_dead], self.rng.random()
        if roll < 0.25 or not living:
            self._add_worker()
        elif roll < 0.35:
            self.rng.choice(living).is_dead = True
        else:
            self._step(self.rng.choice([*living, living[-1], living[-1]]))
        for worker in self.rng.sample(self.workers, len(self.workers)):
            if self.rng.random() >= self.lateness:
                worker.deliver(self.rng.choice([None, None, 3]) if self.lateness else None)

    def _step(self, worker):
        # Codex's lines do not say whose they are, so a turn in a shared file has no other turn inside it.
        for other in self.workers:
            if other is not worker and other.running and other.thread.path == worker.thread.path:
                other.is_dead = True
        worker.step()

    def _add_worker(self):
        way, old = self.rng.choice(self.ways), self.rng.choice([*self.workers, self.writer, self.writer])
        home = old.home if way == "share" else self.folder / f"home-{self.tick()}"
        if way == "copy":
            shutil.copytree(old.home, home)
        self.workers.append(worker := Worker(self, home, old.last_published_turn() if self.skips else ()))
        if way == "rebuild":
            dropped = self.rng.choice([(), ("id",)])
            worker.rebuild([without(item, *dropped) for item in old.log])
        else:
            worker.resume(old)

    def finish(self):
        """A last worker runs a turn, and every spool is drained."""
        if self.writer.is_dead or not self.writer.turns:
            self._add_worker()
            self._step(self.workers[-1])
        while self.writer.running:
            self._step(self.writer)
        for worker in self.rng.sample(self.workers, len(self.workers)):
            worker.deliver()
            worker.publisher.close()
        return self
