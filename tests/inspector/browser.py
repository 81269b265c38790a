"""Starts Chromium, or the browser that ITEMFOLD_TEST_BROWSER names."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright


@contextmanager
def launched():
    path = shutil.which(os.environ.get("ITEMFOLD_TEST_BROWSER", "chromium"))
    assert path, "install Chromium, or name it in ITEMFOLD_TEST_BROWSER"
    with sync_playwright() as playwright:
        if "firefox" in path:
            yield playwright.firefox.launch(executable_path=path, channel="moz-firefox")
        else:
            yield playwright.chromium.launch(executable_path=path, args=["--disable-quic", "--disable-sync"])
