"""What recording live agents costs against running them, and how soon their words are served."""

import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from statistics import median, quantiles

from itemfold.kafka.topics import ALL_TOPICS
from itemfold.wire.events import OUTPUT_TOPICS
from tests.bench.agents import DELTAS_A_SECOND, Agent, Worker, script
from tests.bench.meter import JvmClock, cpu_seconds, verify
from tests.bench.report import at_most
from tests.bench.stage import Stage
from tests.cache.service import start_cache
from tests.support.appserver import DEFAULT_MODEL, ScriptedModel
from tests.support.waiting import wait_until

AGENTS, PARTITIONS, IDLE_PARTITIONS, IDLE_SECONDS = 6, 12, 32, 10
OURS = ("Taps", "Operator", "Cache")
FULL_LOAD = 0.85
"""The share of the machine's cores that the most agents should take, with this process and its model."""
CARRIED_MS = 1000
"""Agents are carried while 99% of their deltas reach a feed's client within this time."""


@dataclass(frozen=True)
class Traffic:
    title: str
    agents: int = AGENTS
    turns: int = 1
    turn_seconds: float = 10
    on_one_tap: bool = False
    new_servers: bool = False


@dataclass
class Result:
    traffic: Traffic
    seconds: float
    cpu: Counter
    topic_bytes: dict[str, int]
    delta_delays: list[float]
    turn_delays: list[float]

    def against_codex(self, *stages):
        return sum(self.cpu[stage] for stage in stages) / self.cpu["Codex"]

    @property
    def state_against_output(self):
        return self.topic_bytes["state"] / sum(self.topic_bytes[name] for name in OUTPUT_TOPICS)


def run(bench):
    with ScriptedModel(script, DEFAULT_MODEL) as model:
        measure(bench, model, Traffic("Warming the broker up", turn_seconds=5))
        # One long turn, since the start of each costs Codex as much as hundreds of deltas, which would flatter us.
        usual = measure(bench, model, Traffic("A tap each", turn_seconds=29))
        short = measure(bench, model, Traffic("A tap each, with turns of a second", turns=8, turn_seconds=1))
        results = [
            usual,
            short,
            measure(bench, model, Traffic("All on one tap", on_one_tap=True)),
            measure(bench, model, Traffic("A new server for each turn", turns=2, turn_seconds=3, new_servers=True)),
            *fill_the_machine(bench, model, usual),
        ]
    title = f"Agents that each stream {DELTAS_A_SECOND} deltas a second to a feed's client, on {PARTITIONS} partitions"
    for what, row in (("CPU-seconds", cpu_row), ("delays in ms", delay_row), ("KiB before compression", bytes_row)):
        rows = [{"Traffic": each.traffic.title, "Agents": each.traffic.agents} | row(each) for each in results]
        bench.report.table(f"{title}: {what}", rows)
    targets = [
        at_most("Taps, operator and cache together, against Codex", usual.against_codex(*OURS), 1.5),
        at_most("From a turn's end to its served history, median", median(short.turn_delays), 150, " ms"),
        at_most("From a delta to a feed's client, median", median(usual.delta_delays), 350, " ms"),
        at_most(f"An idle operator on {IDLE_PARTITIONS} partitions", idle_cores(bench), 0.012, " cores"),
        at_most("State bytes against output bytes", usual.state_against_output, 1),
    ]
    if bench.broker_pid:
        targets.insert(1, at_most("The broker, against Codex", usual.against_codex("Broker"), 1.1))
    bench.report.targets("live", targets)


def fill_the_machine(bench, model, last):
    """Yield runs with more agents. Each guesses from the last, and an agent costs less among many."""
    for _ in range(2):
        room = FULL_LOAD * len(os.sched_getaffinity(0)) / (last.cpu.total() / last.seconds)
        if room < 1.1 or p99(last.delta_delays) > CARRIED_MS:
            return
        agents = last.traffic.agents + bench.scaled(last.traffic.agents * (room - 1))
        yield (last := measure(bench, model, Traffic("A tap each", agents)))


