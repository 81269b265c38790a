"""Writing a session's `items` and `identities` events by hand, and reading them back as a history."""

import itertools
import json

import msgspec

from itemfold.cache.database import open_database
from itemfold.cache.history import Histories
from itemfold.cache.store import Store
from itemfold.wire import events
from itemfold.wire.decoding import decode_event


def user(text, **more):
    return {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}], **more}


def assistant(text, **more):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}], **more}


def reasoning(item_id, sealed="sealed"):
    return {"type": "reasoning", "id": item_id, "summary": [], "encrypted_content": sealed}


def call(call_id, arguments="{}", **more):
    return {"type": "function_call", "name": "lookup", "arguments": arguments, "call_id": call_id, **more}


def output(call_id, text="found", **more):
    return {"type": "function_call_output", "call_id": call_id, "output": text, **more}


class Story:
    """One epoch of a session, as the operator would emit it."""

    def __init__(self, session="chat", epoch="first"):
        self.session, self.epoch = session, epoch
        self.items, self.identities, self.activity = [], [], []
        self._lengths = {}
        self._ids = itertools.count()

    def emit(self, topic, event):
        log = getattr(self, topic)
        event.session, event.epoch, event.seq = self.session, self.epoch, len(log)
        log.append(event)
        return event

    def public(self, kind, provider_id):
        public_id = f"{kind}-{self.epoch}-{next(self._ids)}"
        where = {"provider_thread_id": "thread-1", "provider_turn_id": None}
        self.emit(
            "identities", events.IdentityAssigned(kind=kind, public_id=public_id, provider_id=provider_id, **where)
        )
        return public_id

    def add(self, item, *, answers=None, timeline="main", response=None, item_class="history", turn=None):
        item_id, call_id = self.public("item", item.get("id")), None
        if item.get("call_id") is not None:
            call_id = answers.call_id if answers else self.public("call", item["call_id"])
        public = {"id": item_id, "call_id": call_id}
        event = events.ItemAdded(
            timeline=timeline,
            position=self._next_position(timeline) if item_class == "history" else None,
            revision=0,
            item_class=item_class,
            origin="provider",
            item_id=item_id,
            call_id=call_id,
            turn_id=turn,
            response_id=response,
            orphan=False,
            item={key: public.get(key, value) for key, value in item.items()},
        )
        return self.emit("items", event)

    def says(self, *texts, timeline="main", turn=None):
        return [self.add(user(text), timeline=timeline, turn=turn) for text in texts]

    def add_again(self, event):
        self.emit("items", msgspec.structs.replace(event, position=self._next_position(event.timeline)))

    def _next_position(self, timeline):
        self._lengths[timeline] = self._lengths.get(timeline, 0) + 1
        return self._lengths[timeline] - 1

    def revise(self, event, **changes):
        fields = msgspec.structs.asdict(event) | {"revision": event.revision + 1, "item": event.item | changes}
        self.emit("items", events.ItemRevised(**fields))

    def retract(self, position, reason="revert", timeline="main", **what):
        self._lengths[timeline] = position
        self.emit("items", events.ItemsRetracted(timeline=timeline, position=position, reason=reason, **what))

    def move(self, source, position, target, **what):
        start = self._lengths.get(target, 0)
        self._lengths |= {source: position, target: start + self._lengths.get(source, 0) - position}
        where = {"timeline": source, "position": position, "moved_to": target, "moved_position": start}
        self.emit("items", events.ItemsRetracted(reason="superseded", **where, **what))

    def label(self, **labels):
        self.emit("items", events.SessionLabelled(labels=labels))
        return self

    def branch(self, timeline, parent, parent_position, reason="fork"):
        started = events.TimelineStarted(
            timeline=timeline, reason=reason, parent=parent, parent_position=parent_position
        )
        self.emit("items", started)

    def incomplete(self, reason="dead_letter", timeline="main"):
        self.emit("items", events.TimelineIncomplete(timeline=timeline, reason=reason, turn_id=None))

    def end_turn(self, provider_id):
        turn_id = self.public("turn", provider_id)
        rest = {"timeline": "main", "thread_id": "thread", "status": "completed", "model": None, "usage": None}
        self.emit("items", events.TurnCompleted(turn_id=turn_id, **rest))
        return turn_id

    def close(self, reason="closed"):
        for topic in ("items", "identities"):
            self.emit(topic, events.SessionClosed(reason=reason))

    def records(self):
        return [(topic, event) for topic in ("items", "identities") for event in getattr(self, topic)]

    def history(self, timeline="main", **options):
        return history_of(self.records(), self.session, timeline, **options)


def apply(store, records):
    for topic, event in records:
        store.apply(topic, decode_event(topic, msgspec.json.encode(event)), 0)


def history_bytes(records, session, timeline="main", **options):
    with open_database() as database:
        apply(Store(database), records)
        return msgspec.json.encode(Histories(database).history(session, timeline, **options))


def history_of(records, session, timeline="main", **options):
    return json.loads(history_bytes(records, session, timeline, **options))


def texts(history):
    return [item["content"][0]["text"] for item in history["items"]]


def judgement(history):
    return history["verdict"], *history["reasons"]
