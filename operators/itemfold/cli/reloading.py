"""Keeps the inspector's database up to date with rollouts that appear or grow."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from itemfold.cache.loading import Loader
from itemfold.capture.files import expand
from itemfold.capture.lines import display_name
from itemfold.cli.ordering import newest_first
from itemfold.cli.outputs import EventFiles
from itemfold.errors import ItemfoldError
from itemfold.wire.decoding import WITH_ACTIVITY

CHECK_SECONDS = 1
REST_FACTOR = 3
"""It rests this many times as long as it has worked, so that a large home does not keep a core busy."""


class RolloutWatch:
    def __init__(self, paths: Sequence[Path]) -> None:
        """Note the files as they are. Call this before they are loaded."""
        self._paths = paths
        self._seen = self._look()

    async def follow(self, loader: Loader, faults: list[str]) -> None:
        """Fold each session again whose rollouts change, and keep `faults` to those of the files as they are now."""
        while True:
            began = time.monotonic()
            for group in await asyncio.to_thread(self._changed_sessions):
                with suppress(ItemfoldError):  # A file has gone since.
                    files = EventFiles((), group, WITH_ACTIVITY)
                    loader.replace(await asyncio.to_thread(list, files.events()))
                    names = [display_name(path) for path in group]
                    faults[:] = [fault for fault in faults if not any(name in fault for name in names)] + files.faults
            await asyncio.sleep(max(CHECK_SECONDS, REST_FACTOR * (time.monotonic() - began)))

    def _changed_sessions(self) -> list[list[Path]]:
        before, self._seen = self._seen, self._look()
        changed = {path for path, state in self._seen.items() if before.get(path) != state}
        return [group for group in newest_first(list(self._seen)) if changed.intersection(group)] if changed else []

    def _look(self) -> dict[Path, tuple[int, int]]:
        found = {}
        for given in self._paths:
            with suppress(ItemfoldError, OSError):
                for path in expand([given]):
                    with suppress(OSError):
                        stat = path.stat()
                        found[path] = stat.st_size, stat.st_mtime_ns
        return found
