import os
import re
import sys

import pytest

from tests.support.broker import Broker, MissingTool
from tests.support.deployment import Deployment

SLOWEST_FILE = "test_three_brokers.py"
SLOW = re.compile(
    r"tests/(faults|security|deploy|loop/(?!test_sdk|test_owners|test_bills))"
    r"|test_(upgrade|refolding|following|shared_rollouts|watching|extremes|under_strain|real_servers|export)\.py"
    r"|test_(stalled_workers|before_a_turn|after_a_close)\.py"
    r"|(archive|restore)/test_on_kafka|operator/test_(restore|lost_input|process|group)"
)
QUICK_SEEDS = 4
OWN_TARGETS = ("deploy", "soak", "s3", "browser")
BROKER_NAMES = {"Broker", "Cluster", "SecuredCluster"}
SERVER_NAMES = BROKER_NAMES | {"AppServer", "codex_binary", "NEWEST"}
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


def names_used_by(item, but=None):
    """The global names that a test and its fixtures use."""
    stacks = (stack for name, stack in item._fixtureinfo.name2fixturedefs.items() if name != but)
    functions = (item.function, *(fixture.func for stack in stacks for fixture in stack))
    return {name for function in functions if hasattr(function, "__code__") for name in function.__code__.co_names}


def is_slow(item):
    """Whether a test is in a slow suite, starts a broker of its own, or has one of the later seeds."""
    return SLOW.search(item.nodeid) or BROKER_NAMES & names_used_by(item, but="broker_address") or has_late_seed(item)


def has_late_seed(item):
    seeds = next((mark.args[1] for mark in item.iter_markers("parametrize") if mark.args[0] == "seed"), None)
    return seeds is not None and item.callspec.params["seed"] not in seeds[:QUICK_SEEDS]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the slow tests and those that need a server. Put the slowest file first, so that no worker ends alone."""
    for item in items:
        if SERVER_NAMES & names_used_by(item):
            item.add_marker("server")
        if is_slow(item) and not any(map(item.get_closest_marker, OWN_TARGETS)):
            item.add_marker("slow")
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
