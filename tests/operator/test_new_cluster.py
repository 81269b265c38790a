from tests.support.broker import Broker
from tests.support.deployment import Deployment


def test_the_operator_starts_on_a_broker_that_has_no_coordinators_yet(tmp_path):
    with Broker(tmp_path / "kafka") as broker, Deployment(broker.address, tmp_path) as deployment:
        assert deployment.create_topics().start_operator().ready().stop() == 0
