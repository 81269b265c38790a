"""The outside programs that the deployment checks run."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def tool(name):
    found = shutil.which(name) or shutil.which(name, path=ROOT / ".cache/tools/bin")
    return found or pytest.fail(f"{name} not found: run deploy/install-tools, or put it on PATH", pytrace=False)


def attempt(*command, env=None, **options):
    return subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True, check=False, **options)


def output_of(*command, **options):
    done = attempt(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
