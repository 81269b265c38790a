"""Holding back one thread's messages while one of them waits, without holding a lock or any other thread.

Publishing a message is a generator that yields wherever it would sleep. Whoever waits for it polls it onwards.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

log = logging.getLogger("itemfold")

POLL_SECONDS = 0.002

Result = TypeVar("Result")
Steps = Iterator[None]
IsReady = Callable[[], bool]
"""Returns whether a line may be passed on by now. It never sleeps."""


def wait_until(is_ready: IsReady | None) -> None:
    while is_ready and not is_ready():
        time.sleep(POLL_SECONDS)


class HeldThreads:
    """A queue of unfinished steps for each thread that is waiting. The caller has the lock."""

    def __init__(self) -> None:
        self._queues: dict[str | None, deque[Steps]] = {}

    def threads(self) -> list[str | None]:
        return list(self._queues)

    def run(self, thread: str | None, steps: Steps) -> bool:
        """Run the steps after the thread's earlier ones, as far as they go now. Return whether they are done."""
        self._queues.setdefault(thread, deque()).append(steps)
        return self.advance(thread)

    def advance(self, thread: str | None, up_to: Steps | None = None) -> bool:
        """Run the thread's steps until one waits. Return whether all are done, or at least `up_to`."""
        queue = self._queues.get(thread)
        while queue:
            try:
                next(queue[0])
                return up_to is not None and up_to not in queue
            except StopIteration:
                queue.popleft()
            except Exception as error:  # The agent goes on, whatever happens to its recording.
                log.error("could not capture a message: %s", type(error).__name__)
                queue.popleft()
        self._queues.pop(thread, None)
        return True


def in_background(work: Callable[[], Result]) -> Future[Result]:
    """Start the work in a thread of its own. An executor's thread would hold up the exit."""
    outcome = Future[Result]()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="itemfold-background", daemon=True).start()
    return outcome
