"""Finding each version of the App Server."""

import fcntl
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from tests.support.broker import CACHE

PACKAGE = "openai-codex-cli-bin"
BINARY = "codex_cli_bin/bin/codex"
VERSIONS = ("0.133.0", "0.147.0", "0.169.0")
OLDEST, NEWEST = VERSIONS[0], VERSIONS[-1]


def codex_binary(version=NEWEST):
    """The path of this version's `codex`. One that is not in the environment is installed, once, under .cache/."""
    installed = metadata.distribution(PACKAGE)
    if installed.version == version:
        return Path(installed.locate_file(BINARY))
    folder = CACHE / f"codex-{version}"
    CACHE.mkdir(exist_ok=True)
    with (CACHE / f"codex-{version}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            draft = CACHE / f"codex-{version}.draft"
            shutil.rmtree(draft, ignore_errors=True)
            install = ["pip", "install", "--quiet", "--no-deps", "--target", draft, f"{PACKAGE}=={version}"]
            subprocess.run([sys.executable, "-m", *install], check=True)
            draft.rename(folder)
    return folder / BINARY
