from contextlib import closing

import pytest

from tests.capture.support import Gate


@pytest.fixture
def gate(broker_address):
    with closing(Gate(broker_address)) as gate:
        yield gate
