"""One server, and the conversations of several users."""

from itemfold.capture.publisher import Publisher
from tests.capture.support import fold, histories, line, of_type, raw_item, request, thread_started


def opened(publisher, number, thread, method="thread/start", params=None, parent=None, **binding):
    publisher.observe("client", line(request(number, method, **params or {})), **binding)
    publisher.observe("server", line(thread_started(thread, forkedFromId=parent)))
    result = {"thread": {"id": thread, "forkedFromId": parent}, "model": "m"}
    publisher.observe("server", line({"id": number, "result": result}))
    publisher.observe("server", line(raw_item(f"in {thread}", thread)))


def test_each_thread_goes_to_its_binding_and_a_fork_with_its_parent(tmp_path):
    with Publisher(tmp_path / "out.jsonl", session="rest", labels={"pool": "eu"}) as publisher:
        opened(publisher, 1, "a", session="ann", labels={"user": "ann"})
        opened(publisher, 2, "b", params={"config": {"itemfold": {"session": "bob"}}})
        opened(publisher, 3, "c")
        opened(publisher, 4, "f", "thread/fork", {"threadId": "a"}, "a")

    events = fold(tmp_path / "out.jsonl")

    assert histories(events) == [["in a"], ["in b"], ["in c"], ["in a", "in f"]]
    assert [event["session"] for event in of_type("item.added", events)] == ["ann", "bob", "rest", "ann"]
    assert {event["session"]: event["labels"] for event in of_type("session.labelled", events)} == {
        "ann": {"pool": "eu", "user": "ann"},
        "bob": {"pool": "eu"},
        "rest": {"pool": "eu"},
    }
    assert of_type("dead_letter", events) == []


def test_a_request_can_be_claimed_once_for_its_own_call_and_not_after_the_client_has_answered(tmp_path):
    with Publisher(tmp_path / "out.jsonl") as publisher:
        for number in (0, 1):
            publisher.observe("server", line(request(number, "item/tool/call", threadId="t", callId="call_0")))
        publisher.observe("client", line({"id": 1, "result": {}}))
        attempts = [(0, "other", "call_0"), (0, "t", "call_1"), (1, "t", "call_0"), *[(0, "t", "call_0")] * 2]
        assert [publisher.claim(*attempt) for attempt in attempts] == [False, False, False, True, False]
