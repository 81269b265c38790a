"""Two servers that write one timeline."""

import hashlib

import pytest

from tests.cache.stories import assistant, call, output, user
from tests.core.chat import IDLE, USAGE

ONE, TWO, THREE = ([user(text), assistant(f"{text}!", id=f"msg_{text}")] for text in ("one", "two", "three"))


class Server:
    """Speaks through the chat, as one connection with one thread."""

    def __init__(self, chat, name, *injected, at=None):
        self.chat, self.headers, self.turn = chat, {"connection": name, "timestamp_ms": at}, None
        chat.headers = self.headers
        self.thread = chat.new_thread()
        if injected:
            chat.reply(chat.inject(*injected))
            chat.echo(*injected)

    def __enter__(self):
        self.chat.headers, self.chat.thread, self.chat.turn = self.headers, self.thread, self.turn
        return self.chat

    def __exit__(self, *_):
        self.turn = self.chat.turn

    def play(self, items):
        with self as chat:
            chat.start_turn(*items)
            chat.end_response(usage=USAGE)
            chat.end_turn()
        return self


def branches(chat):
    started = chat.of("timeline.started")
    assert {event["reason"] for event in started} <= {"superseded"}
    return [chat.ledger.history(event["timeline"], whole=True) for event in started]


def test_a_worker_that_was_given_up_for_dead_writes_a_branch_and_is_billed(chat):
    a = Server(chat, "a").play(ONE)
    b = Server(chat, "b", *ONE)
    a.play(TWO)
    b.play(THREE)
    assert (chat.history, branches(chat)) == (ONE + THREE, [ONE + TWO])
    assert [timeline == "main" for timeline in chat.of("response.completed", "timeline")] == [True, False, True]
    assert chat.of("timeline.incomplete") == []


@pytest.mark.parametrize("copied", [[], [user("two"), assistant("two!")]], ids=["without it", "with a copy"])
def test_a_turn_that_comes_after_the_rebuild_stays_off_main(chat, copied):
    a = Server(chat, "a").play(ONE)
    Server(chat, "b", *ONE, *copied).play(THREE)
    a.play(TWO)
    assert (chat.history, branches(chat)) == (ONE + copied + THREE, [ONE + TWO])


@pytest.mark.parametrize("added", [[], [user("a note")]])
def test_a_turn_that_the_rebuild_did_not_have_moves_to_a_branch_under_its_ids(chat, added):
    Server(chat, "a").play(ONE).play(TWO)
    ids = chat.of("item.added", "item_id")[2:]
    Server(chat, "b", *ONE, *added).play(THREE)
    (branch,) = chat.of("timeline.started", "timeline")
    assert (chat.history, branches(chat)) == (ONE + added + THREE, [ONE + TWO])
    assert [event["item_id"] for event in chat.ledger.timelines[branch]] == ids


@pytest.mark.parametrize("is_requested", [True, False])
@pytest.mark.parametrize("added", [[], [user("a note")]])
def test_a_fork_before_a_rebuilds_first_turn_begins_with_what_was_injected(chat, added, is_requested):
    Server(chat, "a").play(ONE).play(TWO)
    with Server(chat, "b", *ONE, *added):
        if is_requested:
            chat.request("thread/fork")
        chat.new_thread(forkedFromId=chat.thread)
    (fork,) = (event["timeline"] for event in chat.of("timeline.started") if event["reason"] == "fork")
    assert (chat.ledger.history(fork, whole=True), chat.of("timeline.incomplete")) == (ONE + added, [])


def test_a_worker_whose_records_all_come_late_does_not_take_main_and_doubles_nothing(chat):
    Server(chat, "a", at=1).play(ONE)
    Server(chat, "c", *ONE, at=3).play(THREE)
    Server(chat, "b", *ONE, at=2).play(TWO)
    assert (chat.history, branches(chat), len(chat.of("item.added"))) == (ONE + THREE, [ONE + TWO], 6)


