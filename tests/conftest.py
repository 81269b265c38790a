import os
import re
import sys

import pytest

from tests.support.broker import Broker, MissingTool
from tests.support.deployment import Deployment

SLOWEST_FILE = "test_three_brokers.py"
SERVER_NAMES = {"Broker", "Cluster", "SecuredCluster", "AppServer", "codex_binary", "NEWEST"}
SERVER_COMMAND = re.compile(r"kafka\.Kafka|kafka\.tools\.|bin/codex\b")


def pytest_addoption(parser):
    parser.addoption("--no-servers", action="store_true", help="leave out the tests that need Kafka or Codex")


def pytest_configure(config):
    if config.getoption("--no-servers"):
        config.option.markexpr = f"({config.option.markexpr or 'not server'}) and not server and not codex"
        sys.addaudithook(refuse_servers)


def refuse_servers(event, arguments):
    """Fail a test that starts Kafka or Codex, though nothing marked it."""
    if event == "subprocess.Popen" and SERVER_COMMAND.search(str(arguments[1])):
        pytest.fail("this test starts Kafka or Codex. Mark it `server`")


def needs_server(item):
    """Whether the test, or one of its fixtures, names something that starts Kafka or Codex."""
    fixtures = (fixture.func for stack in item._fixtureinfo.name2fixturedefs.values() for fixture in stack)
    codes = (getattr(function, "__code__", None) for function in (item.function, *fixtures))
    return any(SERVER_NAMES.intersection(code.co_names) for code in codes if code)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests that need a server, and put the slowest file first, where it keeps no worker going alone."""
    for item in filter(needs_server, items):
        item.add_marker("server")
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
