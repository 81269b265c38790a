"""Running slow work beside the pipeline, which polls for the outcome."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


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
