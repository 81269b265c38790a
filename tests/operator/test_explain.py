"""`itemfold explain`, beside the operator whose work it explains."""

import json

import confluent_kafka
import pytest

from itemfold.cli.inputs import SAMPLE
from itemfold.kafka.topics import ALL_TOPICS
from itemfold.wire.session_ids import diverted_id
from tests.operator.stage import said


def explained(deployment, session, *flags):
    done = deployment.itemfold("explain", "--session", session, "--json", *flags)
    assert done.returncode == 0, done.stderr
    return list(map(json.loads, done.stdout.splitlines())), done.stderr


def test_it_gives_the_operators_ids_and_writes_nothing(deployment):
    deployment.create_topics(2).start_operator("--namespace", "live")
    for session in ("another", "s", "a third"):
        deployment.itemfold("publish", SAMPLE, "--session", session)
    deployment.drain()
    added = [event for event in deployment.events("items") if (event["type"], event["session"]) == ("item.added", "s")]
    prompt, ends = next(event for event in added if event["position"] == 0), deployment.ends(*ALL_TOPICS)

    steps, warnings = explained(deployment, "s", "--namespace", "live")
    about_one, _ = explained(deployment, "s", "--namespace", "live", "--item", prompt["item_id"])
    one_turn, _ = explained(deployment, "s", "--namespace", "live", "--turn", prompt["turn_id"])

    assert [step["offset"] for step in steps] == [r.offset() for r in deployment.read("raw") if r.key() == b"s"]
    assert [item["item_id"] for step in steps for item in step["items"] if item["kept"]] == [
        e["item_id"] for e in added
    ]
    copies = [item for step in about_one for item in step["items"]]
    assert [(item["item_id"], item["kept"]) for item in copies] == [(prompt["item_id"], n == 0) for n in range(5)]
    assert sum(step["method"] == "turn/completed" for step in one_turn) == 1
    assert (warnings, deployment.ends(*ALL_TOPICS)) == ("", ends)
    assert deployment.itemfold("explain", "--session", "never").returncode == 2


@pytest.mark.parametrize(("chained", "words"), [(True, "has left"), (False, "may have left")])
def test_it_says_when_the_beginning_has_left_the_topic(deployment, chained, words):
    def headers(number):
        return {"connection": "c", "sequence": str(number), "previous": str(number - 1) if number else "none"}

    deployment.create_topics().produce(
        (*said(str(n))[:2], {"headers": headers(n) if chained else {}}) for n in range(3)
    )
    assert explained(deployment, "chat")[1] == ""
    (trimming,) = deployment.admin.delete_records(
        [confluent_kafka.TopicPartition(deployment.topic("raw"), 0, 1)]
    ).values()
    trimming.result(30)
    assert f"beginning {words} the topic" in explained(deployment, "chat")[1]


def test_a_session_that_expired_and_came_back_has_its_new_ids(deployment):
    start, flags = 1_700_000_000_000, ("--idle-retention-days", "1")
    later = [("other", said(str(n))[1], {"timestamp": start + 200_000_000 + n}) for n in range(7)]
    deployment.create_topics().configure("raw", {"retention.ms": -1})
    deployment.configure("items", {"retention.ms": -1})
    deployment.produce([(*said("one")[:2], {"timestamp": start}), *later, said("two")])
    deployment.start_operator(*flags)
    deployment.drain()
    steps, _ = explained(deployment, "chat", *flags)
    own = [event.get("item_id") for event in deployment.events("items") if event["session"] == "chat"]
    assert [step["items"][0]["item_id"] if step["items"] else None for step in steps] == own
    assert steps[1]["rule"] == "session expired"


def test_it_explains_a_diverted_session_by_its_own_records(deployment):
    deployment.create_topics(2).produce(said(t, headers={"labels": json.dumps({"tenant": t})}) for t in "ab")

    for offset, session in enumerate(("chat", diverted_id("chat", {"tenant": "b"}))):
        assert [step["offset"] for step in explained(deployment, session)[0]] == [offset]
