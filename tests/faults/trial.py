"""Two runs over one input: an undisturbed one, and one that faults are injected into.

They have one prefix, as dead letters name their topic, so each has a broker of its own.
"""

import os
import random
import sys
from contextlib import ExitStack, contextmanager, suppress

from tests.faults import launcher
from tests.faults.archived import ArchivedCache
from tests.faults.load import Load
from tests.faults.outputs import Witness, assert_same, read_outputs, size
from tests.faults.rivals import check_one_writer
from tests.support.deployment import Deployment
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

SEED = int(os.environ.get("ITEMFOLD_FAULT_SEED", "1"))


class Trial:
    def __init__(self, stack, broker, calm_address, directory, seed, partitions, env, proxied, session_timeout_ms):
        self.broker, self.random, self._env = broker, random.Random(seed), env
        self._session_timeout_ms = session_timeout_ms
        self.orders = directory / "orders"
        self.orders.mkdir(parents=True)
        (directory / "calm").mkdir()
        if proxied:
            self.proxy = stack.enter_context(Proxy(broker.address))
            self._env = self.proxy.env | env
        self.run = stack.enter_context(Deployment(broker.address, directory)).create_topics(partitions)
        self.calm = stack.enter_context(Deployment(calm_address, directory / "calm", self.run.prefix))
        self.calm.create_topics(partitions).start_operator()
        self.load = Load([self.run, self.calm], seed)
        self.witness = stack.enter_context(Witness(self.run))
        self.instances, self.archived = {}, None

    def start(self, name):
        """`a` and `b` are static members with a cache so small that sessions keep going through the store."""
        options = ["--instance-id", name, "--cache-rows", 100] if name in "ab" else []
        self.instances[name] = self.run.start_operator(
            *["--session-timeout-ms", self._session_timeout_ms, *options],
            name=name,
            env=self._env,
            program=(sys.executable, launcher.__file__, self.orders),
        )
        return self.instances[name]

    def anyone(self):
        return self.random.choice(sorted(self.instances))

    def wait(self, condition, what, seconds=90):
        return wait_until(condition, lambda: f"{what}:\n{self.run.recent_output()}", seconds)

    def arm(self, step, action):
        draft = self.orders / "draft"
        draft.write_text(action)
        draft.rename(self.orders / step)

    def struck_at(self, step):
        """Wait for an instance to trip the wire, and return its name."""
        (taken,) = self.wait(lambda: list(self.orders.glob(f"{step}.*")), f"an instance to reach {step!r}")
        (name,) = [name for name, instance in self.instances.items() if f".{instance.process.pid}" == taken.suffix]
        taken.unlink()
        return name

    def total(self, metric, **labels):
        return sum(instance.metric(metric, **labels) for instance in self.instances.values())

    def wait_until_folded_by(self, names):
        """Until each of these has a fair share of the partitions, and they are all folding."""

        def are_shared():
            shares = [self.instances[name].samples("itemfold_restoring") for name in names]
            folding = sorted(int(s.labels["partition"]) for share in shares for s in share if not s.value)
            fair = max(map(len, shares)) - min(map(len, shares)) <= 1
            return fair and folding == list(range(self.run.partitions))

        self.wait(are_shared, f"{names} to fold every partition")

    def settle(self):
        for name, instance in self.instances.items():
            assert instance.process.poll() is None, f"{name} exited by itself:\n{instance.output()[-3000:]}"
            instance.ready()
        self.wait_until_folded_by(list(self.instances))

    def suffer(self, fault):
        """Inject a fault under load, let the instances recover, and compare the two runs."""
        with self.load.flowing():
            fault(self)
            if self.archived:
                self.archived.kill_and_start()
            self.settle()
        return self.compare()

    def compare(self):
        self.calm.drain()
        self.run.drain()
        expected = read_outputs(self.calm)
        assert_same(read_outputs(self.run), expected, "a reader that started afterwards")
        with suppress(AssertionError):  # The comparison says more.
            wait_until(lambda: size(self.witness.outputs) >= size(expected), "the witness")
        assert_same(self.witness.outputs, expected, "the reader that ran throughout")
        assert check_one_writer(self.witness.outputs, self.run) >= 3
        if self.archived:
            self.archived.compare(expected)
        return expected


@contextmanager
def open_trial(
    broker,
    calm_address,
    directory,
    *,
    seed=SEED,
    partitions=4,
    env=None,
    proxied=True,
    session_timeout_ms=1500,
    archived=False,
):
    with ExitStack() as stack:
        trial = Trial(stack, broker, calm_address, directory, seed, partitions, env or {}, proxied, session_timeout_ms)
        trial.start("a")
        trial.start("b")
        trial.load.send(1500)
        trial.load.flush()
        trial.settle()
        trial.archived = ArchivedCache(trial) if archived else None
        yield trial
