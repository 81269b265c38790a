"""Faults of one broker among three. A tap and a cache have to come through them too."""

import signal
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial

from tests.cache.service import fetch, start_cache
from tests.cache.stories import texts
from tests.capture.support import line, raw_item
from tests.faults.faults import COMMITS, wait_for_rise
from tests.faults.trial import SEED, open_trial
from tests.support.deployment import ITEMFOLD, Deployment

ITEMS_A_SECOND = 20


class Capture:
    """A tap on `cat`, with an operator and a cache of its own: its records would change the trial's offsets."""

    def __init__(self, stack, trial):
        self._trial, self.said = trial, []
        self._deployment = stack.enter_context(Deployment(trial.broker.address, trial.run.directory)).create_topics(3)
        self._deployment.start_operator()
        self._cache = start_cache(self._deployment)
        flags = "--bootstrap-servers", trial.broker.address, "--prefix", self._deployment.prefix
        command = [ITEMFOLD, "tap", "--session=s", "--spool-dir", trial.run.directory / "spool", *flags, "cat"]
        self._tap = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        self.catch_up()

    def _say(self):
        message = line(raw_item(str(len(self.said))))
        self.said.append(str(len(self.said)))
        self._tap.stdin.write(message)
        self._tap.stdin.flush()
        assert self._tap.stdout.readline() == message

    @contextmanager
    def flowing(self):
        done = threading.Event()

        def talk():
            while not done.wait(1 / ITEMS_A_SECOND):
                self._say()

        thread = threading.Thread(target=talk)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _serves(self, count):
        history = fetch(self._cache, "s")
        served = texts(history) if "items" in history else []
        assert served == self.said[: len(served)]
        return len(served) >= count and history["verdict"] == "complete"

    def wait_for_news(self):
        """Until the cache vouches for an item that is said from now on."""
        self._trial.wait(partial(self._serves, len(self.said) + 1), "an item to reach the cache", 120)

    def catch_up(self):
        self._say()
        self._trial.wait(partial(self._serves, len(self.said)), "the cache to have every item", 120)
        assert texts(fetch(self._cache, "s")) == self.said


TARGETS = {
    "leader": lambda trial: trial.broker.leader(trial.run.topic(trial.random.choice(["raw", "items", "state"]))),
    "group coordinator": lambda trial: trial.broker.coordinator("__consumer_offsets", f"{trial.run.prefix}.operator"),
    "transaction coordinator": lambda trial: trial.broker.coordinator(
        "__transaction_state", f"{trial.run.prefix}.operator.0"
    ),
}


def go_on_without(trial, lost):
    """Every partition commits, and the tap and the cache work, while the node is still away."""
    trial.broker.wait_for_failover(lost)
    failed_over = time.monotonic()
    committed = partial(trial.run.committed, without=trial.broker.nodes[lost].address)
    before = trial.wait(committed, "the group's offsets", 150)
    trial.wait(lambda: (now := committed()) and all(map(int.__gt__, now, before)), "every partition to commit", 150)
    trial.recoveries.append(time.monotonic() - failed_over)
    trial.capture.wait_for_news()


def kill(target, trial):
    node = trial.broker.nodes[lost := target(trial)]
    node.kill()
    go_on_without(trial, lost)
    node.start()


def freeze(target, trial):
    node = trial.broker.nodes[lost := target(trial)]
    node.process.send_signal(signal.SIGSTOP)
    try:
        go_on_without(trial, lost)
    finally:
        node.process.send_signal(signal.SIGCONT)


def restart_in_turn(trial):
    for node in trial.broker.nodes.values():
        node.process.terminate()
        node.process.wait(120)
        node.start()
        trial.broker.wait_until_whole()
    wait_for_rise(trial, partial(trial.total, COMMITS), "a commit")


def with_capture(fault, trial):
    with trial.capture.flowing():
        fault(trial)
        trial.broker.wait_until_whole()
    trial.capture.catch_up()


_FAULTS = {
    **{f"{name} killed": partial(kill, target) for name, target in TARGETS.items()},
    **{f"{name} frozen": partial(freeze, target) for name, target in TARGETS.items()},
    "rolling restart": restart_in_turn,
}
BROKER_FAULTS = {f"three brokers: {name}": partial(with_capture, fault) for name, fault in _FAULTS.items()}


@contextmanager
def open_replicated_trial(cluster, calm_address, directory, seed=SEED):
    options = {"seed": seed, "partitions": 3, "proxied": False, "session_timeout_ms": 10_000}
    with open_trial(cluster, calm_address, directory, **options) as trial, ExitStack() as stack:
        trial.capture, trial.recoveries = Capture(stack, trial), []
        yield trial
