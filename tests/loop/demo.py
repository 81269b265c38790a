"""`make demo-kafka`: every turn of a conversation runs on a new worker, which restores the thread from the cache."""

import os
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from openai_codex import Codex

from tests.restore.support import Assistant, comparable
from tests.restore.workers import Workers
from tests.support.appserver import DEFAULT_MODEL, WITH_THE_SDK
from tests.support.broker import Broker, MissingTool
from tests.support.deployment import Deployment

PROMPTS = ("run a command", "continue", "continue", "run another", "say goodbye")


def show(text=""):
    print(text, flush=True)


def demo(stack):
    directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    show(f"OpenAI's SDK -> tap -> Codex {WITH_THE_SDK}, and tap -> Kafka -> operator -> cache -> the next worker")
    show("Only the model is scripted.\n")
    if not (address := os.environ.get("ITEMFOLD_TEST_BROKER")):
        show("Starting Apache Kafka on loopback (the first time, Maven fetches it)...")
        address = stack.enter_context(Broker(directory / "kafka")).address
    show("Starting `itemfold run` and `itemfold cache`...\n")
    deployment = stack.enter_context(Deployment(address, directory)).create_topics(2)
    operator, cache = deployment.start_operator(), deployment.start("cache", "--state-dir", directory / "cache")
    operator.ready()
    cache.ready()

    model = stack.enter_context(Assistant(DEFAULT_MODEL))
    url = f"http://127.0.0.1:{cache.port}"
    workers = Workers(directory, model, bootstrap_servers=address, prefix=deployment.prefix, restore_from=url)
    with workers.on("0") as codex:
        thread = codex.thread_start()
        thread.run("hello")
        workers.kill()
    show(f"  worker 1 starts the thread {thread.id}, and is killed")
    for number, prompt in enumerate(PROMPTS, 1):
        start = len(model.requests)
        with workers.mounted(str(number - 1)), Codex(workers.config()) as codex:
            codex.thread_resume(thread.id).run(prompt)
        native, start = model.requests[start], len(model.requests)
        workers.lose(str(number - 1))
        with workers.on(str(number)) as codex:
            codex.thread_resume(thread.id).run(prompt)
            workers.kill()
        if comparable(model.requests[start]) != comparable(native):
            sys.exit(f"The request of worker {number + 1} DIFFERS from that of a resume on the disk before it.")
        show(f"  worker {number + 1} has an empty disk, resumes with {len(native['input'])} items, and is killed")

    show("\nEach request to the model equalled that of a resume on the disk that had the thread.")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with ExitStack() as stack:
            demo(stack)
    except MissingTool as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