def test_a_worker_with_a_slow_clock_takes_main_if_it_has_seen_the_last_writers_turn(chat):
    Server(chat, "a", at=1000).play(ONE)
    Server(chat, "b", *ONE, at=1).play(TWO)
    assert (chat.history, branches(chat)) == (ONE + TWO, [])


@pytest.mark.parametrize("connections", ["ab", "aa"])
def test_two_turns_at_once_do_not_interleave(chat, connections):
    servers = [Server(chat, name) for name in connections]
    for step in (lambda items: chat.start_turn(items[0]), lambda items: chat.raw(items[1]), lambda _: chat.end_turn()):
        for server, items in zip(servers, (ONE, TWO), strict=True):
            with server:
                step(items)
    assert (chat.history, branches(chat), chat.gauges) == (TWO, [ONE], IDLE)
    assert chat.of("turn.completed", "status") == ["completed"] * 2


def test_threads_that_only_follow_one_another_stay_on_main(chat):
    first = Server(chat, "a").play(ONE)
    Server(chat, "a").play(TWO)
    first.play(THREE)
    Server(chat, "b").play([user("four")])
    assert (chat.history, branches(chat)) == ([*ONE, *TWO, *THREE, user("four")], [])


@pytest.fixture
def lost_in_a_call(chat):
    with (a := Server(chat, "a")):
        chat.start_turn(user("pay"), call("call_0"))
        chat.end_response(usage=USAGE)
    Server(chat, "b", user("pay"), call("call_0"))
    return a


def test_the_turn_of_a_lost_machine_is_interrupted_and_the_history_whole(chat, lost_in_a_call):
    (ended,) = chat.of("turn.completed")
    assert (ended["status"], ended["usage"]["total_tokens"], chat.of("timeline.incomplete")) == ("interrupted", 15, [])
    assert chat.of("activity", "params")[-1]["turn"] == {"id": ended["turn_id"], "status": "interrupted"}


def test_if_it_was_only_slow_the_rest_of_its_turn_is_a_branch_and_counts_once(chat, lost_in_a_call):
    with lost_in_a_call:
        chat.raw(output("call_0"))
        chat.notify("thread/tokenUsage/updated", turnId=chat.turn, tokenUsage={"last": USAGE, "total": USAGE})
        chat.raw(assistant("paid"))
        chat.end_response(usage=USAGE)
        chat.end_turn()
    first, second = chat.of("turn.completed")
    assert (chat.history, branches(chat)) == (
        [user("pay"), call("call_0")],
        [[*chat.history, output("call_0"), assistant("paid")]],
    )
    assert (second["turn_id"], second["status"]) == (first["turn_id"], "completed")
    assert second["usage"] == second["earlier_usage"] == first["usage"]
    assert len(set(chat.of("response.completed", "key"))) == len(chat.of("response.completed")) == 2
    assert len(set(chat.of("item.added", "call_id")[1:3])) == 1
    assert (any(chat.of("item.added", "orphan")), chat.gauges) == (False, IDLE)


def test_what_the_harness_of_a_replaced_server_states_goes_to_its_branch(chat):
    a = Server(chat, "a").play(ONE)
    Server(chat, "b", *ONE)
    with a:
        chat.harness("historyReplaced", items=TWO)
    assert chat.history == ONE


def tell(chat, turn, items, after, by="backfill"):
    """One turn of the current thread's rollout."""
    messages = [("turn/started", {"turn": {"id": turn}}, {"after": after})]
    messages += [
        ("rawResponseItem/completed", {"turnId": turn, "item": item}, {"index": n}) for n, item in enumerate(items)
    ]
    messages += [("turn/completed", {"turn": {"id": turn, "status": "completed"}}, {"index": len(items)})]
    for method, params, place in messages:
        message = {
            "method": method,
            "params": {"threadId": chat.thread, **params},
            "emittedAtMs": len(chat.records) + 1,
        }
        chat.fold(message | {"rollout": {"by": by, "turn": turn, **place}})


