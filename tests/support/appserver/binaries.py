"""Finding each version of the App Server."""

import fcntl
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from tests.support.broker import CACHE

PACKAGE = "openai-codex-cli-bin"
BINARY = "codex_cli_bin/bin/codex"
RECORDED = ("0.133.0", "0.147.0", "0.169.0")
"""The versions on PyPI that wrote the sample rollouts."""
FROM_NPM = os.environ.get("ITEMFOLD_TEST_CODEX")
"""A later version to run in place of those. `make test-latest` sets it."""
VERSIONS = (FROM_NPM,) if FROM_NPM else RECORDED
OLDEST, NEWEST = RECORDED[0], VERSIONS[-1]
WITH_THE_SDK = FROM_NPM or metadata.version(PACKAGE)


def codex_binary(version=NEWEST):
    """The path of this version's `codex`. One that is not in the environment is installed, once, under .cache/."""
    installed = metadata.distribution(PACKAGE)
    if installed.version == version:
        return Path(installed.locate_file(BINARY))
    if version == FROM_NPM:
        folder = _installed(version, "npm", "install", "--silent", f"@openai/codex@{version}", "--prefix")
        return next(folder.glob("node_modules/@openai/codex-*/vendor/*/bin/codex"))
    pip = (sys.executable, "-m", "pip", "install", "--quiet", "--no-deps")
    return _installed(version, *pip, f"{PACKAGE}=={version}", "--target") / BINARY


def _installed(version, *install_into):
    folder = CACHE / f"codex-{version}"
    CACHE.mkdir(exist_ok=True)
    with (CACHE / f"codex-{version}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            draft = CACHE / f"codex-{version}.draft"
            shutil.rmtree(draft, ignore_errors=True)
            subprocess.run([*install_into, draft], check=True)
            draft.rename(folder)
    return folder
