"""Reading every output topic as read_committed, and comparing two runs."""

import threading
from collections import defaultdict
from itertools import zip_longest

from itemfold.wire.events import OUTPUT_TOPICS


class Diverged(AssertionError):
    pass


def file_under_partition(records, outputs):
    for record in records:
        if not record.error():
            content = record.key(), record.value(), record.headers()
            outputs[record.topic(), record.partition()].append(content)
    return outputs


def read_outputs(deployment):
    return file_under_partition(deployment.read(*OUTPUT_TOPICS), defaultdict(list))


def size(outputs):
    return sum(map(len, list(outputs.values())))


def assert_same(outputs, expected, reader):
    for place in sorted(outputs.keys() | expected.keys()):
        for number, (got, wanted) in enumerate(zip_longest(outputs.get(place, ()), expected.get(place, ()))):
            if got != wanted:
                raise Diverged(f"{reader} saw, as record {number} of {place}:\n{got!s:.600}\nand not\n{wanted!s:.600}")


class Witness:
    """A reader that runs throughout."""

    def __init__(self, deployment):
        self.outputs = defaultdict(list)
        self._consumer = deployment.consumer(*OUTPUT_TOPICS)
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._read)

    def _read(self):
        while not self._done.is_set():
            file_under_partition(self._consumer.consume(10_000, 0.05), self.outputs)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()
        self._consumer.close()
