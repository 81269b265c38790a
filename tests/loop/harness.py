"""A harness that keeps no log of its own: it has a tap on one side, and the cache on the other."""

import json
import re
import urllib.parse

import psutil

from tests.support.appserver import AppServer, call, reasoning, say
from tests.support.deployment import ITEMFOLD
from tests.support.waiting import wait_until

MINTED_ID = re.compile(r"\w+_[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def tapped_server(deployment, model, version, session, *flags, **options):
    tap = ITEMFOLD, "tap", "--session", session, "--spool-dir", deployment.directory / "spool", *flags, "--"
    return AppServer(deployment.directory / session, model, version, wrapper=tap, env=deployment.env, **options)


def prompt(number):
    return "continue" if number % 3 else f"question {number}"


def forgetful_model(shown):
    """A provider at its most awkward: its calls are all `call_0`, and most of what it says it has said before."""
    if shown[-1]["type"] == "function_call_output":
        return [say("done")]
    word = shown[-1]["content"][0]["text"]
    return [reasoning("thinking"), call("lookup", {"q": word})]


def fetch_history(cache, session, after_turn, **more):
    query = urllib.parse.urlencode({"after_turn": after_turn, "wait_ms": 30_000, **more})

    def answer():  # A cache that is starting or catching up is asked again, as the manual tells clients to.
        response = cache.get(f"/v1/sessions/{session}/history?{query}")
        return response[0] not in (None, 503) and response

    status, body, _ = wait_until(answer, "the cache")
    assert status == 200, body
    return json.loads(body)


def converse_with_restarts(deployment, cache, model, version, session, turns):
    """Run each turn on a new server, and yield the history that it was rebuilt from."""
    turn, history = None, {"items": [], "verdict": "complete"}
    for number in range(turns):
        with tapped_server(deployment, model, version, session) as server:
            thread = server.start_thread(ephemeral=True)
            if turn:
                history = fetch_history(cache, session, turn)
                server.request("thread/inject_items", threadId=thread, items=history["items"])
            turn = server.turn(thread, prompt(number))
            # Half the time the tap dies too, and the next one sends what it left.
            if number % 2 or number == turns - 1:
                psutil.Process(server.process.pid).children()[0].kill()
                server.process.wait(60)
        yield history


def converse_undisturbed(directory, model, version, turns):
    with AppServer(directory, model, version) as server:
        thread = server.start_thread(ephemeral=True)
        for number in range(turns):
            server.turn(thread, prompt(number))


def conversation(shown):
    """What the model was shown, apart from Codex's context and what the server stamps afresh."""
    return [_unstamped(item) for item in shown if not _is_context(item)]


def _is_context(item):
    if item["type"] != "message":
        return item["type"] in ("additional_tools", "configuration_update")
    text = item["content"][0]["text"]
    return (item["role"] == "developer" and "<turn_aborted>" not in text) or text.startswith("<environment_context>")


def _unstamped(item):
    stamps = {"internal_chat_message_metadata_passthrough", "id" if MINTED_ID.fullmatch(item.get("id", "")) else None}
    return {name: value for name, value in item.items() if name not in stamps and value is not None}
