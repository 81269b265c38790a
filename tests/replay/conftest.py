import pytest

from itemfold.replay.database import open_database
from tests.replay.loop import Loop


@pytest.fixture
def loop():
    with open_database() as database:
        yield Loop(database)
