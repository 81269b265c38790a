"""Throughput on a backlog: a warm-up, then one window of records for each repeat, in one process."""

from dataclasses import dataclass
from itertools import pairwise

from tests.bench.meter import BenchmarkError


@dataclass(frozen=True)
class Backlog:
    warm_up: int
    window: int
    repeats: int

    @property
    def records(self):
        # The extra quarter keeps the last window clear of the end, where partitions run dry one by one.
        return self.warm_up + self.window * self.repeats + self.window // 4

    def rates(self, commits):
        """Events a second and events per CPU-second, for each window."""
        starts = (self.warm_up + self.window * repeat for repeat in range(self.repeats + 1))
        edges = [next(commit for commit in commits if commit.records >= start) for start in starts]
        windows = list(pairwise(edges))
        if any(last.cpu_seconds <= first.cpu_seconds for first, last in windows):
            raise BenchmarkError("a whole window went by in one commit: raise --scale")
        return (
            [(last.records - first.records) / (last.seconds - first.seconds) for first, last in windows],
            [(last.records - first.records) / (last.cpu_seconds - first.cpu_seconds) for first, last in windows],
        )
