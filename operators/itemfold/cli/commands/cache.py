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
@setting(
    "--state-dir",
    type=DIRECTORY,
    required=True,
    help="The folder for the database and the search index. Each cache needs its own.",
)
@setting(
    "--archive",
    metavar="DIR|s3://BUCKET/PREFIX",
    help="Where every conversation is kept. Replicas can share it. The default is a folder under --state-dir, "
    "which is lost with that disk.",
)
@setting(
    "--archive-interval-seconds",
    type=click.FloatRange(0.05, 45),
    default=15,
    help="How often changes are written to the archive. A session that has changed costs one upload each time.",
)
@setting(
    "--cold-after-seconds",
    type=click.FloatRange(0),
    default=600,
    help="A session with no event and no request for this long is kept only in the archive, until it is needed. "
    "Past 2,000 loaded sessions, the least recently used leave after 10 s.",
)
@setting(
    "--keep-days",
    type=click.FloatRange(0, 365_000, min_open=True),
    help="Remove a conversation, with its blobs, when its last event is this old. By default, all are kept.",
)
@setting(
    "--forget-gaps",
    is_flag=True,
    help="Accept that records which no cache read are lost, so that unknown sessions give 404 again, not 410, and"
    " sessions that could not be checked for an erasure are served. Use it for one start.",
)
@setting(
    "--http-port",
    type=click.IntRange(0, 65535),
    default=8464,
    help="The port for the routes, the inspector and metrics.",
)
@setting(
    "--http-host",
    default="127.0.0.1",
    help="The address to listen on. Any but loopback needs a token or a signing key.",
)
@token_file_option
@signing_key_file_option
@setting(
    "--previous-signing-key-file",
    type=EXISTING_FILE,
    help="A file that holds an earlier signing key, whose tokens stay valid. Or set ITEMFOLD_PREVIOUS_SIGNING_KEY"
    " to the key.",
)
@setting(
    "--allow-origin",
    "origins",
    multiple=True,
    metavar="URL",
    help="Let web pages of this origin call the routes. You can repeat it.",
)
@setting(
    "--activity/--no-activity",
    default=True,
    help="Read the `activity` topic, which gives live feeds and fuller transcripts, and stores the text a second time.",
)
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
    """Serve histories, transcripts, live feeds and the inspector over HTTP.

    Each cache reads every partition of the output topics, so run several for availability. A cache speaks plain HTTP:
    put TLS in front of it. An idle session keeps, in the list, the cost with which it was archived.
    """
    previous_key = signing_key(previous_signing_key_file, "ITEMFOLD_PREVIOUS_SIGNING_KEY")
    allowed = [url.rstrip("/") for url in origins]
    access = Access(bearer_token(token_file), signing_key(signing_key_file), allowed, previous_key)
    if access.is_open and (origins or not is_loopback(http_host)):
        raise click.UsageError("to serve other hosts or origins, give a token with --token-file or ITEMFOLD_TOKEN")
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
