"""The first release, from the repository's history."""

import io
import subprocess
import sys
import tarfile
from pathlib import Path

COMMIT = "46915fe"
ROOT = Path(__file__).parents[2]


def first_release(folder):
    """The command that runs it, under today's dependencies."""
    archive = subprocess.run(["git", "archive", COMMIT, "operators"], cwd=ROOT, capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    start = f"import sys; sys.path.insert(0, {str(folder / 'operators')!r}); from itemfold.cli.main import main; main()"
    return sys.executable, "-c", start
