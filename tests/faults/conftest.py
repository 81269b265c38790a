import pytest

from tests.support.broker import Broker


@pytest.fixture(scope="package")
def own_broker(tmp_path_factory):
    """One that can be killed."""
    with Broker(tmp_path_factory.mktemp("faulty-kafka")) as broker:
        yield broker
