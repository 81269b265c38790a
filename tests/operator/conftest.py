import pytest

from tests.operator.stage import Stage
from tests.support.proxy import Proxy


@pytest.fixture
def stage(broker_address, tmp_path):
    with Stage(broker_address, tmp_path) as stage:
        yield stage


@pytest.fixture
def proxy(broker_address):
    with Proxy(broker_address) as proxy:
        yield proxy
