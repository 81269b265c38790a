"""The options that decide how records are folded, for `fold` and `run` alike."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import click

from itemfold.cli.options import Function, max_record_bytes_option, setting
from itemfold.core.settings import Settings
from itemfold.state.erasures import DAY_MS
from itemfold.state.stored_folder import CACHE_ROWS, IDLE_RETENTION_MS

Result = TypeVar("Result")


def fold_options(command: Callable[..., Result]) -> Callable[..., Result]:
    """Add the options to a command, and pass it `settings` and `cache_rows`."""

    @setting(
        "--namespace",
        default=Settings().namespace,
        help="Public ids derive from this name. It cannot be changed once state is stored.",
    )
    @setting(
        "--no-deltas", is_flag=True, help="Leave streamed fragments, such as pieces of an answer, out of `activity`."
    )
    @setting("--erase-with-last-thread", is_flag=True, help="Erase a session once Codex has deleted all its threads.")
    @max_record_bytes_option
    @setting(
        "--cache-rows",
        type=click.IntRange(min=0),
        default=CACHE_ROWS,
        help="How many index rows to keep in memory. An item, a turn, and an item's appearance in `activity` take one"
        " each.",
    )
    @functools.wraps(command)
    def with_settings(
        *, namespace: str, no_deltas: bool, erase_with_last_thread: bool, max_record_bytes: int, **own: Any
    ) -> Result:
        if not namespace.isprintable() or len(namespace) > 200:
            raise click.UsageError("--namespace takes up to 200 printable characters")
        settings = Settings(
            namespace=namespace,
            deltas=not no_deltas,
            erase_with_last_thread=erase_with_last_thread,
            max_record_bytes=max_record_bytes,
        )
        return command(settings=settings, **own)

    return with_settings


POSITIVE = click.FloatRange(min=0, min_open=True, max=1e6)


def days_option(flag: str, default_ms: int, meaning: str) -> Callable[[Function], Function]:
    """Make an option that takes days and passes milliseconds.

    `--idle-retention-days` is passed as `idle_retention_ms`.
    """
    name = flag.removeprefix("--").replace("-days", "-ms").replace("-", "_")
    return setting(
        flag,
        name,
        type=POSITIVE,
        default=default_ms // DAY_MS,
        callback=lambda _context, _option, days: round(days * DAY_MS),
        help=meaning,
    )


idle_retention_option = days_option(
    "--idle-retention-days", IDLE_RETENTION_MS, "Close a session that is idle this long, by the records' timestamps."
)
