"""One session's messages, with the methods, fields and order of a real Codex 0.169 recording."""

import json
from functools import cache
from itertools import count

from tests.bench.content import DEVELOPER_MESSAGE, TOOL_LIST, manual, tool_list
from tests.support.deployment import RECORDINGS

CLIENT, SERVER = "client", "server"
RAW_ITEM = "rawResponseItem/completed"
METADATA = "internal_chat_message_metadata_passthrough"
REPLAY_TURN = "auto-compact-0"
CHARACTERS_A_DELTA = 5
START_MS = 1_798_216_910_000


@cache
def recording():
    return [json.loads(line) for line in (RECORDINGS / "cold-verbatim-v169.jsonl").read_text().splitlines()]


@cache
def recorded(method):
    """The params of this method's first message, for the fields that a workload does not vary."""
    return next(message["params"] for message in recording() if message.get("method") == method)


@cache
def recorded_reply(field):
    return next(message["result"] for message in recording() if field in message.get("result", ()))


@cache
def context_items():
    developer, environment, *_ = (m["params"]["item"] for m in recording() if m.get("method") == RAW_ITEM)
    # The recording has the developer message cut short.
    instructions = [{"type": "input_text", "text": manual()[:DEVELOPER_MESSAGE]}, *developer["content"]]
    return developer | {"content": instructions}, environment


