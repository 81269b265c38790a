import pytest

from tests.support.proxy import Proxy


@pytest.fixture
def proxy(broker_address):
    with Proxy(broker_address) as proxy:
        yield proxy
