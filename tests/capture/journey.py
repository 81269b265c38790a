"""A seeded user of a made-up server that writes both a wire and rollouts, as the real ones do.

It goes where real servers are slow to take a test: lost replies, kills, and long mixes of every operation.
"""

import json
import random
import uuid
from contextlib import ExitStack
from datetime import UTC, datetime

from itemfold.capture.publisher import Publisher
from tests.cache.stories import assistant, call, output, user
from tests.capture.support import line
from tests.core.ledger import METADATA


class Thread:
    def __init__(self, journey, **header):
        self.journey, self.id, self.header = journey, journey.uuid(), header
        self.ordinal, self.total, self.turns, self.is_raw = 0, 0, [], False
        self.new_file()

    def new_file(self, **header):
        suffix = f"_{self.journey.uuid()}" if header else ""
        self.path = self.journey.day / f"rollout-{self.journey.tick():09}-{self.id}{suffix}.jsonl"
        self.write("session_meta", id=self.id, timestamp=self.journey.now(), **self.header, **header)

    def write(self, kind, **payload):
        entry = {"timestamp": self.journey.now(), "ordinal": self.ordinal, "type": kind, "payload": payload}
        self.ordinal += 1
        with self.path.open("ab") as file:
            file.write(line(entry))

    def notify(self, method, **params):
        self.journey.hear("server", {"method": method, "params": {"threadId": self.id, **params}})

    def item(self, item, turn):
        if self.journey.has_ids:
            item = {
                "id": f"{'fco' if 'output' in item else 'msg'}_{self.journey.uuid()}",
                **item,
                METADATA: {"turn_id": turn},
            }
        self.write("response_item", **item)
        if self.is_raw:
            self.notify("rawResponseItem/completed", turnId=turn, item=item)
        return item

    def show(self, turn, stages=("started", "completed"), **view):
        for stage in stages:
            self.notify(f"item/{stage}", turnId=turn, item=view)

    def start_turn(self):
        turn = self.journey.uuid()
        self.write("event_msg", type="task_started", turn_id=turn)
        self.notify("turn/started", turn={"id": turn})
        return turn

    def answer(self, turn, text):
        view_id = f"msg_{self.journey.tick()}"
        self.show(turn, type="agentMessage", id=view_id)
        said = self.item(assistant(text, **({"id": view_id} if self.journey.has_ids else {})), turn)
        self.respond(turn)
        return said

    def respond(self, turn):
        used = self.journey.rng.choice([10, 10, 20])
        self.total += used
        self.journey.tokens += used
        counts = {"last_token_usage": {"input_tokens": used, "total_tokens": used}}
        self.write("event_msg", type="token_count", info=counts | {"total_token_usage": {"total_tokens": self.total}})
        usage = {"last": {"inputTokens": used, "totalTokens": used}, "total": {"totalTokens": self.total}}
        self.notify("thread/tokenUsage/updated", turnId=turn, tokenUsage=usage)

    def end_turn(self, turn):
        self.write("event_msg", type="task_complete", turn_id=turn)
        self.notify("turn/completed", turn={"id": turn, "status": "completed"})


