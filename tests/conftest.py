import os

import pytest

from tests.support.broker import Broker, MissingTool
from tests.support.deployment import Deployment

SLOWEST_FOLDERS = ("faults", "loop", "operator", "security", "cache", "analytics")


def pytest_collection_modifyitems(items):
    """The slow files go first, so that the quick ones fill the workers' last minute."""
    rank = {folder: place for place, folder in enumerate(SLOWEST_FOLDERS)}
    items.sort(key=lambda item: rank.get(item.path.parent.name, len(rank)))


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
