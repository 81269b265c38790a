"""Seeded conversations, rebuilt from the cache again and again."""

import json
import random
import uuid

import msgspec
import pytest

from itemfold.wire.repairs import is_aborted_output
from tests.cache.loop import assert_acceptable
from tests.cache.stories import assistant, call, output, reasoning, user


class Conversation:
    """Random turns from an awkward provider, on a server that dies now and then."""

    def __init__(self, loop, seed):
        self.loop, self.rng, self.thread = loop, random.Random(seed), "thread-0"
        self.item_ids = self.rng.choice(["unique", "unique", "none", "reused"])
        self.call_ids = self.rng.choice(["unique", "reused", "long", "empty"])
        self.count = 0

    def number(self):
        self.count += 1
        return self.count

    def say(self, turn, item, prefix=None):
        item.pop("id", None)
        if prefix and self.item_ids != "none":
            item["id"] = f"{prefix}_{self.number() if self.item_ids == 'unique' else 0}"
            if prefix != "fc":
                view = {"type": "reasoning" if prefix == "rs" else "agentMessage", "id": item["id"]}
                self.loop.send("item/started", threadId=self.thread, turnId=turn, item=view)
        self.loop.raw(self.thread, turn, item)

    def echo(self, item):
        """A server mints the ids that are missing, unless it is one that has no ids at all."""
        if self.item_ids == "none":
            return {key: value for key, value in item.items() if key != "id"}
        return {"id": f"minted_{uuid.UUID(int=self.number())}"} | item

    def call_id(self, index):
        forms = {"unique": f"call_{self.number()}", "reused": f"call_{index}", "long": f"{index:070}", "empty": ""}
        return forms[self.call_ids]

    def turn(self):
        """Play one turn, and say whether the server lived through it."""
        rng, turn = self.rng, f"turn-{self.number()}"
        self.loop.send("turn/started", threadId=self.thread, turn={"id": turn})
        self.say(turn, user(rng.choice(["continue", f"prompt {self.number()}"])))
        while rng.random() < 0.6:
            self.say(turn, reasoning("", f"sealed {self.number()}"), "rs")
            if rng.random() < 0.1:
                return False
            calls = [self.call_id(index) for index in range(rng.randint(1, 3))]
            for call_id in calls:
                self.say(turn, call(call_id, json.dumps({"q": self.number()})), "fc")
            self.loop.send("rawResponse/completed", threadId=self.thread, turnId=turn)
            for call_id in calls:
                if rng.random() < 0.12:
                    return False
                self.say(turn, output(call_id, rng.choice(["ok", f"result {self.number()}"])))
        self.say(turn, assistant(rng.choice(["done", f"answer {self.number()}"])), "msg")
        self.loop.send("turn/completed", threadId=self.thread, turn={"id": turn, "status": "completed"})
        return True


@pytest.mark.parametrize("seed", range(60))
def test_a_random_conversation_survives_rebuilds_from_the_cache(loop, seed):
    conversation, served = Conversation(loop, seed), []
    for number in range(1, 9):
        lived = conversation.turn()
        history = loop.history()
        items = [msgspec.json.encode(item) for item in history.items]

        assert history.verdict != "incomplete"
        assert_acceptable(history.items)
        assert items[: len(served)] == served
        assert len(items) > len(served)
        served = items
        if not lived or conversation.rng.random() < 0.5:
            conversation.thread = f"thread-{number}"
            assert (
                loop.rebuild(conversation.thread, request=conversation.rng.random() < 0.7, echo=conversation.echo) == []
            )


@pytest.mark.parametrize("seed", range(40))
def test_answers_that_come_turns_later_survive_a_rebuild(loop, seed):
    conversation = Conversation(loop, seed)
    for number in range(1, 6):
        if not conversation.turn():
            conversation.thread = f"thread-{number}"
            loop.rebuild(conversation.thread, echo=conversation.echo)
    for aborted in filter(is_aborted_output, loop.history().items):
        loop.send("harness/item", item=output(aborted["call_id"], f"late {conversation.number()}"))
    before = loop.history().items

    assert_acceptable(before)
    assert loop.rebuild("last", echo=conversation.echo) == []
    assert loop.history().items == before
