"""Which of a home's rollouts may have changed. The system says so, and idle files cost nothing."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from pathlib import Path

from watchfiles import awatch

from itemfold.capture.homes import FOLDERS
from itemfold.capture.rollouts.files import find_rollouts, is_rollout_name

TICK_MS = 500
RESCAN_SECONDS = 600
"""For what the system did not report, as on a network file system."""


def _rollouts(places: Iterable[Path]) -> list[Path]:
    found = (file for place in places for file in (find_rollouts(place) if place.is_dir() else [place]))
    return sorted({file for file in found if is_rollout_name(file.name)})


def _roots(home: Path) -> list[Path]:
    """Name the folders to watch. A home also has logs, databases and whole working trees."""
    return [home / name for name in FOLDERS if (home / name).is_dir()] or [home]


async def changes(home: Path, stop: asyncio.Event) -> AsyncGenerator[list[Path], None]:
    """Yield every rollout, and then those that have changed, at least once a tick."""
    while not stop.is_set():
        roots, rescan_at = _roots(home), 0.0
        options = {"debounce": 200, "step": 20, "rust_timeout": TICK_MS}
        watching = awatch(*roots, watch_filter=None, stop_event=stop, yield_on_timeout=True, **options)  # type: ignore[arg-type]
        async with aclosing(watching):
            async for events in watching:
                if is_due := time.monotonic() >= rescan_at:
                    rescan_at = time.monotonic() + RESCAN_SECONDS
                yield _rollouts(roots if is_due else (Path(name) for _, name in events))
                if _roots(home) != roots:
                    break