def measure(bench, model, traffic):
    bench.say(f"live: {traffic.title.lower()}, {traffic.agents} agents")
    deltas, broker = bench.scaled(traffic.turn_seconds * DELTAS_A_SECOND), JvmClock()
    with ExitStack() as stack, ThreadPoolExecutor(traffic.agents) as pool:
        stage = stack.enter_context(Stage(bench.broker, PARTITIONS))
        services = {"Operator": stage.start_operator(), "Cache": start_cache(stage)}
        cache = [service.ready() for service in services.values()][-1]
        names = map(str, range(1 if traffic.on_one_tap else traffic.agents))
        workers = [stack.enter_context(closing(Worker(stage, model, name))) for name in names]
        agents = list(pool.map(lambda n: Agent(workers[n % len(workers)], cache), range(traffic.agents)))

        def used_so_far():
            used = Counter({name: cpu_seconds(service.process.pid) for name, service in services.items()})
            used["Broker"] = broker.cpu_seconds(bench.broker_pid) if bench.broker_pid else 0
            used["Benchmark"] = time.process_time()
            return sum((worker.cpu_seconds() for worker in workers), used)

        def work(number, agent):
            time.sleep(bench.scale * number / traffic.agents)  # Real agents' turns do not end together.
            for _ in range(traffic.turns):
                if traffic.new_servers:
                    agent.worker.resume_on_a_new_server(agent.thread)
                agent.take_turn(deltas)
            wait_until(lambda: len(agent.delta_delays) >= deltas * traffic.turns, "the feed's last deltas")

        stage.drain()
        starts = {name: stage.ends(name) for name in ALL_TOPICS}
        before, started = used_so_far(), time.monotonic()
        list(pool.map(work, range(traffic.agents), agents))
        cpu, seconds = used_so_far() - before, time.monotonic() - started
        stage.drain()
        delta_delays = [delay for agent in agents for delay in agent.delta_delays]
        verify("the deltas on the feeds", len(delta_delays), deltas * traffic.turns * traffic.agents)
        turn_delays = [delay for agent in agents for delay in agent.turn_delays]
        return Result(traffic, seconds, cpu, bytes_since(stage, starts), delta_delays, turn_delays)


def bytes_since(stage, starts):
    sizes = dict.fromkeys(starts, 0)
    for record in stage.read(*starts):
        name = record.topic().removeprefix(f"{stage.prefix}.")
        if record.offset() >= starts[name][record.partition()]:
            headers = (part for header in record.headers() or () for part in header)
            sizes[name] += sum(len(part or b"") for part in (record.key(), record.value(), *headers))
    return sizes


def idle_cores(bench):
    bench.say("live: an idle operator")
    with Stage(bench.broker, IDLE_PARTITIONS) as stage:
        pid = stage.start_operator().ready().process.pid
        time.sleep(1)
        before, seconds = cpu_seconds(pid), max(IDLE_SECONDS * bench.scale, 1)
        time.sleep(seconds)
        return (cpu_seconds(pid) - before) / seconds


def p99(delays):
    return quantiles(delays, n=100, method="inclusive")[98]


def cpu_row(result):
    row = {"Seconds": result.seconds} | {name: result.cpu[name] for name in ("Codex", *OURS, "Broker", "Benchmark")}
    row |= {f"{name} / Codex": result.against_codex(name) for name in (*OURS, "Broker")}
    return row | {"itemfold / Codex": result.against_codex(*OURS), "Cores": result.cpu.total() / result.seconds}


def delay_row(result):
    return {
        "Delta to feed, median": median(result.delta_delays),
        "Delta to feed, p99": p99(result.delta_delays),
        "Turn's end to history": result.turn_delays,
        "Carried": "yes" if p99(result.delta_delays) <= CARRIED_MS else "no",
    }


def bytes_row(result):
    row = {name: size / 1024 for name, size in result.topic_bytes.items()}
    return row | {"State / output": result.state_against_output}
