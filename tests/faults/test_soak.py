"""The long form: many faults in a seeded order. Run it with `make soak`."""

import os
import random
import time
from collections import Counter
from itertools import chain, cycle, islice

import pytest

from tests.faults.faults import FAULTS, TOO_SLOW_TO_REPEAT
from tests.faults.outputs import size
from tests.faults.replicated import BROKER_FAULTS, open_replicated_trial
from tests.faults.trial import SEED, open_trial
from tests.support.cluster import Cluster

HOW_MANY = int(os.environ.get("ITEMFOLD_FAULTS", "300"))
ROUNDS = max(HOW_MANY // 150, 1)
FAULTS_A_TRIAL = 20
"""Each comparison reads from the start, so the topics are replaced before they grow long."""
ARCHIVED_EVERY = 5 * FAULTS_A_TRIAL
"""The two caches of a trial with an archive double its time, so only some have one."""
EVERY_KIND = FAULTS | TOO_SLOW_TO_REPEAT
SLOW = ("broker killed and restarted", "restore after compaction")


def schedule():
    """Shuffled rounds of every kind, with the slow kinds in every other round."""
    chance, quick = random.Random(SEED), [kind for kind in FAULTS if kind not in SLOW]
    for kinds in chain([list(EVERY_KIND)], cycle([quick, list(FAULTS)])):
        yield from chance.sample(kinds, len(kinds))


@pytest.mark.soak
@pytest.mark.timeout(300 + 30 * HOW_MANY)
def test_the_outputs_survive_a_long_run_of_faults(own_broker, broker_address, tmp_path):
    faults, started, compared, histories = list(islice(schedule(), HOW_MANY)), time.monotonic(), 0, 0
    for first in range(0, HOW_MANY, FAULTS_A_TRIAL):
        options = {"seed": SEED + first, "archived": first % ARCHIVED_EVERY == 0}
        with open_trial(own_broker, broker_address, tmp_path / str(first), **options) as trial:
            for number, kind in enumerate(faults[first : first + FAULTS_A_TRIAL], first + 1):
                print(f"{time.monotonic() - started:5.0f} s  {number:4}  {kind}", flush=True)
                outputs = trial.suffer(EVERY_KIND[kind])
            assert outputs
            if trial.archived:
                histories += trial.archived.compare(outputs, all_sessions=True)
                assert trial.archived.loads
            compared += size(outputs)

    counts = Counter(faults)
    print("\n| Fault | Injected |\n|---|---:|")
    print(*(f"| {kind} | {counts[kind]} |" for kind in EVERY_KIND), f"| All | {counts.total()} |", sep="\n")
    print(f"\nSeed {SEED}: {compared:,} output records and {histories:,} archived histories, none different.")
    print(f"It took {time.monotonic() - started:.0f} s.")


@pytest.mark.soak
@pytest.mark.timeout(600 + 180 * ROUNDS * len(BROKER_FAULTS))
def test_three_brokers_survive_each_fault_several_times(broker_address, tmp_path):
    chance, recoveries, compared = random.Random(SEED), [], 0
    with Cluster(tmp_path / "kafka") as cluster:
        for number in range(ROUNDS):
            with open_replicated_trial(cluster, broker_address, tmp_path / str(number), SEED + number) as trial:
                for kind in chance.sample(list(BROKER_FAULTS), len(BROKER_FAULTS)):
                    outputs = trial.suffer(BROKER_FAULTS[kind])
                    print(kind, *(f"{seconds:.1f} s" for seconds in trial.recoveries), flush=True)
                    recoveries += trial.recoveries
                    trial.recoveries.clear()
                assert outputs
                compared += size(outputs)

    print(f"\n{ROUNDS * len(BROKER_FAULTS)} faults: {compared:,} output records, none different.")
    print(f"From Kafka's failover to a commit on every partition: at most {max(recoveries):.1f} s.")
