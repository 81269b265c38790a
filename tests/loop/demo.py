"""`make demo-kafka`: a real App Server is killed before every turn, and rebuilt from the cache alone."""

import os
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.loop.harness import conversation, converse_undisturbed, converse_with_restarts, forgetful_model, prompt
from tests.support.appserver import NEWEST, ScriptedModel
from tests.support.broker import Broker, MissingTool
from tests.support.deployment import Deployment

TURNS = 6


def show(text=""):
    print(text, flush=True)


def demo(stack):
    directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    show(f"Codex App Server {NEWEST} -> tap -> Kafka -> operator -> cache -> the next App Server")
    show("Only the model is scripted. It names every call call_0, and most prompts are the same.\n")
    if not (address := os.environ.get("ITEMFOLD_TEST_BROKER")):
        show("Starting Apache Kafka on loopback (the first time, Maven fetches it)...")
        address = stack.enter_context(Broker(directory / "kafka")).address
    show("Starting `itemfold run` and `itemfold cache`...\n")
    deployment = stack.enter_context(Deployment(address, directory)).create_topics(2)
    operator, cache = deployment.start_operator(), deployment.start("cache", "--state-dir", directory / "cache")
    operator.ready()
    cache.ready()

    model = stack.enter_context(ScriptedModel(forgetful_model))
    for number, history in enumerate(converse_with_restarts(deployment, cache, model, NEWEST, "demo", TURNS)):
        rebuilt = f"{len(history['items']):2} items from the cache ({history['verdict']})"
        show(f"  turn {number + 1}: new server, {rebuilt}, prompt {prompt(number)!r}, then SIGKILL")

    deployment.drain()
    kept = sum(event.get("class") == "history" for event in deployment.events("items"))
    show(f"\nThe operator kept {kept} history items and dropped {operator.metric('itemfold_echoes_total'):.0f} echoes.")
    undisturbed = stack.enter_context(ScriptedModel(forgetful_model))
    converse_undisturbed(directory / "undisturbed", undisturbed, NEWEST, TURNS)
    seen = conversation(model.inputs[-1])
    if seen != conversation(undisturbed.inputs[-1]):
        sys.exit("The model's last input DIFFERS from that of a server that never restarted.")
    show(f"The model's last input, {len(seen)} items, equals that of a server that never restarted.")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with ExitStack() as stack:
            demo(stack)
    except MissingTool as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
