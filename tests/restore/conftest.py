import pytest

from tests.restore.disks import Disks
from tests.restore.support import Assistant
from tests.restore.workers import Workers
from tests.support.appserver import DEFAULT_MODEL


@pytest.fixture
def workers(tmp_path):
    with Assistant(DEFAULT_MODEL) as model:
        yield Workers(tmp_path, model, session="s", out=tmp_path / "out.jsonl", restore_from=tmp_path / "out.jsonl")


@pytest.fixture
def disks(tmp_path):
    with Assistant(DEFAULT_MODEL) as model:
        yield Disks(tmp_path, model)
