"""Whole sessions, recorded or written, with the history, verdict and usage that each must give.

A recording's answer is what the scripted model was sent. A written case's answer is model-labelled.
"""

import json
from collections import Counter

import pytest

from tests.capture.oracle import Folded, text_of
from tests.capture.support import read_lines
from tests.cli.support import run
from tests.support.deployment import RECORDINGS

CASES = sorted((RECORDINGS / "served").glob("*.expected.json"))
each_case = pytest.mark.parametrize("answer", CASES, ids=lambda path: path.name.partition(".")[0])


def files_of(answer):
    name = answer.name.partition(".")[0]
    return [file for end in (".parent.jsonl", ".jsonl") if (file := answer.with_name(name + end)).exists()]


def gist(item):
    if item["type"] == "message":
        return [item["role"], text_of(item)]
    fields = ("output",) if item["type"].endswith("_output") else ("name", "encrypted_content")
    return [item["type"], *(item[field] for field in fields if isinstance(item.get(field), str))]


@each_case
def test_a_session_is_served_as_it_is_labelled(answer, tmp_path):
    expected = json.loads(answer.read_bytes())
    assert run("fold", *files_of(answer), "--session", "s", "--out", tmp_path).exit_code in expected.get("exit", [0])
    events = read_lines(tmp_path / "items.jsonl")
    branches = [event["timeline"] for event in events if event["type"] == "timeline.started"]
    timeline = branches[0] if expected.get("timeline") else "main"

    printed = run("history", tmp_path, "--session", "s", "--timeline", timeline, *expected.get("arguments", [])).stdout

    served = json.loads(printed)
    if not (expected.get("or_incomplete") and served["verdict"] == "incomplete"):
        assert served["verdict"] in expected["verdict"]
        for item, wanted in zip(served["items"], expected.get("history", []), strict="history" in expected):
            assert [text[: len(start)] for text, start in zip(gist(item), wanted, strict=False)] == wanted
    tokens = Counter()
    for event in events:
        if event["type"] == "response.completed" and event["usage"]:
            tokens[event["model"]] += event["usage"]["total_tokens"]
    assert tokens == expected.get("usage", tokens)
    (tmp_path / "history.jsonl").write_text(printed)
    for key in ("shows", "hides"):
        for output, texts in expected.get(key, {}).items():
            assert {text in (tmp_path / f"{output}.jsonl").read_text() for text in texts} == {key == "shows"}


@each_case
def test_restoring_its_state_after_every_record_changes_nothing(answer):
    assert Folded(*files_of(answer), restoring=True).events
