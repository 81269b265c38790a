"""Seeded sessions with a known log: an awkward provider, three server versions, and a harness that rebuilds."""

import json
import random
import uuid

from tests.cache.stories import assistant, call, output, reasoning, user
from tests.core.chat import FOUND, USAGE
from tests.core.ledger import METADATA

VERSIONS = (133, 147, 169)
CONTEXT = [user("<permissions instructions>", role="developer"), user("<environment_context>cwd</environment_context>")]


def without(item, *keys):
    return {key: value for key, value in item.items() if key not in keys}


def meaning(item):
    """An item with its encoding taken away, worked out without the product's code."""
    text = [part["text"] for part in item.get("content") or ()]
    arguments = json.loads(item.get("arguments", "null"))
    return item["type"], text, arguments, *map(item.get, ("role", "call_id", "output", "encrypted_content"))


class Simulation:
    """`log` is what the harness keeps, and `pairing` the place in it of each call and of each output's call."""

    def __init__(self, chat, seed):
        self.chat, self.rng = chat, random.Random(seed)
        self.item_ids = self.rng.choice(["unique", "reused", "none"])
        self.call_ids = self.rng.choice(["unique", "by index", "always call_0", "empty"])
        self.variety = self.rng.choice([1, 2, 1000])
        self.versions = self.rng.choice([VERSIONS, *([version] for version in VERSIONS)])
        self.states_results = self.rng.random() < 0.3 and self.call_ids in ("unique", "by index")
        self.log, self.pairing, self.count = [], [], 0
        self.rebuild()

    def run(self, turns):
        for _ in range(turns):
            if not self.turn() or self.rng.random() < 0.4:
                self.rebuild()
            elif self.version == 169 and self.rng.random() < 0.15:
                self.revert()
        return self

    def rebuild(self):
        chat, rng = self.chat, self.rng
        self.version, self.turn_starts, self.rpc_id, self.tokens = rng.choice(self.versions), [], 0, 0
        chat.new_thread()
        dropped = rng.choice([(), (), ("id",), (METADATA,)])
        items = [self._respelled(without(item, *dropped)) for item in self.log]
        cuts = sorted(rng.choices(range(len(items) + 1), k=rng.choice([0, 0, 2])))
        with_requests = rng.random() < 0.5
        for start, end in zip([0, *cuts], [*cuts, len(items)], strict=True):
            if with_requests:
                chat.reply(chat.inject(*items[start:end]))
            chat.echo(*map(self._as_sent, (CONTEXT if start == 0 else []) + items[start:end]))

    def revert(self):
        turn, position = self.turn_starts.pop()
        self.chat.reply(self.chat.request("thread/revert", beforeTurnId=turn))
        self.chat.notify("thread/reverted")
        del self.log[position:], self.pairing[position:]

    def turn(self):
        """Play one turn, and say whether the server lived through it."""
        chat, rng = self.chat, self.rng
        self.turn_starts.append((chat.start_turn(), len(self.log)))
        prompt = self._text("continue")
        self._record(user(prompt))
        chat.show("userMessage", f"view-{self._number()}", content=[{"type": "text", "text": prompt}])
        while rng.random() < 0.55:
            self._speak("reasoning", "rs", reasoning(None, self._text("sealed")))
            if not self._call_tools():
                return False
        answer = assistant(self._text("done"), status="completed")
        answer["content"][0]["annotations"] = []
        self._speak("agentMessage", "msg", answer)
        self._end_response()
        self._report_usage()
        chat.end_turn()
        return True

    def _call_tools(self):
        chat, rng, calls = self.chat, self.rng, []
        for index in range(rng.randint(1, 2)):
            forms = {"unique": f"call_{self._number()}", "by index": f"call_{index}", "always call_0": "call_0"}
            call_id, arguments = forms.get(self.call_ids, ""), {"q": self._text("owl"), "limit": None}
            calls.append((call_id, arguments, len(self.log)))
            self._record(call(call_id, json.dumps(arguments), id=self._provider_id("fc", index)), len(self.log))
        self._end_response()
        for call_id, arguments, _ in rng.sample(calls, len(calls)):
            chat.view("started", "dynamicToolCall", call_id, tool="lookup", arguments=arguments)
            self.rpc_id += 1
            assert chat.answer(chat.ask(self.rpc_id, call_id, arguments)) == {"id": self.rpc_id, "result": FOUND}
            chat.view("completed", "dynamicToolCall", call_id, tool="lookup", arguments=arguments)
        for call_id, _, position in calls:
            if rng.random() < 0.08:
                return False
            result = output(call_id, self._text("found"))
            if self.states_results:
                chat.harness("item", item=result)
            self._record(result, position)
        self._report_usage()
        return True

    def _speak(self, view_type, prefix, item):
        item_id = self._provider_id(prefix) or self._minted()
        chat = self.chat
        shown_as = {chat.view("started", view_type, item_id)}
        for piece in self.rng.choices(["a", '"', "\\", "é\n"], k=self.rng.randrange(4)):
            shown_as.add(chat.activity(f"item/{view_type}/delta", itemId=item_id, delta=piece)["itemId"])
        shown_as.add(chat.view("completed", view_type, item_id))
        self._record(item | {"id": item_id})
        assert shown_as == {chat.of("item.added", "item_id")[-1]}

    def _record(self, item, its_call=None):
        self.log.append(self._as_sent(item))
        self.pairing.append(its_call)
        self.chat.raw(self.log[-1])

    def _end_response(self):
        if self.version > 133:
            self.chat.end_response(self._provider_id("resp"), USAGE)

    def _report_usage(self):
        self.tokens += USAGE["totalTokens"]
        usage = {"last": USAGE, "total": {"totalTokens": self.tokens}}
        self.chat.notify("thread/tokenUsage/updated", turnId=self.chat.turn, tokenUsage=usage)

    def _as_sent(self, item):
        """The item as this version of the server encodes it."""
        item = without(item, METADATA)
        if item["type"] == "reasoning":
            item["content"] = None
        if item["type"] == "message" and self.version < 169:
            item = without(item, "status") | {"content": [without(part, "annotations") for part in item["content"]]}
        if self.version == 133:
            return without(item, "id")
        return item | {"id": item.get("id") or self._minted(), METADATA: {"turn_id": f"stamp-{self._number()}"}}

    def _respelled(self, item):
        """The item as a harness's own storage might give it back."""
        if "arguments" in item:
            spelling = {"indent": self.rng.choice([None, 1]), "sort_keys": self.rng.random() < 0.5}
            item["arguments"] = json.dumps(json.loads(item["arguments"]), **spelling)
        pairs = [(key, value) for key, value in item.items() if value is not None or self.rng.random() < 0.5]
        return dict(self.rng.sample(pairs, len(pairs)))

    def _provider_id(self, prefix, index=0):
        return {"unique": f"{prefix}_{self._number()}", "reused": f"{prefix}_{index}"}.get(self.item_ids)

    def _minted(self):
        return f"minted_{uuid.UUID(int=self._number())}"

    def _text(self, word):
        return f"{word} {self.rng.randrange(self.variety)}"

    def _number(self):
        self.count += 1
        return self.count
