"""The tutorial and the README's example, run as they are written. Only the ports and the model are the test's."""

import os
import re
import signal
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import pytest

from tests.restore.workers import prompts
from tests.support.appserver import DEFAULT_MODEL, ScriptedModel, say
from tests.support.waiting import free_port

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.codex


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


@pytest.fixture
def model():
    with ScriptedModel(lambda _: [say("Your parcel is number 4711.")], DEFAULT_MODEL) as scripted:
        yield scripted


def log_in(home, model):
    home.mkdir()
    (home / "config.toml").write_text(model.config)


def run(script, folder, **variables):
    """Run a shell script that stops at its first error, and return what it printed."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {"PATH": path, "HOME": str(folder), **variables}
    with (folder / "printed").open("w") as out:
        shell = subprocess.Popen(["bash", "-ec", script], cwd=folder, env=env, stdout=out, start_new_session=True)
    try:
        assert shell.wait() == 0, (folder / "printed").read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    return (folder / "printed").read_text()


def test_the_readme_example_goes_on_in_another_home(model, tmp_path):
    for name in ("home-a", "home-b"):
        log_in(tmp_path / name, model)
    (tmp_path / "example.py").write_text(*blocks("README.md", "python"))

    assert "order-4711" in run("python example.py; itemfold usage order-4711.jsonl --by session", tmp_path)
    assert prompts(model) == ["What is in this folder?", "Go on"]


def test_the_tutorial(model, broker_address, tmp_path):
    log_in(tmp_path / ".codex", model)
    (tmp_path / "worker.py").write_text(*blocks("docs/tutorial.md", "python"))
    script = "echo; echo STEP\n".join(blocks("docs/tutorial.md", "sh"))
    for port in ("8464", "8465", "9464"):
        script = re.sub(rf"\b{port}\b", str(free_port()), script)

    printed = run(script, tmp_path, ITEMFOLD_BOOTSTRAP_SERVERS=broker_address, ITEMFOLD_PREFIX=uuid.uuid4().hex)

    recorded, resumed, read, published, found, erased, _ = printed.split("STEP")
    said = re.findall(r'python worker.py "(.*)"', script)
    assert prompts(model) == said
    assert "4711" in recorded and "4711" in resumed
    assert [read.count(prompt) for prompt in said[1:]] == [1, 0]
    assert re.search(r"acme +2 ", read)
    assert '"verdict":"complete"' in published
    assert "order-4711" in found
    assert erased.strip().endswith("no sessions")
