"""What a file's records say about their own place."""

import json

import pytest

from itemfold.capture.files import expand, read_records
from tests.capture.support import fold, line, raw_item
from tests.capture.test_rollouts import ROLLOUTS
from tests.support.appserver import RECORDED


def test_a_session_keeps_its_ids_whatever_comes_before_it(tmp_path):
    own, other = tmp_path / "own.jsonl", tmp_path / "other.jsonl"
    own.write_bytes(line(raw_item("mine")))
    other.write_bytes(line(raw_item("theirs")) * 3)
    assert [event for event in fold(ROLLOUTS, other, own) if event["session"] == "own"] == fold(own)


@pytest.mark.parametrize("version", RECORDED)
def test_each_turn_names_the_last_standing_turn_before_it(version):
    messages = [json.loads(record.value) for record in read_records(expand([ROLLOUTS / version]))]
    starts = [message for message in messages if message.get("method") == "turn/started"]
    after = {start["params"]["turn"]["id"]: start["rollout"]["after"] for start in starts}
    cuts = [message for message in messages if message.get("method") in ("thread/revert", "thread/rollback")]
    taken_back = cuts[0]["rollout"]["turn"]
    fork = next(message["params"] for message in messages if message.get("method") == "thread/fork")

    assert starts[0]["rollout"]["after"] == ""
    assert set(after.values()) <= {"", *after}
    assert list(after.values()).count(after[taken_back]) >= 2, "the next turn follows what the cut left"
    assert fork.get("lastTurnId") in (None, *after.values())
