"""`itemfold export`, on Kafka."""

import json

import confluent_kafka
import pytest

from tests.analytics.support import rows
from tests.capture.support import histories, of_type
from tests.support.deployment import RECORDINGS
from tests.support.s3 import BUCKET, s3_server
from tests.support.waiting import wait_until

INPUTS = sorted(RECORDINGS.glob("*-v169.jsonl"))


def billed(events):
    return sum(
        {e["key"]: e["usage"]["total_tokens"] for e in of_type("response.completed", events) if e["usage"]}.values()
    )


def test_the_totals_equal_the_events_after_kills(deployment, tmp_path):
    deployment.create_topics(2).start_operator()
    tables = tmp_path / "tables"
    for number, name in enumerate(("sessions", "responses", "turns", "tool_calls", "items")):
        deployment.itemfold("publish", *INPUTS[number::5])
        log = tables / name / "_delta_log"
        before = max(len(list(log.glob("*.json"))), 1)
        export = deployment.start("export", "--tables", tables, "--commit-seconds", 0.1)
        wait_until(lambda log=log, before=before: len(list(log.glob("*.json"))) > before, export.output)
        export.kill()
    deployment.drain()
    assert deployment.itemfold("export", "--tables", tables, "--once").returncode == 0

    events = deployment.events("items")
    assert sum(row["total_tokens"] or 0 for row in rows(tables, "responses")) == billed(events) > 0
    assert sum(row["status"] is not None for row in rows(tables, "turns")) == len(of_type("turn.completed", events))
    on_main = [event for event in events if event.get("timeline") == "main"]
    assert sum(row["timeline"] == "main" for row in rows(tables, "items")) == sum(map(len, histories(on_main)))
    assert {row["outcome"] for row in rows(tables, "tool_calls")} >= {"completed"}

    deployment.itemfold("publish", INPUTS[0], "--session", "later")
    deployment.drain()
    for trimming in deployment.admin.delete_records(
        [confluent_kafka.TopicPartition(deployment.topic("items"), n, -1) for n in (0, 1)]
    ).values():
        trimming.result(30)
    assert "--accept-gap" in deployment.itemfold("export", "--tables", tables, "--once").stderr
    assert deployment.itemfold("export", "--tables", tables, "--once", "--accept-gap").returncode == 0


@pytest.mark.s3
def test_on_s3_through_an_erasure(deployment, tmp_path):
    deployment.create_topics().start_operator()
    deployment.itemfold("publish", INPUTS[0], "--session", "s")
    with s3_server(tmp_path / "s3") as (env, store):
        deployment.env |= env
        tables = f"s3://{BUCKET}/tables"
        export = deployment.start("export", "--tables", tables, "--text", "--commit-seconds", 0.1)
        deployment.drain()
        wait_until(
            lambda: export.metric("itemfold_export_events_total") and not export.metric("itemfold_export_lag_records"),
            export.output,
        )
        done = deployment.itemfold("erase", "--session", "s", "--tables", tables, "--yes")
        assert done.returncode == 0, done.stdout + done.stderr
        assert not [file for file in store.list("tables/items").collect() if "/part-" in file["path"]]
        usage = json.loads(deployment.itemfold("usage", tables, "--format", "json", "--by", "session").stdout)
    assert [(row["session"], row["total_tokens"]) for row in usage["rows"]] == [
        (None, billed(deployment.events("items")))
    ]
