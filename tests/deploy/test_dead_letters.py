import base64
import json

import pytest

from tests.support.deployment import Deployment

BROKEN = b'{"text": "private words \x1b[2J'
HOSTILE = "\x1b]0;title\x07\n\u202e\x9b"


@pytest.fixture(scope="module")
def rejected(broker_address, tmp_path_factory):
    """A deployment whose operator has rejected three records."""
    with Deployment(broker_address, tmp_path_factory.mktemp("rejected")) as deployment:
        deployment.create_topics(3).produce(
            [
                ("a", {"method": "ping"}, {"partition": 0}),
                ("a", BROKEN, {"partition": 0}),
                ("a", None, {"partition": 0}),
                (HOSTILE, b"{", {"partition": 2}),
            ]
        )
        operator = deployment.start_operator()
        deployment.drain()
        operator.stop()
        yield deployment


def listed(deployment, *arguments):
    done = deployment.itemfold("dead-letters", *arguments)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.removesuffix("\n").split("\n")


def test_each_has_its_place_and_cause_and_none_of_its_text(rejected):
    *letters, summary = listed(rejected)

    raw = rejected.topic("raw")
    assert [letter.split()[:2] for letter in letters] == [
        [f"{raw}/0@1", "invalid_json"],
        [f"{raw}/0@2", "null_value"],
        [f"{raw}/2@0", "invalid_json"],
    ]
    assert summary == "3 in all: 2 invalid_json, 1 null_value"
    assert "private" not in "".join(letters)
    assert not any("original" in json.loads(line) for line in listed(rejected, "--json"))


def test_the_original_is_shown_on_request_and_cannot_drive_the_terminal(rejected):
    text, lines = listed(rejected, "--show-original"), listed(rejected, "--show-original", "--json")

    assert text[1].strip() == r'{"text": "private words \x1b[2J'
    assert base64.b64decode(json.loads(lines[0])["original"]) == BROKEN
    assert json.loads(lines[2])["session"] == HOSTILE
    assert all(line.isprintable() for line in text + lines)


def test_filters(rejected):
    assert listed(rejected, "--session", "a", "--reason", "invalid_json")[-1] == "1 in all: 1 invalid_json"
    assert listed(rejected, "--session", "b") == ["no dead letters"]


def test_aborted_records_are_hidden_and_foreign_ones_are_named_without_ending_the_list(rejected, deployment):
    letter = rejected.read("dead-letters")[0].value()
    topic = deployment.create_topics().topic("dead-letters")
    producer = deployment.producer(**{"transactional.id": deployment.prefix})
    producer.init_transactions()
    for values, end in (
        ([b"private words", letter], producer.commit_transaction),
        ([letter], producer.abort_transaction),
    ):
        producer.begin_transaction()
        for value in values:
            producer.produce(topic, value)
        producer.flush()
        end()

    done = deployment.itemfold("dead-letters", "--json")

    assert (done.returncode, len(done.stdout.splitlines())) == (1, 1)
    assert done.stderr == f"{topic}/0@0 is not a dead letter that this version of itemfold can read\n"
