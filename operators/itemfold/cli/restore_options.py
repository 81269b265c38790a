"""What `restore` and `tap` share: where threads come from, and how long to wait for them."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from itemfold.cli.options import Function, bearer_token, setting, token_file_option

if TYPE_CHECKING:
    from itemfold.restore.restorer import Restorer

WAIT_SECONDS = 10.0


def restore_options(command: Function) -> Function:
    command = token_file_option(command)
    command = setting(
        "--allow-incomplete",
        is_flag=True,
        help="Restore a thread even if its history may have a gap, or the cache is behind.",
    )(command)
    return setting(
        "--restore-seconds",
        type=click.FloatRange(min=0, max=3600),
        default=WAIT_SECONDS,
        help="How long a restore waits for the operator and the cache to catch up.",
    )(command)


def restorer_for(
    source: str, blobs: str | None, token_file: Path | None, allow_incomplete: bool, restore_seconds: float
) -> "Restorer":
    from itemfold.restore.restorer import Restorer
    from itemfold.restore.sources import CacheSource

    if source.startswith(("http://", "https://")):
        return Restorer(CacheSource(source, bearer_token(token_file)), allow_incomplete, restore_seconds)
    if "://" in source:
        raise click.UsageError("give a file, or a cache's address that begins with http:// or https://")
    from itemfold.cli.file_source import FileSource  # It needs the core, which a tap does not.

    return Restorer(FileSource(Path(source), blobs), allow_incomplete, restore_seconds)
