import pytest

from itemfold.cache.database import open_database
from tests.cache.live import replica
from tests.cache.loop import Loop
from tests.core.chat import Chat


@pytest.fixture
def loop():
    with open_database() as database:
        yield Loop(database)


@pytest.fixture
async def served(tmp_path):
    async with replica(tmp_path / "replica") as running:
        yield running


@pytest.fixture
def chat():
    return Chat(restoring=False)
