"""Restores through real Kafka, the operator and the cache, with OpenAI's SDK."""

import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from openai_codex import Codex, JsonRpcError

from tests.loop.harness import fetch_history
from tests.restore.support import Assistant, comparable
from tests.restore.workers import Workers, prompts
from tests.support.appserver import DEFAULT_MODEL
from tests.support.waiting import wait_until

pytestmark = pytest.mark.codex

KEY = {"ITEMFOLD_SIGNING_KEY": "k" * 32}


@pytest.fixture
def model():
    with Assistant(DEFAULT_MODEL) as model:
        yield model


def workers_on(deployment, model, cache):
    kafka = {"bootstrap_servers": deployment.address, "prefix": deployment.prefix}
    url = f"http://127.0.0.1:{cache.port}"
    return Workers(deployment.directory, model, restore_from=url, tap_args=["--restore-seconds=60"], **kafka)


def test_one_conversation_moves_among_three_homes_that_die(deployment, model, tmp_path):
    """Each turn is held against the same turn in a copy of the home that ran the turn before, with no itemfold."""
    deployment.create_topics(2).start_operator().ready()
    cache, rng = deployment.start("cache", "--state-dir", tmp_path / "cache").ready(), random.Random(22)
    workers, asked, paid, kills = workers_on(deployment, model, cache), ["run"], 2, 0
    with workers.on(last := "a") as codex:
        thread = codex.thread_start(config={"itemfold": {"session": "s", "labels": {"tenant": "acme"}}})
        turn = thread.run("run").id

    for number in range(1, 30):
        prompt = rng.choice(["run", "continue", f"say {number}", "run and stall"]) if number < 29 else "continue"
        workers.copy(last, "undisturbed")
        with workers.mounted("undisturbed"), Codex(workers.config()) as codex:
            codex.thread_resume(thread.id).run("continue")
        wanted, start = comparable(model.requests[-1]), len(model.requests)
        if rng.random() < 0.3:
            workers.lose(rng.choice([last, "a", "b", "c"]))

        with workers.on(last := rng.choice("abc")) as codex:
            resumed = codex.thread_resume(thread.id)
            if prompt == "run and stall":
                model.stalled.clear()
                turn = resumed.turn(prompt).id
                assert model.stalled.wait(60)
                wait_until(lambda turn=turn: has_output(deployment, turn), "the call's output to reach Kafka")
                workers.kill()
                kills += 1
            else:
                turn = resumed.run(prompt).id
        asked.append(prompt)
        paid += len(model.requests) - start - (prompt == "run and stall")
        got = comparable(model.requests[start])
        assert [line.replace(f'"{prompt}"', '"continue"') for line in got] == [
            line.replace(f'"{prompt}"', '"continue"') for line in wanted
        ], number

    history = fetch_history(cache, "s", turn, repairs="none")
    said = [item["content"][0]["text"] for item in history["items"] if item.get("role") == "user"]
    assert (said, history["verdict"], prompts(model)) == (asked, "complete", asked)
    deployment.drain()
    events = deployment.events("items")
    keys = [event["key"] for event in events if event["type"] == "response.completed" and event["usage"]]
    assert len(set(keys)) == len(keys) == paid
    assert kills >= 3
    assert cache.metric("itemfold_cache_restores_total", outcome="complete") >= 15


def has_output(deployment, turn):
    values = (record.value().decode() for record in deployment.read("raw"))
    return any(turn in value and "custom_tool_call_output" in value for value in values)


def test_a_worker_waits_for_the_operator_and_fails_without_it(deployment, model, tmp_path):
    operator = deployment.create_topics(2).start_operator().ready()
    cache = deployment.start("cache", "--state-dir", tmp_path / "cache").ready()
    workers = workers_on(deployment, model, cache)
    with workers.on("a") as codex:
        thread = codex.thread_start()
        fetch_history(cache, thread.id, thread.run("say one").id)
        operator.stop()
        thread.run("say two")

    with workers.on("b", tap_args=["--restore-seconds=0.5"]) as codex, pytest.raises(JsonRpcError) as failure:
        codex.thread_resume(thread.id)
    assert failure.value.data == {"cause": "behind"}

    with workers.on("b") as codex, ThreadPoolExecutor() as pool:
        resuming = pool.submit(codex.thread_resume, thread.id)
        codex.thread_start().run("say it in another thread")
        assert not resuming.done()
        deployment.start_operator()
        resuming.result(120).run("say three")
    assert prompts(model) == ["say one", "say two", "say three"]

    with socket.create_server(("127.0.0.1", 0)) as silent:
        away = {"restore_from": f"http://127.0.0.1:{silent.getsockname()[1]}", "tap_args": ["--restore-seconds=0"]}
        with workers.on("b", **away) as codex:
            codex.thread_resume(thread.id).run("say four")
        with workers.on("c", **away) as codex, pytest.raises(JsonRpcError) as failure:
            codex.thread_resume(thread.id)
    assert (prompts(model)[-2:], failure.value.data) == (["say three", "say four"], {"cause": "unreachable"})


