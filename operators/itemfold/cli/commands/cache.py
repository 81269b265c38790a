import re
from pathlib import Path

import click

from itemfold.blobs.store import Blobs
from itemfold.cache.api import Api
from itemfold.cache.database import open_database
from itemfold.cache.freshness import Freshness
from itemfold.cache.history import Histories
from itemfold.cache.intake import Intake
from itemfold.cli.kafka_options import kafka_options, run_async, stop_signal
from itemfold.cli.options import DIRECTORY, EXISTING_FILE, blobs_option, secret, setting
from itemfold.kafka.connection import Connection
from itemfold.observe.http import is_loopback, serving
from itemfold.observe.metrics import CacheMetrics


@click.command()
@setting("--state-dir", type=DIRECTORY, required=True, help="Where the database is kept.")
@setting("--http-port", type=click.IntRange(0, 65535), default=8464)
@setting("--http-host", default="127.0.0.1", help="Any address but loopback needs a token.")
@setting("--token-file", type=EXISTING_FILE, help="The bearer token that requests must send. Or set ITEMFOLD_TOKEN.")
@blobs_option
@kafka_options
def cache(
    connection: Connection, state_dir: Path, http_port: int, http_host: str, token_file: Path | None, blobs: str | None
) -> None:
    """Serve each session's history over HTTP, ready to inject."""
    token = secret(token_file, "ITEMFOLD_TOKEN")
    if token is not None and not re.fullmatch(r"[!-~]+", token := token.strip()):
        raise click.UsageError("the token must be one word of printable ASCII, and not empty")
    if token is None and not is_loopback(http_host):
        raise click.UsageError("to listen beyond loopback, give a token with --token-file or ITEMFOLD_TOKEN")
    run_async(_serve(connection, state_dir, http_host, http_port, token, Blobs(blobs) if blobs else None))


async def _serve(
    connection: Connection, state_dir: Path, host: str, port: int, token: str | None, blobs: Blobs | None
) -> None:
    stop, freshness, metrics = stop_signal(), Freshness(), CacheMetrics()
    with open_database(state_dir) as database:
        async with serving(Api(Histories(database, blobs), freshness, metrics, token).application(), host, port):
            await Intake(connection, database, freshness, metrics, blobs).run(stop)
