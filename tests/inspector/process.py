"""Runs `itemfold inspect`."""

import os
import re
import subprocess
from contextlib import contextmanager

from tests.support.deployment import ITEMFOLD


@contextmanager
def inspecting(*arguments, env=None):
    """Yields the page's address."""
    command = [ITEMFOLD, "inspect", *arguments, "--http-port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | (env or {})) as process:
        try:
            yield re.search(r"http\S+", process.stdout.readline())[0]
        finally:
            process.terminate()
