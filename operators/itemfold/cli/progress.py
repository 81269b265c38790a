"""A progress bar over the bytes of the input files, where standard error is a terminal."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from pathlib import Path
from typing import BinaryIO

from itemfold.capture.lines import STDIN, Opener, open_binary


@contextmanager
def reading_progress(paths: list[Path], *, wanted: bool) -> Iterator[Opener]:
    if not (wanted and sys.stderr.isatty()):
        yield open_binary
        return
    # Imported here because it takes longer to load than a small file takes to fold.
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        numbers = count(1)

        def opener(path: Path) -> AbstractContextManager[BinaryIO]:
            for finished in progress.task_ids:
                progress.remove_task(finished)
            task = progress.add_task(f"Folding file {next(numbers)} of {len(paths)}", total=None)
            if path == STDIN or not path.is_file():
                return open_binary(path)
            return progress.open(path, "rb", task_id=task)

        yield opener
