"""What capture says about service tiers and samples."""

import json

import pytest

from tests.capture.support import fold, of_type, published, request
from tests.support.appserver import AppServer, ScriptedModel, call, say

PARENT, FORK = "01a00000-0001-7000-8000-000000000000", "01a00000-0005-7000-8000-000000000000"


def test_a_sample_is_published_without_its_prompt_or_text(tmp_path):
    counts = {"responseId": "r", "sourceTurnId": "t", "inputTokens": 9, "cachedInputTokens": 1, "outputTokens": 2}
    asked = request(1, "thread/sample", threadId="t1", model="m", prompt="secret", expectedTurnId="t")

    lines = published(tmp_path, ("client", asked), ("server", {"id": 1, "result": counts | {"text": "secret"}}))

    assert [each["message"] for each in lines] == [
        request(1, "thread/sample", threadId="t1", model="m"),
        {"id": 1, "result": counts},
    ]


def billed(home):
    return [event["service_tier"] for event in of_type("response.completed", fold(home))]


@pytest.mark.codex
def test_a_backfill_bills_the_tier_that_each_request_had(tmp_path):
    def switch_in_flight(shown):
        if "switch" not in json.dumps(shown[-1].get("content")):
            return [say("ok")]
        server.request("thread/settings/update", threadId=thread, serviceTier="priority")
        return [call("lookup", {"q": "x"})]

    with ScriptedModel(switch_in_flight, "gpt-5.5") as model, AppServer(tmp_path, model) as server:
        thread = server.start_thread()
        for prompt in ("switch", "next"):
            server.turn(thread, prompt)
        server.turn(server.request("thread/fork", threadId=thread)["thread"]["id"], "in the fork")
        server.stop()

    assert billed(server.home) == model.tiers == [None, None, "priority", None]


def write_rollout(home, header, *entries):
    stamp = f"2026-11-10T10:00:0{header['id'][12]}Z"
    lines = [("session_meta", header | {"timestamp": stamp, "cli_version": "1"}), *entries]
    (home / "sessions").mkdir(exist_ok=True)
    text = "".join(json.dumps({"timestamp": stamp, "type": kind, "payload": payload}) + "\n" for kind, payload in lines)
    (home / f"sessions/rollout-x-{header['id']}.jsonl").write_text(text)


FAST = "event_msg", {"type": "thread_settings_applied", "thread_settings": {"service_tier": "priority"}}


def turn(number):
    turn_id = f"01a00000-000{number}-7000-8000-000000000000"
    return (
        ("event_msg", {"type": "task_started", "turn_id": turn_id}),
        ("turn_context", {"model": "m"}),
        ("response_item", say(f"answer {number}")),
        ("token_usage_record", {"usage": {"total_tokens": number}}),
        ("event_msg", {"type": "task_complete", "turn_id": turn_id}),
    )


def test_a_fork_does_not_take_the_tier_that_its_file_repeats(tmp_path):
    write_rollout(tmp_path, {"id": PARENT}, FAST, *turn(2))
    write_rollout(tmp_path, {"id": FORK, "forked_from_id": PARENT}, FAST, *turn(2), *turn(6))
    assert billed(tmp_path) == ["priority", None]


@pytest.mark.parametrize(
    ("slug", "version", "tier"), [("m", "2", None), ("other", "1", None), ("other", "2", "priority")]
)
def test_a_backfill_leaves_out_a_tier_that_the_homes_model_list_rules_out(tmp_path, slug, version, tier):
    write_rollout(tmp_path, {"id": PARENT}, FAST, *turn(2))
    cache = {"client_version": version, "models": [{"slug": slug, "service_tiers": []}]}
    (tmp_path / "models_cache.json").write_text(json.dumps(cache))
    assert billed(tmp_path) == [tier]
