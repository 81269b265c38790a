"""Chromium, and `itemfold inspect`."""

import os
import re
import shutil
import subprocess
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support.deployment import ITEMFOLD


@contextmanager
def chromium():
    path = os.environ.get("ITEMFOLD_TEST_BROWSER") or shutil.which("chromium")
    assert path, "install Chromium, or name it in ITEMFOLD_TEST_BROWSER"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic", "--disable-sync"])


@contextmanager
def inspecting(*arguments, env=None):
    """Yields the page's address."""
    command = [ITEMFOLD, "inspect", *arguments, "--http-port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | (env or {})) as process:
        try:
            yield re.search(r"http\S+", process.stdout.readline())[0]
        finally:
            process.terminate()