def test_with_the_operator_down_only_a_copy_that_has_all_that_is_known_goes_on(deployment, model, tmp_path):
    operator = deployment.create_topics(2).start_operator().ready()
    cache = deployment.start("cache", "--state-dir", tmp_path / "cache").ready()
    workers = workers_on(deployment, model, cache)
    with workers.on("old") as codex:
        thread = codex.thread_start()
        thread.run("say one")
    with workers.on("latest") as codex:
        fetch_history(cache, thread.id, codex.thread_resume(thread.id).run("say two").id)
    operator.stop()

    # The first wait ends when the cache sees that the operator is down. In the second, the home is ahead of the cache.
    for prompt, seconds in (("say three", 3600), ("say four", 0.5)):
        with workers.on("latest", tap_args=[f"--restore-seconds={seconds}"]) as codex:
            turn = codex.thread_resume(thread.id).run(prompt).id
    with workers.on("old", tap_args=["--restore-seconds=0.5"]) as codex, pytest.raises(JsonRpcError) as failure:
        codex.thread_resume(thread.id)

    deployment.start_operator()
    history = fetch_history(cache, thread.id, turn)
    said = [item["content"][0]["text"] for item in history["items"] if item.get("role") == "user"]
    assert said == prompts(model) == ["say one", "say two", "say three", "say four"]
    assert (history["verdict"], failure.value.data) == ("complete", {"cause": "behind"})


def test_the_command_writes_all_that_reached_kafka_or_nothing(deployment, model, tmp_path):
    def restore(*options):
        url = f"http://127.0.0.1:{cache.port}"
        return deployment.itemfold("restore", url, "--thread", thread.id, "--codex-home", home, *options)

    operator, home = deployment.create_topics(2).start_operator().ready(), tmp_path / "new"
    cache = deployment.start("cache", "--state-dir", tmp_path / "cache").ready()
    with workers_on(deployment, model, cache).on("a") as codex:
        thread = codex.thread_start()
        fetch_history(cache, thread.id, first := thread.run("say one").id)
        operator.stop()
        thread.run("say two")

    elsewhere = "--prefix", f"{deployment.prefix}-without-topics"
    behind, cut_off = restore("--restore-seconds", 0.5), restore(*elsewhere)
    assert (behind.returncode, cut_off.returncode, list(home.rglob("rollout-*"))) == (2, 2, [])
    assert ("has not caught up" in behind.stderr, "pass --after-turn" in cut_off.stderr) == (True, True)
    for option in (f"--after-turn={first}", "--allow-incomplete"):
        assert restore(*elsewhere, option).returncode == 0

    deployment.start_operator()
    assert restore("--restore-seconds", 100).returncode == 0
    (in_use,) = (home / "sessions").rglob("rollout-*")
    assert "say two and so on" in in_use.read_text()


def test_a_thread_is_restored_for_its_tenant_from_the_archive_and_never_after_an_erasure(deployment, model, tmp_path):
    def token(tenant):
        return deployment.itemfold("token", "--label", f"tenant={tenant}", env=KEY).stdout.strip()

    def cause(**tap):
        with workers.on("c", tap_args=["--restore-seconds=0"], **tap) as codex, pytest.raises(JsonRpcError) as failure:
            codex.thread_resume(thread.id)
        return failure.value.data["cause"]

    blobs, long = tmp_path / "blobs", "say " + "a long prompt " * 6000
    deployment.create_topics(2).start_operator().ready()
    kept = "--blobs", blobs, "--archive", tmp_path / "archive", "--archive-interval-seconds", 1
    cache = deployment.start("cache", "--state-dir", tmp_path / "lost", *kept, env=KEY).ready()
    workers = workers_on(deployment, model, cache)
    with workers.on("a", session="s", labels={"tenant": "acme"}, blobs=blobs) as codex:
        thread = codex.thread_start()
        thread.run(long)
    deployment.produce([("s", {"method": "harness/sessionClosed"})])
    deployment.drain()
    own = {"Authorization": f"Bearer {token('acme')}"}
    wait_until(lambda: b'"closed":"closed"' in cache.get("/v1/sessions", own)[1], "the close")
    wait_until(lambda: cache.metric("itemfold_cache_archive_lag_seconds") == 0, "the archive")
    cache.kill()
    cache = deployment.start("cache", "--state-dir", tmp_path / "cache", *kept, env=KEY).ready()
    workers = workers_on(deployment, model, cache)

    assert (cause(token=token("other")), cause(token="wrong")) == ("unknown", "refused")
    for worker in "ba":
        with workers.on(worker, token=token("acme"), blobs=blobs) as codex:
            turn = codex.thread_resume(thread.id).run(f"say it on {worker}").id
    assert prompts(model) == [long, "say it on b", "say it on a"]
    history = json.loads(cache.get(f"/v1/sessions/s/history?after_turn={turn}", own)[1])
    assert (history["reasons"], len(history["items"])) == ([], 6)

    deployment.produce([("s", {"method": "harness/sessionErased"})])
    wait_until(lambda: cache.get(f"/v1/threads/{thread.id}", own)[0] == 404, "the erasure")
    assert cause(token=token("acme")) == "unknown"
    wait_until(
        lambda: all(b"say it on" not in path.read_bytes() for path in (tmp_path / "cache").glob("cache.sqlite*")),
        "the text to go",
    )
