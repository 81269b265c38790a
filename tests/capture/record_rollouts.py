"""Record the sample rollouts with real servers: `python -m tests.capture.record_rollouts`."""

import json
import re
import shutil
import tempfile
from pathlib import Path

from tests.support.appserver import RECORDED, AppServer, ScriptedModel, call, reasoning, say

NEWEST = RECORDED[-1]
ROLLOUTS = Path(__file__).parent / "rollouts"
LONG_TEXT = 300
SUMMARY = "a summary"
INJECTED = [
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "earlier question"}]},
    say("earlier answer"),
]


def script(shown):
    last = shown[-1]
    if last["type"] == "function_call_output" and "agent_id" in last["output"]:
        child = json.loads(last["output"])["agent_id"]
        return [call("wait_agent", {"targets": [child]}, "call_wait", namespace="multi_agent_v1")]
    if last["type"] == "function_call_output" or "<subagent_notification>" in last["content"][0]["text"]:
        return [say("done")]
    prompt = last["content"][0]["text"]
    if prompt.startswith("look up "):
        return [reasoning(prompt), call("lookup", {"q": prompt.removeprefix("look up ")})]
    if prompt.startswith("delegate"):
        task = {"message": "child task", "fork_context": "context" in prompt}
        return [call("spawn_agent", task, "call_spawn", namespace="multi_agent_v1")]
    return [say(SUMMARY if "COMPACTION" in prompt else f"re: {prompt}")]


def converse(directory, model, version):
    with AppServer(directory, model, version) as server:
        thread = server.start_thread()
        server.request("thread/inject_items", threadId=thread, items=INJECTED)
        first = server.turn(thread, "look up owl")
        server.turn(thread, "look up owl")
        mistake = server.turn(thread, "mistake")
        server.turn(
            server.request("thread/fork", threadId=thread)["thread"]["id"], "in the fork that keeps the mistake"
        )
        if version == NEWEST:
            server.request("thread/revert", threadId=thread, beforeTurnId=mistake)
        else:
            server.request("thread/rollback", threadId=thread, numTurns=1)
        server.turn(thread, "instead")
        fork = server.request("thread/fork", threadId=thread)["thread"]["id"]
        server.turn(fork, "in the fork")
        server.turn(server.request("thread/fork", threadId=fork)["thread"]["id"], "in the fork's fork")
        if version != RECORDED[0]:
            early = server.request("thread/fork", threadId=thread, lastTurnId=first)["thread"]["id"]
            server.turn(early, "in the early fork")
        server.turn(thread, "after the fork")
        server.stop()
    with AppServer(directory, model, version) as server:
        server.request("thread/resume", threadId=thread)
        server.turn(thread, "resumed")
        start = len(server.received)
        server.request("thread/compact/start", threadId=thread)
        server.wait_for(lambda message: message.get("method") == "turn/completed", start)
        server.turn(thread, "compacted")
        other = server.start_thread()
        server.turn(other, "hello")
        server.turn(other, "delegate")
        server.turn(other, "delegate with context")
        server.stop()
    return server.home / "sessions"


def scrub(value):
    """Cut Codex's long instructions down to their markers."""
    if isinstance(value, dict):
        return {key: scrub(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [scrub(inner) for inner in value]
    if isinstance(value, str) and len(value) > LONG_TEXT and not value.startswith("<subagent_notification>"):
        marker = re.match(r"\s*<([\w ]+)>", value)
        if marker:
            return f"<{marker[1]}>(cut)</{marker[1]}>"
        return f"(cut)\n{SUMMARY}" if value.endswith(SUMMARY) else "(cut)"
    return value


def record(version):
    target = ROLLOUTS / version
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as directory, ScriptedModel(script) as model:
        for rollout in converse(directory, model, version).rglob("rollout-*"):
            lines = rollout.read_bytes().replace(directory.encode(), b"").splitlines()
            scrubbed = (json.dumps(scrub(json.loads(line)), separators=(",", ":")) for line in lines)
            (target / rollout.name).write_text("".join(f"{line}\n" for line in scrubbed))


if __name__ == "__main__":
    for version in RECORDED:
        record(version)
