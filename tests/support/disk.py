"""Searching folders that a running service is writing to."""

from contextlib import suppress
from pathlib import Path

from itemfold.capture.rollouts.files import files_below


def files_with(text, *folders, read=Path.read_bytes):
    found = []
    for folder in folders:
        for path in files_below(folder, "*"):
            with suppress(FileNotFoundError):
                if text.encode() in read(path):
                    found.append(path)
    return found
