import asyncio

import pytest

from itemfold.kafka.provisioning import create_topics
from tests.security.cluster import SecuredCluster
from tests.support.deployment import Deployment


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    with SecuredCluster(tmp_path_factory.mktemp("secured")) as cluster:
        yield cluster


@pytest.fixture
def deployment(cluster, tmp_path):
    """Topics of one partition. The test's own reads and writes use the plain listener."""
    with Deployment(cluster.broker.address, tmp_path) as deployment:
        asyncio.run(create_topics(deployment.connection, 1))
        deployment.partitions = 1
        yield deployment
