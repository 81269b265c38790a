"""An application that sees only public ids answers a real App Server's calls."""

import json
from contextlib import closing

from itemfold.capture.publisher import Publisher
from tests.loop.harness import tapped_server
from tests.support.appserver import ScriptedModel, call, on_servers, say, tool_output
from tests.support.waiting import wait_until

SESSION = "answers"


def provider(shown):
    """It names every call `call_0`, and makes one for each word of the prompt, one after the other."""
    start = max(index for index, item in enumerate(shown) if item.get("role") == "user")
    words = shown[start]["content"][0]["text"].split()
    answered = sum(item["type"] == "function_call_output" for item in shown[start:])
    if answered == len(words):
        return [say("done")]
    if words[answered] == "run":
        escalated = {"cmd": "echo it ran", "login": False, "sandbox_permissions": "require_escalated"}
        return [call("exec_command", escalated | {"justification": "a test"})]
    return [call("lookup", {"q": words[answered]})]


class Application:
    """Reads `activity` and nothing else."""

    def __init__(self, publisher):
        self.publisher = publisher
        self.answered = []

    def handle(self, event):
        params = event["params"]
        if event["method"] == "item/tool/call":
            self.answer(params["callId"], tool_output(f"meaning {len(self.answered)} of {params['arguments']['q']}"))
        elif event["method"] == "item/commandExecution/requestApproval":
            self.answer(params["itemId"], {"decision": "accept"})

    def answer(self, call_id, result):
        # Neither the provider's id nor an earlier call's may settle this one.
        for wrong in ["call_0", *self.answered[-1:]]:
            self.publisher.tool_result(SESSION, wrong, tool_output("wrong"))
        self.publisher.tool_result(SESSION, call_id, result)
        self.answered.append(call_id)


def run_turn(server, bus, application, thread, text):
    """The harness's part: it writes each accepted reply to the server."""
    turn = server.start_turn(thread, text, approvalPolicy="on-request")

    def finished():
        for event in (json.loads(record.value()) for record in bus.consume(100, 0.02) if not record.error()):
            if event["type"] == "activity":
                application.handle(event)
            elif event["type"] == "result.accepted":
                server.send(event["reply"])
        return any(m.get("method") == "turn/completed" and m["params"]["turn"]["id"] == turn for m in server.received)

    wait_until(finished, lambda: f"the turn to end, after {server.received[-2:]}")


def outputs(model):
    shown = model.inputs[-1]
    return [item["output"].splitlines()[-1] for item in shown if item["type"] == "function_call_output"]


@on_servers()
def test_answers_by_public_id_reach_the_right_calls_through_an_approval_a_fork_and_a_resume(
    deployment, tmp_path, version, model_name
):
    deployment.create_topics().start_operator().ready()
    with (
        ScriptedModel(provider, model_name) as model,
        Publisher(deployment.connection, spool_dir=tmp_path / "application") as publisher,
        closing(deployment.consumer("activity", "results")) as bus,
    ):
        application = Application(publisher)
        before = ["meaning 0 of owl", "meaning 1 of owl", "it ran", "meaning 3 of wren"]

        with tapped_server(deployment, model, version, SESSION, answer=None) as server:
            thread = server.start_thread()
            run_turn(server, bus, application, thread, "owl owl run wren")
            assert outputs(model) == before

            fork = server.request("thread/fork", threadId=thread)["thread"]["id"]
            run_turn(server, bus, application, fork, "owl lark")
            assert outputs(model) == [*before, "meaning 4 of owl", "meaning 5 of lark"]
            server.stop()

        with tapped_server(deployment, model, version, SESSION, answer=None) as server:
            server.request("thread/resume", threadId=thread)
            run_turn(server, bus, application, thread, "owl run owl")
            assert outputs(model) == [*before, "meaning 6 of owl", "it ran", "meaning 8 of owl"]
            server.stop()

    deployment.drain()
    results = deployment.events("results")
    accepted = [result for result in results if result["type"] == "result.accepted"]
    assert [result["call_id"] for result in accepted] == application.answered
    assert len(set(application.answered)) == 9
    assert {result["provider_call_id"] for result in accepted} == {"call_0"}
    assert len(results) - len(accepted) == 9 + 8
    activity = json.dumps(deployment.events("activity"))
    assert [provider_id for provider_id in ("call_0", thread, fork) if provider_id in activity] == []
