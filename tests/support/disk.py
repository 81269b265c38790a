"""Searching folders that a running service is writing to."""

import os
from contextlib import suppress
from pathlib import Path


def files_with(text, *folders, read=Path.read_bytes):
    found = []
    for folder in folders:
        for parent, _, names in os.walk(folder):
            for name in names:
                with suppress(FileNotFoundError):
                    if text.encode() in read(path := Path(parent, name)):
                        found.append(path)
    return found
