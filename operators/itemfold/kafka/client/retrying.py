"""The retry loop."""

import asyncio
import random
import time
from collections.abc import Callable
from typing import Self

FIRST_PAUSE_SECONDS = 0.1


class Retries:
    """Runs a block until it ends without an error: `async for attempt in Retries(...): with attempt: ...`.

    `should_retry` is asked about each error, and may log it or raise another. The pause doubles with each failure, up
    to `longest_seconds`, and starts short again after an attempt that lasted longer than that.
    """

    def __init__(self, should_retry: Callable[[Exception], bool], longest_seconds: float) -> None:
        self.failures = 0
        self._should_retry, self._longest = should_retry, longest_seconds
        self._began, self._has_ended = 0.0, False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Self:
        if self._has_ended:
            raise StopAsyncIteration
        if self.failures:
            pause = min(FIRST_PAUSE_SECONDS * 2 ** min(self.failures, 10), self._longest)
            await asyncio.sleep(pause * random.uniform(0.5, 1))
        return self

    def __enter__(self) -> None:
        self._began = time.monotonic()

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        self._has_ended = not (isinstance(error, Exception) and self._should_retry(error))
        self.failures = 1 if time.monotonic() - self._began > self._longest else self.failures + 1
        return not self._has_ended
