"""What holds when several workers write one conversation, judged by what each model saw."""

import json
import random

import pytest

from tests.cache.stories import history_bytes
from tests.core.chat import Wire
from tests.core.simulation import meaning
from tests.core.workers import Fleet

RARE_ORDERS = 293, 310, 376, 445, 490, 510, 589, 927, 1146, 2030, 2206, 3253, 3365, 3427, 3604
RARE_ORDERS += 3243, 4172, 5180, 5276, 5346, 6216, 10314, 10726, 20327, 20330, 20557, 40880, 40911, 41376
WITH_SKIPS = 81199, 81304, 81493, 81512, 81763, 101286, 123052, 123459, 141422


def run(folder, seed, acts=14, **options):
    fleet = Fleet(folder, seed, **options)
    for _ in range(acts):
        fleet.act()
    return fleet.finish()


def history_of(fleet, timeline="main"):
    history = json.loads(history_bytes(fleet.wire.emitted, fleet.session, timeline, repairs="none"))
    return [meaning(item) for item in history["items"]], history["reasons"]


def was_seen(fleet, items):
    return any(items == [meaning(item) for item in worker.log[: len(items)]] for worker in fleet.workers)


def check(fleet):
    wire, tenant = fleet.wire, fleet.labels["tenant"]
    (key,) = {(e["session"], e["epoch"]) for e in wire.of("session.labelled") if e["labels"]["tenant"] == tenant}
    own = [(topic, event) for topic, event in wire.emitted if getattr(event, "epoch", None) == key[1]]
    events, ledger = [event for event in wire.events if event.get("epoch") == key[1]], wire.ledgers[key]

    def served(timeline):
        history = json.loads(history_bytes(own, key[0], timeline, repairs="none"))
        return [meaning(item) for item in history["items"]], history["reasons"]

    assert served("main") == ([meaning(item) for item in fleet.writer.log], [])

    kept = [item for timeline in ledger.timelines for item in served(timeline)[0]]
    said = [meaning(item) for worker in fleet.workers for item in worker.log]
    assert ([item for item in said if item not in kept], [item for item in kept if item not in said]) == ([], [])

    if "share" not in fleet.ways:  # A file that two servers wrote has a history that neither saw.
        complete = [items for items, reasons in map(served, ledger.timelines) if not reasons]
        assert [items for items in complete if not was_seen(fleet, items)] == []

    usage = [(event["key"], event["usage"]) for event in events if event["type"] == "response.completed"]
    billed = {name: used["total_tokens"] for name, used in usage if used}
    assert (sum(billed.values()), len(billed)) == (sum(w.tokens for w in fleet.workers), sum(1 for _, u in usage if u))

    ends = {ledger.provider_id(e["turn_id"]): e["status"] for e in events if e["type"] == "turn.completed"}
    finished = {turn for worker in fleet.workers for turn, status in worker.turns.items() if status == "completed"}
    assert {turn for turn, status in ends.items() if status == "completed"} == finished


@pytest.mark.parametrize("seed", [*range(60), *RARE_ORDERS])
def test_main_is_what_its_writer_saw_and_nothing_is_lost_or_unbilled(tmp_path, seed):
    check(run(tmp_path, seed, wire=Wire(restoring=seed % 20 == 0)))


@pytest.mark.parametrize("seed", [*range(60, 80), 60132, 60306, 60371])
def test_the_same_holds_when_taps_leave_out_what_has_been_published(tmp_path, seed):
    check(run(tmp_path, seed, 20, wire=Wire(restoring=seed % 20 == 0), skips=True))


@pytest.mark.parametrize("seed", [70948, 90052, 90607, 130575, *WITH_SKIPS])
def test_it_holds_for_a_turn_that_goes_on_after_another_server_has_taken_over(tmp_path, seed):
    check(run(tmp_path, seed, 18, skips=seed in WITH_SKIPS))


@pytest.mark.parametrize(("seed", "acts"), [(40434, 14), (51254, 24), (51779, 24)])
def test_an_order_that_cannot_be_untangled_leaves_main_incomplete(tmp_path, seed, acts):
    fleet = run(tmp_path, seed, acts, wire=Wire(restoring=seed == 40434))
    items, reasons = history_of(fleet)
    assert (items == [meaning(item) for item in fleet.writer.log], reasons) == (False, ["misplaced_item"])


def test_a_branch_that_inherits_a_misplaced_replay_is_incomplete(tmp_path):
    fleet = run(tmp_path, 122181, 18, skips=True)
    served = [history_of(fleet, timeline) for timeline in fleet.wire.of("timeline.started", "timeline")]
    assert [reasons for items, reasons in served if not was_seen(fleet, items)] == [["unknown_fork_point"]]


@pytest.mark.parametrize("rule", ["takeovers._drop_unseen", "takeovers.begin_turn", "moves.follow_rollout"])
def test_a_wrong_main_is_never_complete_even_if_a_rule_that_places_items_fails(tmp_path, monkeypatch, rule):
    monkeypatch.setattr(f"itemfold.core.lifecycle.{rule}", lambda *_: True)
    fleets = [run(tmp_path / str(seed), seed, 20, skips=seed % 2) for seed in range(100, 120)]
    wrong = [history_of(fleet)[1] for fleet in fleets if history_of(fleet)[0] != [meaning(i) for i in fleet.writer.log]]
    assert wrong
    assert [] not in wrong


@pytest.mark.parametrize("seed", range(200, 210))
def test_the_same_holds_for_each_of_two_tenants_who_use_one_session_id(tmp_path, seed):
    wire, rng = Wire(restoring=False), random.Random(seed)
    fleets = [Fleet(tmp_path, seed + n, wire, tenant) for n, tenant in enumerate(("acme", "bolt"))]
    for _ in range(20):
        rng.choice(fleets).act()
    for fleet in [fleet.finish() for fleet in fleets]:
        check(fleet)
