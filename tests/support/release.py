"""Earlier releases, from the repository's history."""

import io
import subprocess
import sys
import tarfile
from pathlib import Path

FIRST, LATEST = "46915fe", "1a40ab9"
ROOT = Path(__file__).parents[2]


def first_release(folder):
    return release(FIRST, folder)


def latest_release(folder):
    return release(LATEST, folder)


def release(commit, folder):
    """Unpack a release into the folder, and return the command that runs it under today's dependencies."""
    archive = subprocess.run(["git", "archive", commit, "operators"], cwd=ROOT, capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    start = f"import sys; sys.path.insert(0, {str(folder / 'operators')!r}); from itemfold.cli.main import main; main()"
    return sys.executable, "-c", start
