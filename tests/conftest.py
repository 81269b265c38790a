import os

import pytest

from tests.support.broker import Broker, MissingTool
from tests.support.deployment import Deployment

SLOWEST_FILE = "test_three_brokers.py"


def pytest_collection_modifyitems(items):
    """It goes first, beside the core's tests, which need no broker. Last, it would keep one worker going alone."""
    items.sort(key=lambda item: (item.path.name != SLOWEST_FILE, "core" not in item.nodeid.split("/")))


@pytest.fixture(scope="session")
def broker_address(tmp_path_factory):
    """The broker that ITEMFOLD_TEST_BROKER names, or else one that lives for this test run."""
    if address := os.environ.get("ITEMFOLD_TEST_BROKER"):
        yield address
        return
    try:
        broker = Broker(tmp_path_factory.mktemp("kafka"))
    except MissingTool as error:
        pytest.exit(str(error), returncode=2)
    with broker:
        yield broker.address


@pytest.fixture
def deployment(broker_address, tmp_path):
    with Deployment(broker_address, tmp_path) as deployment:
        yield deployment
