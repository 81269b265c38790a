import sqlite3
from importlib.resources import as_file
from pathlib import Path

import click

from itemfold.blobs.store import Blobs
from itemfold.cache.http.access import Access
from itemfold.cache.http.api import Api
from itemfold.cache.lag import LagTracker
from itemfold.cache.loading import loaded
from itemfold.cli.inputs import SAMPLE
from itemfold.cli.kafka_options import run_async, stop_signal
from itemfold.cli.options import bearer_token, blobs_option, token_file_option
from itemfold.cli.outputs import read_or_fold
from itemfold.observe import logs
from itemfold.observe.http import serving
from itemfold.observe.metrics import CacheMetrics
from itemfold.wire.decoding import WITH_ACTIVITY


@click.command()
@click.argument("paths", metavar="DIR...", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--sample", is_flag=True, help="Open the recording that `itemfold demo` folds.")
@click.option("--http-port", type=click.IntRange(0, 65535), default=8465, show_default=True)
@token_file_option
@blobs_option
def inspect(paths: tuple[Path, ...], sample: bool, http_port: int, token_file: Path | None, blobs: str | None) -> None:
    """Serve the inspector on loopback, for the output of `fold`, recordings or rollouts."""
    if bool(paths) == sample:
        raise click.UsageError("give the output of `fold`, a recording, a Codex home, or --sample")
    logs.configure("warning")
    access = Access(bearer_token(token_file))
    with as_file(SAMPLE) as bundled, loaded(read_or_fold(paths or [bundled], WITH_ACTIVITY)) as database:
        run_async(_serve(database, access, Blobs(blobs) if blobs else None, http_port))


async def _serve(database: sqlite3.Connection, access: Access, blobs: Blobs | None, port: int) -> None:
    stop, lag = stop_signal(), LagTracker()
    lag.caught_up()
    async with serving(Api(database, lag, CacheMetrics(), access, blobs).application(), "127.0.0.1", port) as port:
        click.echo(f"Open http://127.0.0.1:{port}/ in a browser. Ctrl-C stops this.")
        await stop.wait()
