"""The options that decide how records are folded, for `fold` and `run` alike."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import click

from itemfold.cli.options import max_record_bytes_option, setting
from itemfold.core.settings import Settings
from itemfold.state.stored_folder import CACHE_ROWS

Result = TypeVar("Result")


def fold_options(command: Callable[..., Result]) -> Callable[..., Result]:
    """Add the options to a command, and pass it `settings` and `cache_rows`."""

    @setting("--namespace", default=Settings().namespace, help="Public ids differ from one namespace to another.")
    @setting("--no-deltas", is_flag=True, help="Leave fragments out of the activity output.")
    @max_record_bytes_option
    @setting("--cache-rows", type=click.IntRange(min=0), default=CACHE_ROWS, help="Index rows to keep in memory.")
    @functools.wraps(command)
    def with_settings(*, namespace: str, no_deltas: bool, max_record_bytes: int, **own: Any) -> Result:
        if not namespace.isprintable() or len(namespace) > 200:
            raise click.UsageError("--namespace takes up to 200 printable characters")
        settings = Settings(namespace=namespace, deltas=not no_deltas, max_record_bytes=max_record_bytes)
        return command(settings=settings, **own)

    return with_settings


DAY_MS = 24 * 3_600_000
POSITIVE = click.FloatRange(min=0, min_open=True, max=1e6)

idle_retention_option = setting(
    "--idle-retention-days",
    "idle_retention_ms",
    type=POSITIVE,
    default=30,
    callback=lambda _context, _option, days: round(days * DAY_MS),
    help="Close sessions idle this long, in stream time.",
)
