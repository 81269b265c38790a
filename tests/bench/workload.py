"""A seeded stream of interleaved sessions that knows what a correct fold of it holds.

`python -m tests.bench.workload --mix deltas --out FILE` writes one for `itemfold fold` or a profiler.
"""

import argparse
import json
from collections import defaultdict
from dataclasses import asdict, dataclass
from itertools import count, islice
from pathlib import Path

import msgspec

from itemfold.wire.codex.methods import NOTIFICATIONS, TRACKED_REQUESTS, is_activity, is_link
from itemfold.wire.records import NO_PREVIOUS, Line
from tests.bench.content import Content
from tests.bench.conversation import RAW_ITEM, Conversation

MIXES = ("deltas", "raw", "tools")
MIXES_WITH_TARGETS = ("deltas", "raw")
RAW_MIX_METHODS = (RAW_ITEM, "thread/inject_items")
TURN_NOTIFICATIONS = ("turn/started", "turn/completed")


@dataclass(frozen=True)
class Shape:
    mix: str = "deltas"
    """`deltas` is everything on the wire. `raw` is only the messages that carry raw items, and `tools` is
    those with a tool list on every thread."""
    sessions: int | None = None
    """None never ends: a new session begins as each one finishes."""
    at_once: int = 200
    turns: range = range(2, 15)
    """Each session's length is drawn from these."""
    turns_a_thread: int = 3
    """Each thread is on a new server, which is given the history so far."""
    chained: bool = False
    """Only what a tap publishes, and each record names the one before it in a `previous` header."""
    one_tap: bool = False
    """All sessions share one connection and its count, so each sees gaps between its sequences."""
    repetitive: bool = False
    """Every call is `call_0`, every prompt is "continue", and no raw item has an id."""
    seed: int = 1


SHAPES = {
    "A connection each, and a new server every third turn": {},
    "With `previous` headers": {"chained": True},
    "All sessions on one tap": {"chained": True, "one_tap": True},
    "A new server for each turn": {"chained": True, "turns_a_thread": 1},
}
"""How the same conversations can arrive."""


@dataclass
class Counts:
    """The truth about the records taken so far."""

    records: int = 0
    bytes: int = 0
    items: int = 0
    """Distinct items: the history, and each session's context once."""
    history_items: int = 0
    context_copies: int = 0
    """Each thread has its context under new ids, so deduplication by id keeps them all."""
    item_messages: int = 0
    """Messages whose method is `item/*`."""
    activity: int = 0
    """Those, and the turn notifications."""


class Workload:
    """An iterator of `Line`s. `counts` is right after any number of them."""

    def __init__(self, shape):
        self.shape = shape
        self.counts = Counts()
        self._content = Content(shape.seed)
        self._tap_sequence = count()
        self._lines = self._interleaved()

    def __iter__(self):
        return self._lines

    def take(self, records):
        return islice(self._lines, records)

    def write(self, path, records=None):
        with path.open("wb") as file:
            file.writelines(msgspec.json.encode(line) + b"\n" for line in self.take(records))
        return self.counts

    def _interleaved(self):
        waiting = (self._session() for _ in islice(count(), self.shape.sessions))
        running = list(islice(waiting, self.shape.at_once))
        while running:
            chosen = int(self._content.random() * len(running))
            if line := next(running[chosen], None):
                yield line
            else:
                running[chosen : chosen + 1] = islice(waiting, 1)

    def _session(self):
        shape, counts, session = self.shape, self.counts, self._content.uuid()
        conversation = Conversation(self._content, counts, repetitive=shape.repetitive, with_tools=shape.mix == "tools")
        link, published = None, defaultdict(count)
        for direction, message in conversation.messages(self._content.choice(shape.turns), shape.turns_a_thread):
            method, sequence = message.get("method", ""), next(conversation.sequence)
            if shape.mix != "deltas" and method not in RAW_MIX_METHODS:
                continue
            if shape.chained and not is_published(method, message):
                continue
            value = msgspec.json.encode(message)
            about_item = method.startswith("item/")
            counts.records += 1
            counts.bytes += len(value)
            counts.item_messages += about_item
            counts.activity += about_item or method in TURN_NOTIFICATIONS
            line = Line(session, msgspec.Raw(value), direction, conversation.connection, sequence)
            if shape.chained:
                line.sequence = next(published[line.connection])
            if shape.one_tap:
                line.connection, line.sequence = "tap", next(self._tap_sequence)
            if shape.chained:
                line.previous = name_of(link, line.connection)
                link = line if is_link(method) else link
            yield line


def name_of(link, connection):
    if link is None:
        return NO_PREVIOUS
    return str(link.sequence) if link.connection == connection else f"{link.sequence}@{link.connection}"


def is_published(method, message):
    return not method or method in NOTIFICATIONS | TRACKED_REQUESTS or is_activity(method, has_id="id" in message)


def main():
    parser = argparse.ArgumentParser(description="Write a workload as a file, and print its true counts.")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--mix", choices=MIXES, default=Shape.mix)
    parser.add_argument("--sessions", type=int, default=200)
    parser.add_argument("--at-once", type=int, default=Shape.at_once, help="how many sessions are interleaved")
    parser.add_argument("--turns", type=int, help="in every session (default: from 2 to 14)")
    parser.add_argument("--turns-a-thread", type=int, default=Shape.turns_a_thread, help="turns between rebuilds")
    parser.add_argument("--repetitive", action="store_true", help='only call_0 and "continue", and no item ids')
    parser.add_argument("--chained", action="store_true", help="with `previous` headers")
    parser.add_argument("--one-tap", action="store_true", help="all sessions on one connection")
    parser.add_argument("--seed", type=int, default=Shape.seed)
    options = vars(parser.parse_args())
    out, turns = options.pop("out"), options.pop("turns")
    shape = Shape(**options, turns=range(turns, turns + 1) if turns else Shape.turns)
    print(json.dumps(asdict(Workload(shape).write(out))))


if __name__ == "__main__":
    main()
