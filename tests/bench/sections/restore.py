"""`itemfold restore` of one long thread from a running cache into an empty home."""

import json
import shutil
import time
import uuid

from tests.bench.meter import verify
from tests.bench.report import at_most, ratio
from tests.capture.oracle import Agent
from tests.support.appserver import DEFAULT_MODEL, AppServer
from tests.support.deployment import Deployment

ITEMS_A_TURN = 5


def real_rollout(directory):
    """The lines of a thread whose second turn has a prompt, reasoning, a command, its output and an answer."""
    with Agent(DEFAULT_MODEL) as model, AppServer(directory, model, raw=False) as server:
        thread = server.start_thread()
        server.turn(thread, "hello")
        turn = server.turn(thread, "run it. " + "A prompt of an ordinary length. " * 8)
        server.stop()
    (path,) = server.home.rglob("rollout-*")
    return path.name, thread, turn, path.read_text().splitlines()


def lengthened(lines, turn, turns):
    start = next(number for number, line in enumerate(lines) if turn in line)
    yield from lines[:start]
    for number in range(turns):
        text = "\n".join(lines[start:]).replace(turn, str(uuid.uuid4())).replace("A prompt", f"Prompt {number}")
        yield from text.replace('"id":"', f'"id":"{number}').replace('"resp_', f'"resp_{number}_').splitlines()


def run(bench):
    name, first_id, turn, lines = real_rollout(bench.directory / "original")
    sizes, rows = (bench.scaled(1000), bench.scaled(10_000)), []
    with Deployment(bench.broker, bench.directory) as deployment:
        deployment.create_topics().start_operator().ready()
        cache = deployment.start("cache", "--state-dir", bench.directory / "restore-cache").ready()
        for items in sizes:
            bench.say(f"restoring {items:,} items")
            thread = str(uuid.uuid4())
            numbered = (
                json.loads(line) | {"ordinal": n}
                for n, line in enumerate(lengthened(lines, turn, items // ITEMS_A_TURN))
            )
            content = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in numbered).replace(
                first_id, thread
            )
            (source := bench.directory / name.replace(first_id, thread)).write_text(content)
            verify("publish", deployment.itemfold("publish", source).returncode, 0)
            deployment.drain(600)
            seconds, home = [], bench.directory / "restored"
            for _ in range(bench.repeats + 1):  # The first waits for the cache.
                shutil.rmtree(home, ignore_errors=True)
                started = time.monotonic()
                deployment.itemfold(
                    "restore", f"http://127.0.0.1:{cache.port}", "--thread", thread, "--codex-home", home
                )
                seconds.append(time.monotonic() - started)
            verify(
                "whether the file is the original",
                [path.read_text() == content for path in home.rglob("rollout-*")],
                [True],
            )
            rows.append({"Items": items, "Rollout, MiB": len(content) / 2**20, "Seconds": seconds[1:]})
    bench.report.table("Restoring a thread, with the command's start", rows)
    small, large = (row["Seconds"] for row in rows)
    targets = [
        at_most(f"Time to restore {sizes[0]:,} items", max(small), 1, " s"),
        at_most("Time at 10x the items", ratio(large, small), 10),
    ]
    bench.report.targets("restore", targets)
