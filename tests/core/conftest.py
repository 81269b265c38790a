import pytest

from tests.core.chat import Chat


@pytest.fixture
def chat():
    return Chat()