class Journey:
    """`log` is all that was said, `seen` what the model sees, and `children` what each sub-agent said."""

    def __init__(self, folder, seed):
        self.rng, self.home, self.tapped = random.Random(seed), folder / "home", folder / "tapped.jsonl"
        self.day = self.home / "sessions" / f"{datetime.now():%Y/%m/%d}"
        self.day.mkdir(parents=True)
        self.has_ids = self.rng.random() < 0.5
        self.log, self.seen, self.children, self.tokens, self._clock = [], [], [], 0, 0
        self._server = ExitStack()
        self.rebuild()

    def run(self, steps):
        choices = [self.turn] * 4 + [self.resume, self.rebuild, self.compact, self.take_back, self.inject]
        for _ in range(steps):
            self.rng.choice(choices)()
        self.turn()
        self.close()
        return self

    def close(self):
        self._server.close()

    def tick(self):
        self._clock += 1
        return self._clock

    def now(self):
        return datetime.fromtimestamp(1_800_000_000 + self.tick(), UTC).isoformat()

    def uuid(self):
        return str(uuid.UUID(int=self.tick()))

    def hear(self, direction, message):
        self._publisher.observe(direction, line(message))

    def ask(self, method, **params):
        self._request += 1
        self.hear("client", {"id": self._request, "method": method, "params": params})

    def reply(self, **result):
        self.hear("server", {"id": self._request, "result": result})

    def _restart(self):
        self._server.close()
        self._publisher, self._request = self._server.enter_context(Publisher(self.tapped, session="s")), 0

    def _opened(self):
        return {"id": self.thread.id, "path": str(self.thread.path), "status": {"type": "idle"}}

    def rebuild(self):
        self._restart()
        self.thread = thread = Thread(self)
        thread.is_raw = self.rng.random() < 0.5
        self.ask("thread/start", experimentalRawEvents=thread.is_raw)
        self.reply(thread=self._opened(), model="m")
        self._inject(self.rng.choice([self.seen, self.log]))

    def resume(self):
        if self.rng.random() < 0.3:
            self.thread.notify("thread/closed")
        else:
            self._restart()
        self._resume()

    def _resume(self):
        self.thread.is_raw = False
        self.ask("thread/resume", threadId=self.thread.id)
        self.reply(thread=self._opened(), model="m")
        usage = {"last": {}, "total": {"totalTokens": self.thread.total}}
        self.thread.notify("thread/tokenUsage/updated", turnId="earlier", tokenUsage=usage)

    def _inject(self, items):
        self.ask("thread/inject_items", threadId=self.thread.id, items=items)
        echoes = [self.thread.item(item, "auto-compact-0") for item in items]
        self.reply()
        return echoes

    def inject(self):
        if self.thread.turns:
            self._keep(*self._inject([user("continue")]))
            self.thread.turns[-1]["is_plain"] = False

    def _keep(self, *items):
        self.log, self.seen = [*self.log, *items], [*self.seen, *items]

    def _begin(self, is_plain):
        before = {"log": self.log, "seen": self.seen, "ordinal": self.thread.ordinal, "is_plain": is_plain}
        self.ask("turn/start", threadId=self.thread.id)
        self.reply()
        self.thread.turns.append(before | {"id": self.thread.start_turn()})
        return self.thread.turns[-1]["id"]

    def turn(self):
        thread, turn = self.thread, self._begin(is_plain=True)
        self._keep(thread.item(user("continue"), turn))
        thread.show(turn, type="userMessage", id=self.uuid(), content=[{"type": "text", "text": "continue"}])
        while self.rng.random() < 0.4:
            self._keep(thread.item(call("call_0"), turn))
            if self.rng.random() < 0.15:
                self._restart()
                self._resume()
                return
            child = self._spawn() if self.rng.random() < 0.3 else None
            thread.show(turn, type="collabAgentToolCall", id="call_0", receiverThreadIds=[child.id] if child else [])
            if child:
                self._run_child(child)
            self._keep(thread.item(output("call_0"), turn))
            thread.respond(turn)
        self._keep(thread.answer(turn, self.rng.choice(["done", f"done {self.tick()}"])))
        thread.end_turn(turn)
        thread.turns[-1]["has_ended"] = True

    def _spawn(self):
        child = Thread(self, source={"subagent": {"thread_spawn": {"parent_thread_id": self.thread.id}}})
        child.is_raw = self.thread.is_raw and self.has_ids
        if self.rng.random() < 0.5:
            child.notify("hook/completed", turnId="hook", run={"id": "start"})
        return child

    def _run_child(self, child):
        turn = child.start_turn()
        task = child.item(user("continue"), turn)
        child.show(turn, type="userMessage", id=self.uuid(), content=[{"type": "text", "text": "continue"}])
        self.children.append([task, child.answer(turn, "done")])
        child.end_turn(turn)

    def compact(self):
        thread, turn = self.thread, self._begin(is_plain=False)
        thread.show(turn, ["started"], type="contextCompaction", id=turn)
        estimate = {"last_token_usage": {}, "total_token_usage": {"total_tokens": thread.total}}
        thread.write("event_msg", type="token_count", info=estimate)
        thread.respond(turn)
        prompts = [item for item in self.seen if item.get("role") == "user" and "summary" not in json.dumps(item)]
        self.seen = [*prompts[-2:], user(f"summary {self.tick()}")]
        thread.write("compacted", message="", replacement_history=self.seen)
        thread.show(turn, ["completed"], type="contextCompaction", id=turn)
        thread.end_turn(turn)

    def take_back(self):
        """A revert or a rollback. The server may die before it has made the cut, or before it has said so."""
        thread, fate = self.thread, self.rng.choice(["answered", "answered", "closed", "unanswered", "lost"])
        if not thread.turns or not (self.has_ids or thread.turns[-1]["is_plain"]):
            return
        cut = {"beforeTurnId": thread.turns[-1]["id"]} if self.has_ids else {"numTurns": 1}
        self.ask("thread/revert" if self.has_ids else "thread/rollback", threadId=thread.id, **cut)
        if fate != "lost":
            before = thread.turns.pop()
            self.log, self.seen = before["log"], before["seen"]
            if self.has_ids:
                thread.ordinal = before["ordinal"]
                thread.new_file(
                    history_base={"thread_id": thread.path.stem[-36:], "end_ordinal_exclusive": thread.ordinal}
                )
            else:
                thread.write("event_msg", type="thread_rolled_back", num_turns=1)
        if fate in ("answered", "closed"):
            self.reply(thread=self._opened())
        if fate == "answered" and self.has_ids:
            thread.notify("thread/reverted")
        elif fate == "closed":
            thread.notify("thread/closed")
            self._resume()
        elif fate != "answered":
            self._restart()
            self._resume()
