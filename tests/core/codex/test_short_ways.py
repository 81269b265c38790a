"""Deltas, plain raw items and due echoes each have a short way through the core. It must be the long way's equal."""

import json
import random
from collections import Counter
from contextlib import closing

import pytest

from itemfold import Record, StoredFolder
from itemfold.core.codex import reading
from itemfold.core.folder import applying
from itemfold.wire.jsontext import MAX_DEPTH
from tests.bench.workload import Shape, Workload
from tests.core.chat import Chat, as_bytes
from tests.core.mutation import fold_damaged
from tests.core.simulation import Simulation
from tests.core.test_recordings import CASES, messages_of

SHORT_WAYS = [(applying, "cache_delta"), (applying, "drop_if_due_echo"), (reading, "_plain_raw_item")]
RAW_ITEM = '{"method":"rawResponseItem/completed",%s"params":{"threadId":"t","turnId":"u","item":%s}}'


def all_that_shows(records):
    with closing(StoredFolder()) as stored:
        return [
            (out.verdict, out.rules, as_bytes(out.events), stored.take_counts(), stored.take_changes())
            for out in map(stored.fold, records)
        ]


def compare(records, monkeypatch):
    """Returns how often each short way was taken."""
    taken = Counter()

    def counting(way):
        def counted(*arguments):
            taken[way.__name__] += bool(result := way(*arguments))
            return result

        return counted

    for module, name in SHORT_WAYS:
        monkeypatch.setattr(module, name, counting(getattr(module, name)))
    short = all_that_shows(records)
    for module, name in SHORT_WAYS:
        monkeypatch.setattr(module, name, lambda *_: None)

    assert short == all_that_shows(records)
    return taken


def test_on_the_benchmarks_traffic_which_takes_every_one(monkeypatch):
    lines = Workload(Shape(sessions=2, turns=range(5, 6)))
    records = [Record(line.session, bytes(line.message), offset) for offset, line in enumerate(lines)]

    taken = compare(records, monkeypatch)

    assert min(taken[name] for _, name in SHORT_WAYS) >= 10


@pytest.mark.parametrize("seed", range(10))
def test_on_a_taps_chain_with_records_lost_late_and_repeated_and_the_session_closed(seed, monkeypatch):
    rng, records, held = random.Random(seed), [], []
    for line in Workload(Shape(sessions=1, turns=range(4, 5), chained=True, seed=seed)):
        headers = {"connection": line.connection, "sequence": line.sequence, "previous": line.previous}
        record, chance = Record(line.session, bytes(line.message), **headers), rng.random()
        if chance < 0.06:
            held.append(record)
        if chance > 0.03:
            records.append(record)
        if chance > 0.98:
            records.append(Record(line.session, b'{"method":"harness/sessionClosed"}'))
        elif chance > 0.94 and held:
            records.append(held.pop())

    assert compare(records, monkeypatch)["cache_delta"]


@pytest.mark.parametrize("seed", range(40))
def test_on_awkward_and_damaged_sessions(seed, monkeypatch):
    chat, rng = Chat(restoring=False), random.Random(seed)
    Simulation(chat, seed).run(turns=4)
    messages = [json.loads(record.value) for record in chat.records] if seed % 4 else messages_of(*rng.choice(CASES))

    compare(chat.records + fold_damaged(messages, rng, restoring=False).records, monkeypatch)


@pytest.mark.parametrize("around", ["", '"id":1,', '"result":{},', '"emittedAtMs":-1,', '"jsonrpc":2,', '"params":7,'])
@pytest.mark.parametrize(
    "item",
    [
        '{"type":"a","n":1.50e400}',
        '{"type":"a","n":' + "9" * 30 + "}",
        '{"type":"a","text":"\\ud800"}',
        '{"type":"a","type":"b"}',
        *('{"type":"a","in":' + "[" * depth + "]" * depth + "}" for depth in (*range(MAX_DEPTH - 5, MAX_DEPTH), 5000)),
        "null",
    ],
    ids=lambda item: f"{item[:20]}-{len(item)}",
)
def test_on_raw_items_at_the_edge_of_what_is_read(around, item, monkeypatch):
    compare([Record("s", (RAW_ITEM % (around, item)).encode(), 0)], monkeypatch)
