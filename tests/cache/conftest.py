import pytest

from itemfold.cache.database import open_database
from tests.cache.loop import Loop


@pytest.fixture
def loop():
    with open_database() as database:
        yield Loop(database)
