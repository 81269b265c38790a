"""Shows the progress of a long command, where standard error is a terminal."""

import io
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from itemfold.capture.lines import STDIN, open_binary

if TYPE_CHECKING:
    from rich.console import RenderableType

_BUFFER_BYTES = 256 * 1024


class ReadProgress:
    """Counts the files and bytes that are read through its `open`. A file that is read again counts once."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._sizes = {path: _size(path) for path in paths}
        self._read: dict[Path, int] = {}
        self.files, self.total_bytes, self.read_bytes = len(self._sizes), sum(self._sizes.values()), 0

    @property
    def opened_files(self) -> int:
        return len(self._read)

    def open(self, path: Path) -> AbstractContextManager[BinaryIO]:
        self._read.setdefault(path, 0)
        if not self._sizes.get(path):
            return open_binary(path)
        return io.BufferedReader(_ReportingFile(path, lambda offset: self._reach(path, offset)), _BUFFER_BYTES)

    def _reach(self, path: Path, offset: int) -> None:
        gained = max(min(offset, self._sizes[path]) - self._read[path], 0)
        self._read[path] += gained
        self.read_bytes += gained


class _ReportingFile(io.FileIO):
    def __init__(self, path: Path, report: Callable[[int], None]) -> None:
        super().__init__(str(path))
        self._report = report

    def readinto(self, buffer: Any, /) -> int:
        count = super().readinto(buffer) or 0
        self._report(self.tell())
        return count


def _size(path: Path) -> int:
    with suppress(OSError):  # It comes again when the file is read.
        return 0 if path == STDIN or not path.is_file() else path.stat().st_size
    return 0


@contextmanager
def showing(verb: str, progress: ReadProgress | None = None, *, wanted: bool = True) -> Iterator[Callable[[], None]]:
    """Show a bar, which pulses if the amount of work is unknown. Yield a function that removes it early."""
    if not (wanted and sys.stderr.isatty()):
        yield lambda: None
        return
    # Imported here because it takes longer to load than a small file takes to fold.
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    class Bar(Progress):
        def get_renderables(self) -> Iterable["RenderableType"]:
            if progress and self.task_ids:
                text = f"{verb} file {max(progress.opened_files, 1):,} of {progress.files:,}"
                self.update(self.task_ids[0], description=text, completed=progress.read_bytes)
            return super().get_renderables()

    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    with Bar(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False, refresh_per_second=4
    ) as bar:
        bar.add_task(verb, total=(progress and progress.total_bytes) or None)
        yield lambda: bar.stop() if bar.live.is_started else None
