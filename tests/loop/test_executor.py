"""A process that knows only public ids answers a real server, through `tap --answer`."""

import asyncio
import json
import subprocess
import sys
import time
from pathlib import Path

from itemfold.blobs.store import Blobs
from itemfold.executor import Executor, decision, text_output
from itemfold.wire.events import Activity
from tests.cache.service import Publisher
from tests.loop.harness import tapped_server
from tests.loop.test_tool_results import outputs, provider
from tests.support.appserver import ScriptedModel, on_servers, tool_output

EXAMPLE = Path(__file__).parents[2] / "examples/executor.py"


@on_servers()
def test_the_example_answers_two_workers_whose_ids_are_all_the_same(deployment, version, model_name):
    assert len(EXAMPLE.read_text().splitlines()) < 20
    deployment.create_topics(2).start_operator()
    with (
        ScriptedModel(provider, model_name) as one,
        ScriptedModel(provider, model_name) as other,
        tapped_server(deployment, one, version, "one", "--answer", answer=None) as first,
        tapped_server(deployment, other, version, "other", "--answer", answer=None) as second,
    ):
        turns = {first: first.start_turn(first.start_thread(), "owl lark")}
        first.wait_for(lambda message: message.get("method") == "item/tool/call")
        command = [sys.executable, EXAMPLE, deployment.address, deployment.prefix]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as executor:
            try:
                turns[second] = second.start_turn(second.start_thread(), "wren")
                assert [executor.stdout.readline().split()[1] for _ in range(3)] == ["accepted"] * 3
            finally:
                executor.kill()
        for server, turn in turns.items():
            server.finish_turn(turn)
    assert (outputs(one), outputs(other)) == (["found owl", "found lark"], ["found wren"])


@on_servers()
async def test_an_executor_learns_each_outcome(deployment, version, model_name):
    deployment.create_topics().start_operator()
    with (
        ScriptedModel(provider, model_name) as model,
        tapped_server(deployment, model, version, "s", "--answer", answer=None) as server,
    ):
        turn = server.start_turn(server.start_thread(), "run owl", approvalPolicy="on-request")
        async with Executor(deployment.connection) as executor:
            calls = aiter(executor)
            approval = await anext(calls)
            results = text_output("no decision"), decision("accept"), decision("decline")
            outcomes = [await executor.answer(approval, result) for result in results]
            assert (approval.tool, outcomes) == (None, ["wrong_shape", "accepted", "already_answered"])

            call = await anext(calls)
            asked = server.wait_for(lambda message: message.get("method") == "item/tool/call")
            server.send({"id": asked["id"], "result": tool_output("from the client")})
            await asyncio.to_thread(server.finish_turn, turn)
            assert await executor.answer(call, text_output("late")) == "answered_directly"
    assert outputs(model) == ["it ran", "from the client"]


def asked(number, arguments, seconds_ago=0, **more):
    params = {"callId": f"call-{number}", "tool": "lookup", "arguments": arguments}
    where = {"session": "s", "epoch": "e", "seq": number, "time_ms": int((time.time() - seconds_ago) * 1000)}
    return "activity", Activity(method="item/tool/call", params=params, request_id=number, **where, **more)


async def test_a_call_from_long_ago_is_not_new_for_having_been_folded_now(deployment):
    publisher = Publisher(deployment.create_topics())
    publisher.send([asked(0, "old", 10 * 86_400), asked(1, "waiting", 600)])
    async with Executor(deployment.connection) as executor, asyncio.timeout(120):
        calls = aiter(executor)
        assert (await anext(calls)).arguments == "waiting"
        publisher.send([asked(2, "old", 10 * 86_400), asked(3, "new")])
        assert (await anext(calls)).arguments == "new"


async def test_a_call_waits_for_its_missing_blob_and_holds_up_no_other(deployment, tmp_path, monkeypatch):
    monkeypatch.setattr("itemfold.executor.BLOB_RETRY_SECONDS", 0.1)
    long = json.dumps({"text": "x" * 100_000}).encode()
    reference = json.loads(Blobs(tmp_path / "elsewhere").offload("s", long))["text"]
    Publisher(deployment.create_topics()).send([asked(0, reference, blobs=True), asked(1, "short")])
    async with Executor(deployment.connection, blobs=tmp_path / "blobs") as executor, asyncio.timeout(120):
        calls = aiter(executor)
        assert (await anext(calls)).arguments == "short"
        Blobs(tmp_path / "blobs").offload("s", long)
        assert (await anext(calls)).arguments == "x" * 100_000
