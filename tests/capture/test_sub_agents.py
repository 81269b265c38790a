"""A sub-agent that begins with its parent's items."""

import json
import re

import pytest

from tests.capture.oracle import Agent, Folded, text_of
from tests.loop.harness import conversation
from tests.support.appserver import DEFAULT_MODEL, OLD_MODEL, AppServer
from tests.support.deployment import ITEMFOLD

pytestmark = pytest.mark.codex


def without_repairs(items):
    """Codex answers the spawning call for the sub-agent, in each request and not in its history."""
    return [item for item in conversation(items) if item["type"] != "function_call_output"]


class Delegator(Agent):
    def _script(self, shown):
        """A version 1 sub-agent gets its parent's items only on request."""
        items = super()._script(shown)
        if items[0].get("namespace") == "multi_agent_v1":
            items[0]["arguments"] = json.dumps({"message": "child task", "fork_context": True})
        return items


@pytest.mark.parametrize(
    ("model_name", "compacts"), [(DEFAULT_MODEL, False), (DEFAULT_MODEL, True), (OLD_MODEL, False)]
)
@pytest.mark.parametrize("raw", [False, True], ids=["rollouts", "raw events"])
def test_a_sub_agent_is_served_what_its_model_saw(tmp_path, raw, model_name, compacts):
    out = tmp_path / "out.jsonl"
    tap = ITEMFOLD, "tap", "--out", out, "--session", "s", "--"
    with Delegator(model_name) as model, AppServer(tmp_path, model, wrapper=tap, raw=raw) as server:
        thread = server.start_thread()
        for prompt in ("hello", "run", "hello"):
            server.turn(thread, prompt)
        if compacts:
            start = len(server.received)
            server.request("thread/compact/start", threadId=thread)
            server.wait_for(lambda message: message.get("method") == "turn/completed", start)
        server.turn(thread, "delegate")
        server.wait_for(lambda m: m.get("method") == "turn/completed" and m["params"]["threadId"] != thread)
        server.stop()
    shown = next(shown for shown in model.inputs if re.search("NEW_TASK|^child task", text_of(shown[-1])))

    for sources in ([out], [server.home], [out, server.home, server.home], [server.home, out]):
        folded = Folded(*sources)
        history = folded.served(folded.branch(reason="sub_agent"))
        assert without_repairs(history["items"][:-1]) == without_repairs(shown)
        assert (history["verdict"], folded.tokens) == ("complete", 15 * len(model.inputs))
