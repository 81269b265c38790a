"""The short form on three brokers. `make soak` has every kind."""

from tests.faults.replicated import BROKER_FAULTS, open_replicated_trial
from tests.support.cluster import Cluster


def test_folding_capture_and_the_cache_go_on_without_a_broker(broker_address, tmp_path):
    with Cluster(tmp_path / "kafka") as cluster, open_replicated_trial(cluster, broker_address, tmp_path) as trial:
        for fault in ("leader frozen", "transaction coordinator killed"):
            assert trial.suffer(BROKER_FAULTS[f"three brokers: {fault}"])
