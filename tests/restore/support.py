"""Holding a restored thread against one that never moved."""

import copy
import json
import shutil

from tests.capture.oracle import Agent, text_of
from tests.core.ledger import METADATA
from tests.support.appserver import call, run_code, say

EQUAL = ("tools", "instructions", "model", "prompt_cache_key", "reasoning", "service_tier", "text")


class Assistant(Agent):
    """An agent that also uses dynamic and MCP tools, goes on with its sub-agent, and compacts remotely."""

    def _script(self, shown):
        last = next(item for item in reversed(shown) if item.get("role") != "developer")
        text, has_code_mode = text_of(last), any(item["type"] == "additional_tools" for item in shown)
        if last["type"] == "compaction_trigger":
            return [{"type": "compaction", "id": "cmp_1", "encrypted_content": "sealed " * 20}]
        if text == "pay":
            return [run_code("await tools.exec_command({cmd: 'touch paid; sleep 60', login: false})")]
        if text.startswith("use "):
            code = f"text(await tools.{text[4:]}({{q: 'a word'}}))"
            return [run_code(code) if has_code_mode else call(text[4:], {"q": "a word"})]
        if text == "follow up" and has_code_mode:
            task = {"target": "kid", "message": "second task"}
            return [call("followup_task", task, "call_more", namespace="collaboration")]
        if text in ("wake it", "follow up"):
            child = next(json.loads(i["output"])["agent_id"] for i in shown if "agent_id" in str(i.get("output")))
            name, task = ("resume_agent", {"id": child}), ("send_input", {"target": child, "message": "second task"})
            return [call(*(name if text == "wake it" else task), f"call_{text[0]}", namespace="multi_agent_v1")]
        return [say(f"{text} {'and so on ' * 10}")] if text.startswith("say") else super()._script(shown)


def comparable(request, known_ids=()):
    """A request, a line for each item and setting, without what its own server stamped on the items that it added."""
    items = copy.deepcopy(request["input"])
    for item in items:
        if item.get("id") not in known_ids:
            item.pop(METADATA, None)
            item.pop("id", None)
    return [*(json.dumps(item) for item in items), *(json.dumps({key: request.get(key)}) for key in EQUAL)]


def ids_in(home):
    lines = (json.loads(line) for path in home.rglob("rollout-*") for line in path.read_bytes().splitlines())
    return {line["payload"].get("id") for line in lines if line["type"] == "response_item"} - {None}


def wipe(home, keep=("config.toml", "hooks.json")):
    """Lose all that Codex wrote. A worker's own configuration comes from its image."""
    for path in home.iterdir():
        if path.name not in keep:
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def turns_of(server, thread):
    turns = server.request("thread/read", threadId=thread, includeTurns=True)["thread"]["turns"]
    return [(turn["id"], turn["status"], turn["items"]) for turn in turns]


def next_turn_end(server, start, is_wanted=lambda thread: True):
    server.wait_for(lambda m: m.get("method") == "turn/completed" and is_wanted(m["params"]["threadId"]), start)


def compact(server, thread):
    start = len(server.received)
    server.request("thread/compact/start", threadId=thread)
    next_turn_end(server, start)


def with_sub_agent(server, thread, prompt):
    """Run a turn, and wait for the sub-agent's too."""
    start = len(server.received)
    server.turn(thread, prompt)
    next_turn_end(server, start, lambda ended: ended != thread)
