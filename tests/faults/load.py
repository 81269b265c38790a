"""One seeded input, published to several deployments with the same offsets and timestamps."""

import threading
import time
from contextlib import contextmanager
from itertools import count, islice

from tests.bench.workload import Shape, Workload
from tests.faults import rivals

RECORDS_A_SECOND = 300
BURST = 6
STRAYS = (
    b'{"method": "item/started", "params": ',
    b'{"method": "harness/toolResult", "params": {"callId": "unknown", "result": {}}}',
    b'{"method": "harness/sessionClosed", "params": {}}',
)
"""What the workload lacks: a dead letter, a result, and tombstones."""


def records(seed):
    contested = rivals.records()
    for number, line in enumerate(Workload(Shape(at_once=16, turns=range(2, 8), chained=True, seed=seed))):
        headers = {"direction": line.direction, "connection": line.connection, "sequence": str(line.sequence)}
        yield line.session, bytes(line.message), headers | {"previous": line.previous}
        if number % 8 == 0:
            yield next(contested)
        if number % 100 == 50:
            stray = STRAYS[number // 100 % len(STRAYS)]
            if b"Closed" not in stray or number // 100 % 4 == 0:
                yield line.session, stray, {}


class Load:
    def __init__(self, deployments, seed):
        # By default it waits 60 s for a frozen leader, and the operator would seem to be stalled for lack of input.
        # With several requests in flight, a retry can then write a record twice, and the two inputs would differ.
        impatient = {"socket.timeout.ms": 8000, "max.in.flight.requests.per.connection": 1}
        self._producers = {deployment: deployment.producer(**impatient) for deployment in deployments}
        self._records = records(seed)
        self._clock = count(int(time.time() * 1000) - 3_600_000)
        self._failures = []

    def send(self, how_many):
        for session, value, headers in islice(self._records, how_many):
            options = {"headers": headers, "timestamp": next(self._clock), "on_delivery": self._delivered}
            for deployment, producer in self._producers.items():
                producer.produce(deployment.topic("raw"), value, session, **options)
                producer.poll(0)

    def _delivered(self, error, _):
        if error:
            self._failures.append(error)

    def flush(self):
        assert not any(producer.flush(120) for producer in self._producers.values())
        assert not self._failures

    @contextmanager
    def flowing(self):
        done = threading.Event()

        def trickle():
            while not done.wait(BURST / RECORDS_A_SECOND):
                self.send(BURST)

        thread = threading.Thread(target=trickle)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
        # Every partition has to commit again after the fault.
        self.send(100)
        self.flush()
