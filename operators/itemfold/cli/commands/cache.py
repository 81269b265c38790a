import gc
import resource
import sys
from contextlib import suppress
from pathlib import Path

import click

from itemfold.blobs.store import Blobs
from itemfold.cache.activity_buffer import ActivityBuffer
from itemfold.cache.archive.archive import ArchiveSettings
from itemfold.cache.consumer import CacheConsumer
from itemfold.cache.database import open_database
from itemfold.cache.freshness import OperatorWatch
from itemfold.cache.http.access import Access
from itemfold.cache.http.api import Api
from itemfold.cache.http.streams import MAX_FEEDS
from itemfold.cache.lag import LagTracker
from itemfold.cli.kafka_options import kafka_options, run_async, stop_signal
from itemfold.cli.options import (
    DIRECTORY,
    EXISTING_FILE,
    bearer_token,
    blobs_option,
    prices_option,
    setting,
    signing_key,
    signing_key_file_option,
    token_file_option,
)
from itemfold.kafka.connection import Connection
from itemfold.observe.http import is_loopback, serving
from itemfold.observe.metrics import CacheMetrics
from itemfold.pricing.prices import Prices


@click.command()
@setting("--state-dir", type=DIRECTORY, required=True, help="Where the database is kept.")
@setting(
    "--archive",
    metavar="DIR|s3://BUCKET/PREFIX",
    help="Where sessions are kept. Replicas can share it. By default, a folder under --state-dir.",
)
@setting(
    "--archive-interval-seconds",
    type=click.FloatRange(0.05, 45),
    default=15,
    help="How often changes are written to the archive.",
)
@setting(
    "--cold-after-seconds",
    type=click.FloatRange(0),
    default=600,
    help="A session that is not used for so long leaves the database, until it is used again.",
)
@setting(
    "--keep-days",
    type=click.FloatRange(0, 365_000, min_open=True),
    help="Remove a conversation that has been silent for so long. By default, all are kept.",
)
@setting("--forget-gaps", is_flag=True, help="Accept that the records missed so far are lost, and answer 404 again.")
@setting("--http-port", type=click.IntRange(0, 65535), default=8464)
@setting("--http-host", default="127.0.0.1", help="Any address but loopback needs a token.")
@token_file_option
@signing_key_file_option
@setting(
    "--previous-signing-key-file",
    type=EXISTING_FILE,
    help="Has a key whose tokens still count. Or set ITEMFOLD_PREVIOUS_SIGNING_KEY.",
)
@setting("--allow-origin", "origins", multiple=True, metavar="URL", help="Let its pages call the routes. Repeat it.")
@setting("--activity/--no-activity", default=True, help="Read `activity` too, for live feeds and fuller transcripts.")
@blobs_option
@prices_option
@kafka_options
def cache(
    connection: Connection,
    state_dir: Path,
    archive: str | None,
    archive_interval_seconds: float,
    cold_after_seconds: float,
    keep_days: float | None,
    forget_gaps: bool,
    http_port: int,
    http_host: str,
    token_file: Path | None,
    signing_key_file: Path | None,
    previous_signing_key_file: Path | None,
    origins: tuple[str, ...],
    activity: bool,
    blobs: str | None,
    prices_file: Path | None,
) -> None:
    """Serve histories, transcripts and the inspector over HTTP."""
    previous_key = signing_key(previous_signing_key_file, "ITEMFOLD_PREVIOUS_SIGNING_KEY")
    allowed = [url.rstrip("/") for url in origins]
    access = Access(bearer_token(token_file), signing_key(signing_key_file), allowed, previous_key)
    if access.is_open and (origins or not is_loopback(http_host)):
        raise click.UsageError("to serve beyond loopback, give a token with --token-file or ITEMFOLD_TOKEN")
    store, buffer = Blobs(blobs) if blobs else None, ActivityBuffer() if activity else None
    prices = Prices(prices_file)
    location = archive or str(state_dir / "archive")
    settings = ArchiveSettings(location, archive_interval_seconds, cold_after_seconds, keep_days, forget_gaps, prices)

    async def serve() -> None:
        stop, lag, metrics = stop_signal(), LagTracker(), CacheMetrics()
        with open_database(state_dir) as database:
            if not archive:
                Path(location).mkdir(0o700, exist_ok=True)  # As private as the database.
            consumer = CacheConsumer(connection, database, lag, metrics, settings, store, buffer)
            api = Api(
                database, lag, metrics, access, store, buffer, consumer.archive, prices, OperatorWatch(connection)
            )
            async with serving(api.application(), http_host, http_port):
                await consumer.run(stop)

    _allow_many_sockets()
    # Every request waits while the collector walks the modules, or a history that is being built.
    gc.freeze()
    gc.set_threshold(10_000)
    # SQLite lets go of the interpreter at each row, and a request would wait 5 ms for it whenever a thread is busy.
    sys.setswitchinterval(0.0005)
    run_async(serve())


def _allow_many_sockets() -> None:
    """Raise the limit on open files. The usual limit is 1,024, and each feed takes one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = 2 * MAX_FEEDS if hard == resource.RLIM_INFINITY else min(2 * MAX_FEEDS, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
