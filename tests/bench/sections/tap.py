"""The tap in front of real App Servers: its CPU against Codex's, its start, and the bytes of a resume."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from uuid import uuid4

import psutil

from tests.bench.meter import cost_of, verify
from tests.bench.report import at_most, ratio
from tests.support.appserver import DEFAULT_MODEL, AppServer, ScriptedModel, say, stream
from tests.support.deployment import ITEMFOLD, Deployment

SERVERS, DELTAS_A_SECOND, STREAM_SECONDS, TURNS = 6, 60, 20, 50
ONE_RECORD = '{"method": "turn/started", "params": {"threadId": "t", "turn": {"id": "t"}}}'


def run(bench):
    targets = [*streaming(bench), *starting(bench), *resuming(bench)]
    bench.report.targets("tap", targets)


def new_deployment(bench):
    (directory := bench.directory / uuid4().hex).mkdir()
    return Deployment(bench.broker, directory).create_topics(4)


def tapped(deployment, model, name):
    """A server as the SDK runs it, with no raw events. All share one spool, as on one machine."""
    tap = ITEMFOLD, "tap", "--spool-dir", deployment.directory / "spool", "--"
    return AppServer(deployment.directory / name, model, wrapper=tap, env=deployment.env, raw=False)


def cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def streaming(bench):
    bench.say("tap: streaming")
    deltas, deployment = bench.scaled(STREAM_SECONDS * DELTAS_A_SECOND), new_deployment(bench)

    def paced():
        start = time.monotonic()
        for number in range(deltas):
            time.sleep(max(start + number / DELTAS_A_SECOND - time.monotonic(), 0))
            yield "word "

    def script(shown):
        return [stream(paced()) if shown[-1]["content"][0]["text"] == "stream" else say("ok")]

    ours, theirs = [], []
    with ExitStack() as stack, ThreadPoolExecutor(SERVERS) as pool:
        model = stack.enter_context(ScriptedModel(script, DEFAULT_MODEL))
        servers = [stack.enter_context(tapped(deployment, model, str(number))) for number in range(SERVERS)]
        threads = [server.start_thread() for server in servers]
        list(pool.map(AppServer.turn, servers, threads, ["warm up"] * SERVERS))
        taps = [psutil.Process(server.process.pid) for server in servers]
        codexes = [tap.children()[0] for tap in taps]
        for _ in range(bench.repeats):
            before = cpu_seconds(taps), cpu_seconds(codexes)
            list(pool.map(AppServer.turn, servers, threads, ["stream"] * SERVERS))
            ours.append(cpu_seconds(taps) - before[0])
            theirs.append(cpu_seconds(codexes) - before[1])
        list(pool.map(AppServer.stop, servers))
    sent = [event["params"]["delta"] for event in deployment.events("raw") if "delta" in event.get("params", ())]
    verify("the words in Kafka", "".join(sent).count("word"), total := deltas * SERVERS * bench.repeats)
    row = {"Taps, CPU-s": ours, "Codex, CPU-s": theirs, "Deltas a record": total / len(sent)}
    row["Tap, ms a delta"] = [1000 * seconds / deltas / SERVERS for seconds in ours]
    bench.report.table(f"{SERVERS} servers that each stream {DELTAS_A_SECOND} deltas a second", [row])
    return [at_most("The taps' CPU time against Codex's", ratio(ours, theirs), 0.7)]


def starting(bench):
    bench.say("tap: starting")
    deployment = new_deployment(bench)
    where = "--bootstrap-servers", deployment.address, "--prefix", deployment.prefix
    tap = [ITEMFOLD, "tap", *where, "--spool-dir", deployment.directory, "--"]
    commands = {
        "Python alone": [sys.executable, "-c", "pass"],
        "A tap with nothing to send": [*tap, "true"],
        "A tap that connects and sends one record": [*tap, "echo", ONE_RECORD],
    }
    costs = {name: [cost_of(run).cpu_seconds for _ in range(3 * bench.repeats)] for name, run in commands.items()}
    python, idle, _ = costs.values()
    rows = [{"Process": name, "CPU-s": cost, "Against Python": ratio(cost, python)} for name, cost in costs.items()]
    bench.report.table("From start to exit", rows)
    return [at_most("A tap's start", ratio(idle, [1]), 0.2, " CPU-s")]


def resuming(bench):
    turns = max(bench.scaled(TURNS), 10)
    bench.say(f"tap: {turns} turns on one server, and on a server each")
    with ScriptedModel(lambda _: [stream(["word "] * 100)], DEFAULT_MODEL) as model:
        one = new_deployment(bench)
        with tapped(one, model, "home") as server:
            thread = server.start_thread()
            for number in range(turns):
                server.turn(thread, f"question {number}")
            server.stop()
        many, thread, totals = new_deployment(bench), None, []
        for number in range(turns):
            with tapped(many, model, "home") as server:
                thread = server.request("thread/resume", threadId=thread)["thread"]["id"] if thread else None
                server.turn(thread := thread or server.start_thread(), f"question {number}")
                server.stop()
            totals.append(raw_bytes(many))
    early, late = (totals[at] - totals[at - 1] for at in (max(turns // 10, 2) - 1, turns - 1))
    row = {"One server, bytes": raw_bytes(one), "A server each, bytes": totals[-1]}
    bench.report.table(f"{turns} turns", [row | {"An early turn": early, "The last turn": late}])
    return [
        at_most("Bytes with a server for each turn, against one server", totals[-1] / raw_bytes(one), 2),
        at_most("The last turn's bytes against those at a tenth of the length", late / early, 1.3),
    ]


def raw_bytes(deployment):
    return sum(len(record.value()) for record in deployment.read("raw"))
