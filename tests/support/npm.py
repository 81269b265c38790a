"""Packages from npm, each installed once under .cache/."""

import fcntl
import os
import shutil
import subprocess

from tests.support.broker import CACHE

_QUIETLY = "--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"


def node_environment(package, version):
    """The environment in which `node` can require this package."""
    assert shutil.which("node") and shutil.which("npm"), f"{package} needs Node.js and npm"
    home = CACHE / f"{package.strip('@').replace('/', '-')}-{version}"
    home.mkdir(parents=True, exist_ok=True)
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (home / "installed").exists():
            subprocess.run(["npm", "install", "--prefix", home, *_QUIETLY, f"{package}@{version}"], check=True)
            (home / "installed").touch()
    return os.environ | {"NODE_PATH": str(home / "node_modules")}
