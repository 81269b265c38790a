"""Workers that take turns at one path, as containers from one image do, each driven through OpenAI's SDK."""

import os
import shutil
from contextlib import contextmanager, suppress

import psutil
from openai_codex import Codex, CodexConfig

from itemfold.sdk import tapped
from tests.capture.oracle import Folded, text_of
from tests.support.appserver import WITH_THE_SDK, codex_binary


class Workers:
    """Each worker has a disk, with a Codex home and a spool. It is mounted at the same path while the worker runs."""

    def __init__(self, folder, model, **tap):
        self.folder, self.model, self._tap = folder, model, tap
        self.disk, self.home, self.workspace = folder / "disk", folder / "disk" / "home", folder / "workspace"
        self.workspace.mkdir(exist_ok=True)

    def config(self, **fields):
        # Nothing of the user's environment, such as a proxy or an API key, may reach the server.
        env = {name: "" for name in os.environ if name.lower().endswith(("_proxy", "_api_key"))}
        env |= {"HOME": str(self.home), "CODEX_HOME": str(self.home)}
        return CodexConfig(codex_bin=str(codex_binary(WITH_THE_SDK)), cwd=str(self.workspace), env=env, **fields)

    def tapped(self, config=None, **tap):
        return tapped(config or self.config(), **{"spool_dir": self.disk / "spool"} | self._tap | tap)

    @contextmanager
    def mounted(self, name):
        if (self.folder / name).exists():
            (self.folder / name).rename(self.disk)
        self.home.mkdir(parents=True, exist_ok=True)
        (self.home / "config.toml").write_text(self.model.config)
        try:
            yield
        finally:
            self.disk.rename(self.folder / name)

    @contextmanager
    def on(self, name, config=None, **tap):
        with self.mounted(name), Codex(self.tapped(config, **tap)) as codex:
            yield codex

    def copy(self, name, to):
        shutil.rmtree(self.folder / to, ignore_errors=True)
        shutil.copytree(self.folder / name, self.folder / to, symlinks=True)

    def lose(self, name):
        shutil.rmtree(self.folder / name, ignore_errors=True)

    def kill(self):
        """SIGKILL the running tap and its server."""
        tap = next(each for each in psutil.Process().children() if any(str(self.disk) in a for a in each.cmdline()))
        processes = [tap, *tap.children(recursive=True)]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes[1:2], 10)


def prompts(model):
    """What the user had said by the model's last request."""
    said = (item["content"][0].get("text", "") for item in model.inputs[-1] if item.get("role") == "user")
    return [text for text in said if not text.startswith("<")]


def said(workers, timeline="main"):
    history = Folded(workers.folder / "out.jsonl").served(timeline)
    assert history["reasons"] == []
    return [text_of(item) for item in history["items"] if item.get("role") == "user"]
