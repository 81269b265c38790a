"""What `inspect` leaves on disk."""

import os
import signal
import subprocess

import psutil
import pytest

from tests.cache.stories import Story
from tests.cache.test_commands import write
from tests.support.deployment import ITEMFOLD
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def folded(tmp_path_factory):
    story = Story()
    story.says(*["x" * 1_000_000] * 80)  # More than SQLite keeps in memory.
    write(folder := tmp_path_factory.mktemp("folded"), story)
    return folder


@pytest.mark.parametrize(
    ("number", "is_loading"), [(signal.SIGHUP, False), (signal.SIGTERM, True), (signal.SIGKILL, False)]
)
def test_no_signal_leaves_a_database_behind(folded, tmp_path, number, is_loading):
    (temporary := tmp_path / "tmp").mkdir()
    os.mkfifo(pipe := tmp_path / "recording.jsonl")  # Nobody writes to it, so the loading never ends.
    command = [ITEMFOLD, "inspect", folded, *[pipe] * is_loading, "--http-port", "0"]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(temporary)}, stdout=subprocess.PIPE) as process:
        try:
            if is_loading:
                wait_until(lambda: psutil.Process(process.pid).memory_info().rss > 100 * 2**20, "the loading")
            else:
                assert process.stdout.readline().startswith(b"Open")
        finally:
            process.send_signal(number)
    assert list(temporary.iterdir()) == []