def test_a_rebuild_that_comes_after_a_copy_of_its_rollout_doubles_nothing(chat):
    Server(chat, "a", at=1).play(ONE)
    late = Server(chat, "b", at=2)
    Server(chat, "c", *ONE, at=3).play(TWO)
    chat.headers, chat.thread = {"connection": "d", "timestamp_ms": 4}, late.thread
    for index, item in enumerate(ONE):
        params = {"threadId": late.thread, "turnId": "auto-compact-0", "item": item}
        place = {"by": "catch_up", "index": index}
        chat.fold({"method": "rawResponseItem/completed", "params": params, "rollout": place})
    chat.play(*THREE)
    with late:
        chat.reply(chat.inject(*ONE))
        chat.echo(*ONE)
    assert chat.history == ONE + THREE
    assert [branch for branch in branches(chat) if branch not in ([], ONE, ONE + TWO)] == []


def test_a_rollout_that_was_cut_back_and_went_on_is_main(chat):
    for turn, items, after in (("1", ONE, ""), ("2", TWO, "1"), ("3", THREE, "1"), ("2", TWO, "1")):
        tell(chat, turn, items, after)
    assert (chat.history, branches(chat)) == (ONE + THREE, [ONE + TWO])


@pytest.mark.parametrize("ran_since", [[], THREE])
def test_a_thread_that_is_met_in_the_middle_is_incomplete_until_its_past_comes(chat, ran_since):
    place = {"by": "catch_up", "turn": "2", "index": 2}
    chat.fold({"method": "rollout/caughtUp", "params": {"threadId": chat.thread}, "rollout": place})
    turns = [("1", ONE, ""), ("2", TWO, "1")]
    if ran_since:
        turns.append((chat.play(*ran_since), ran_since, "2"))
    assert chat.of("timeline.incomplete", "reason") == ["unknown_beginning"]
    for turn in turns:
        assert chat.of("timeline.filled") == []
        tell(chat, *turn)
    assert (chat.history, chat.of("timeline.filled", "reason")) == (ONE + TWO + ran_since, ["unknown_beginning"])
    assert len(chat.of("timeline.incomplete")) == 1


def test_a_thread_that_goes_on_after_another_process_closed_its_session_is_incomplete(chat):
    chat.fold(
        {"method": "turn/started", "params": {"threadId": "t", "turn": {"id": "2"}}},
        connection="a",
        sequence=9,
        previous="none",
    )
    assert chat.of("timeline.incomplete", "reason") == ["unknown_beginning"]


@pytest.mark.parametrize("has_rollout", [True, False])
def test_a_sub_agent_that_may_have_inherited_items_is_complete_only_with_its_rollout(chat, has_rollout):
    chat.start_turn(user("delegate"))
    chat.show("subAgentActivity", "call_0", agentThreadId="child")
    if has_rollout:
        chat.fold({"method": "thread/started", "params": {"thread": {"id": "child"}}, "rollout": {"by": "follower"}})
    chat.thread = "child"
    chat.play(user("task"))
    assert chat.of("timeline.incomplete", "reason") == ([] if has_rollout else ["unknown_beginning"])


@pytest.mark.parametrize("first_has_blobs", [True, False])
@pytest.mark.parametrize("make", [user, lambda text: call("call_0", text)], ids=["message", "call"])
def test_turning_blobs_on_or_off_between_a_turn_and_its_injection_doubles_nothing(chat, first_has_blobs, make):
    text = "x" * 70_000
    forms = [make(text), make(f"itemfold-blob:sha256:{hashlib.sha256(text.encode()).hexdigest()}")]

    def send(method, has_blobs, **params):
        item = {"items": [forms[has_blobs]]} if "inject" in method else {"item": forms[has_blobs]}
        chat.fold({"method": method, "params": {"threadId": chat.thread, **params, **item}, "blobs": has_blobs})

    send("rawResponseItem/completed", first_has_blobs, turnId="1")
    chat.new_thread()
    send("thread/inject_items", not first_has_blobs)
    send("rawResponseItem/completed", first_has_blobs, turnId="auto-compact-0")
    assert (len(chat.history), chat.of("item.revised")) == (1, [])
    chat.rebuild(forms[True])  # Text that only looks like the reference is another item.
    assert len(chat.of("item.added") + chat.of("item.revised")) == 2
