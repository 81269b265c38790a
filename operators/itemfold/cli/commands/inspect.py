import asyncio
from functools import partial
from importlib.resources import as_file
from pathlib import Path

import click

from itemfold.blobs.store import Blobs
from itemfold.cache.database import open_database
from itemfold.cache.http.access import Access
from itemfold.cache.http.api import Api
from itemfold.cache.lag import LagTracker, Loading
from itemfold.cache.loading import Loader
from itemfold.cli.inputs import SAMPLE
from itemfold.cli.kafka_options import run_async, stop_signal
from itemfold.cli.options import bearer_token, blobs_option, token_file_option
from itemfold.cli.ordering import newest_first
from itemfold.cli.outputs import EventFiles
from itemfold.cli.progress import ReadProgress, showing
from itemfold.cli.reloading import RolloutWatch
from itemfold.observe import log_output
from itemfold.observe.http import serving
from itemfold.observe.metrics import CacheMetrics
from itemfold.wire.decoding import WITH_ACTIVITY

FIRST_EVENTS = 1000
"""How many are loaded before the page is served."""


@click.command()
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--sample", is_flag=True, help="Open the recording that `itemfold demo` folds.")
@click.option(
    "--http-port", type=click.IntRange(0, 65535), default=8465, show_default=True, help="The port to serve the page on."
)
@token_file_option
@blobs_option
def inspect(paths: tuple[Path, ...], sample: bool, http_port: int, token_file: Path | None, blobs: str | None) -> None:
    """Browse sessions in a web page on this machine, with no broker.

    Each PATH is a Codex home, a recording, or the output of `fold`. A home is loaded newest session first, and then
    followed as its rollouts grow. Other files are loaded once. Nothing is left on disk.
    """
    if bool(paths) == sample:
        raise click.UsageError("give the output of `fold`, a recording, a Codex home, or --sample")
    log_output.configure("warning")
    access = Access(bearer_token(token_file))
    with as_file(SAMPLE) as bundled, open_database() as database:
        files, lag = EventFiles.at(paths or [bundled], WITH_ACTIVITY), LagTracker()
        watch = RolloutWatch(paths) if files.are_rollouts else None
        loader = Loader(database, files.events(order=newest_first), lag, partial(_count_files, files.progress))
        # Only rollouts come one session after another. In other files, no session is whole before the end.
        with showing("Loading", files.progress):
            loader.load(FIRST_EVENTS if files.are_rollouts else None)
        lag.unreadable = files.faults
        api = Api(database, lag, CacheMetrics(), access, Blobs(blobs) if blobs else None)
        run_async(_serve(api, http_port, loader, files, lag, watch))


def _count_files(progress: ReadProgress) -> Loading:
    return Loading(progress.opened_files, progress.files)


async def _serve(
    api: Api, port: int, loader: Loader, files: EventFiles, lag: LagTracker, watch: RolloutWatch | None
) -> None:
    stop = stop_signal()
    async with serving(api.application(), "127.0.0.1", port) as port:
        click.echo(f"Open http://127.0.0.1:{port}/ in a browser. Ctrl-C stops this.")
        with showing("Loading", files.progress, wanted=not loader.is_done):
            await loader.load_the_rest(stop)
        files.report_faults()
        lag.unreadable = files.faults
        async with asyncio.TaskGroup() as tasks:
            following = tasks.create_task(watch.follow(loader, lag.unreadable)) if watch else None
            await stop.wait()
            if following:
                following.cancel()