class Conversation:
    """Yields `(direction, message)`, and counts each distinct item as its first copy goes out."""

    def __init__(self, content, counts, *, repetitive, with_tools):
        self.content, self.counts, self.repetitive = content, counts, repetitive
        self.history = []
        self.tools = tool_list(content.choice(TOOL_LIST)) if with_tools else None
        self.clock = count(START_MS, 7)
        self.connection = self.sequence = self.thread = self.turn = None

    def messages(self, turns, turns_a_thread):
        for number in range(turns):
            if number % turns_a_thread == 0:
                yield from self.start_thread()
            yield from self.take_turn()

    def start_thread(self):
        """A new server process, which is given the history so far."""
        self.connection, self.thread = self.content.uuid(), self.content.uuid()
        self.sequence, self.client_ids, self.server_ids = count(), count(1), count()
        request = next(self.client_ids)
        yield CLIENT, {"id": request, "method": "initialize", "params": recorded("initialize")}
        yield SERVER, {"id": request, "result": recorded_reply("userAgent")}
        yield CLIENT, {"method": "initialized"}
        request = next(self.client_ids)
        yield CLIENT, {"id": request, "method": "thread/start", "params": recorded("thread/start")}
        for method in ("configWarning", "remoteControl/status/changed"):
            yield self.notify(method, recorded(method))
        thread = recorded_reply("thread")["thread"] | {"id": self.thread, "sessionId": self.thread}
        yield SERVER, {"id": request, "result": recorded_reply("thread") | {"thread": thread}}
        yield self.notify("thread/started", {"thread": thread})
        if self.history:
            yield from self.rebuild()

    def rebuild(self):
        request, self.turn = next(self.client_ids), REPLAY_TURN
        params = {"threadId": self.thread, "items": self.history}
        yield CLIENT, {"id": request, "method": "thread/inject_items", "params": params}
        yield SERVER, {"id": request, "result": {}}
        yield from self.context()
        for item in self.history:
            yield self.raw(item)

    def context(self):
        if self.tools:
            self.count_context()
            yield self.raw(
                {
                    "type": "additional_tools",
                    "id": f"at_{self.content.uuid()}",
                    "role": "developer",
                    "tools": self.tools,
                }
            )
        for item in context_items():
            self.count_context()
            yield self.raw(self.stamped(item | {"id": f"msg_{self.content.uuid()}"}, **item[METADATA]))

    def count_context(self):
        self.counts.context_copies += 1
        self.counts.items += not self.history

    def take_turn(self):
        request, self.turn = next(self.client_ids), self.content.uuid()
        prompt = "continue" if self.repetitive else self.content.prose()
        params = {"threadId": self.thread, "input": [{"type": "text", "text": prompt}]}
        yield CLIENT, {"id": request, "method": "turn/start", "params": params}
        turn = recorded("turn/started")["turn"] | {"id": self.turn, "rootTurnId": self.turn}
        yield SERVER, {"id": request, "result": {"turn": turn}}
        yield self.status({"type": "active", "activeFlags": []})
        yield self.notify("turn/started", {"threadId": self.thread, "turn": turn})
        if not self.history:
            yield from self.context()
        yield from self.ask(prompt)
        for _ in range(self.content.choice((0, 1, 2, 2, 3, 4))):
            yield from self.reason()
            yield from self.call_tools(1 if self.repetitive else self.content.choice((1, 1, 1, 2)))
        answer = yield from self.answer()
        yield self.status({"type": "idle"})
        turn = recorded("turn/completed")["turn"] | {"id": self.turn, "rootTurnId": self.turn, "items": [answer]}
        yield self.notify("turn/completed", {"threadId": self.thread, "turn": turn})

    def ask(self, prompt):
        item = {"type": "message", "id": f"msg_{self.content.uuid()}", "role": "user"}
        yield self.live(
            item | {"content": [{"type": "input_text", "text": prompt}]},
            create_time=next(self.clock) / 1000,
            content_item_kinds=["user.text"],
            content_item_metadata=[{"provenance": {"type": "user"}}],
        )
        parts = [{"type": "text", "text": prompt, "text_elements": []}]
        view = {"type": "userMessage", "id": self.content.uuid(), "clientId": None, "content": parts}
        yield self.started(view)
        yield self.completed(view)

    def reason(self):
        item_id, summary = self.content.provider_id("rs"), self.content.prose(80)
        view = {"type": "reasoning", "id": item_id, "summary": [summary], "content": []}
        yield self.started(view)
        yield self.completed(view)
        item = {"type": "reasoning", "id": item_id, "summary": [{"type": "summary_text", "text": summary}]}
        yield self.live(item | {"content": None, "encrypted_content": self.content.ciphertext()})

    def call_tools(self, how_many):
        calls = {}
        for _ in range(how_many):
            call_id = "call_0" if self.repetitive else self.content.provider_id("call", 12)
            calls[call_id] = arguments = {"q": "status" if self.repetitive else self.content.prose(100)}
            item = {"type": "function_call", "id": self.content.provider_id("fc"), "name": "lookup"}
            yield self.live(item | {"arguments": json.dumps(arguments), "call_id": call_id})
        yield self.end_response()
        for call_id, arguments in calls.items():
            yield from self.run_tool(call_id, {"namespace": None, "tool": "lookup", "arguments": arguments})
        yield from self.report_usage()

    def run_tool(self, call_id, tool):
        view = {"type": "dynamicToolCall", "id": call_id, **tool}
        yield self.started(view | {"status": "inProgress", "contentItems": None, "success": None, "durationMs": None})
        request, output = next(self.server_ids), self.content.tool_output()
        yield SERVER, {"method": "item/tool/call", "id": request, "params": self.in_turn(callId=call_id, **tool)}
        result = {"success": True, "contentItems": [{"type": "inputText", "text": output}]}
        yield CLIENT, {"id": request, "result": result}
        yield self.completed(view | {"status": "completed", **result, "durationMs": 14})
        item = {"type": "function_call_output", "id": f"fco_{self.content.uuid()}", "call_id": call_id}
        yield self.live(item | {"output": output}, create_time=next(self.clock) / 1000)

    def answer(self):
        item_id, text = self.content.provider_id("msg"), self.content.prose()
        view = recorded("turn/completed")["turn"]["items"][0] | {"id": item_id, "text": text}
        yield self.started(view | {"text": ""})
        for start in range(0, len(text), CHARACTERS_A_DELTA):
            delta = text[start : start + CHARACTERS_A_DELTA]
            yield self.notify("item/agentMessage/delta", self.in_turn(itemId=item_id, delta=delta))
        yield self.completed(view)
        item = {"type": "message", "status": "completed", "id": item_id, "role": "assistant"}
        parts = [{"type": "output_text", "text": text, "annotations": []}]
        yield self.live(item | {"content": parts}, content_item_kinds=["unknown"])
        yield self.end_response()
        yield from self.report_usage()
        return view

    def end_response(self):
        ids = self.in_turn(responseId=self.content.provider_id("resp"))
        return self.notify("rawResponse/completed", recorded("rawResponse/completed") | ids)

    def report_usage(self):
        yield self.notify("thread/tokenUsage/updated", recorded("thread/tokenUsage/updated") | self.in_turn())
        yield self.notify("account/rateLimits/updated", recorded("account/rateLimits/updated"))

    def status(self, status):
        return self.notify("thread/status/changed", {"threadId": self.thread, "status": status})

    def started(self, view):
        now = next(self.clock)
        item = view | {"startedAtMs": now, "completedAtMs": None}
        return self.notify("item/started", {"item": item, **self.in_turn(startedAtMs=now)})

    def completed(self, view):
        now = next(self.clock)
        item = view | {"startedAtMs": now, "completedAtMs": now}
        return self.notify("item/completed", {"item": item, **self.in_turn(contentTokenCount=None, completedAtMs=now)})

    def live(self, item, **metadata):
        self.counts.items += 1
        self.counts.history_items += 1
        self.history.append(self.stamped(item, **metadata))
        return self.raw(self.history[-1])

    def stamped(self, item, **metadata):
        item[METADATA] = {"turn_id": None, **metadata} | {"turn_id": self.turn}
        if self.repetitive:
            del item["id"]
        return item

    def raw(self, item):
        return self.notify(RAW_ITEM, self.in_turn(item=item))

    def in_turn(self, **params):
        return {"threadId": self.thread, "turnId": self.turn, **params}

    def notify(self, method, params):
        return SERVER, {"method": method, "params": params, "emittedAtMs": next(self.clock)}
