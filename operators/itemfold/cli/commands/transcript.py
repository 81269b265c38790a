from pathlib import Path
from typing import get_args

import click

from itemfold.blobs.store import Blobs
from itemfold.cache.loading import loaded
from itemfold.cache.scope import Scope
from itemfold.cache.transcript.conversation import TranscriptBuilder
from itemfold.cache.transcript.writing import Format, write_transcript
from itemfold.cli.options import blobs_option, prices_option
from itemfold.cli.ordering import only_session
from itemfold.cli.outputs import EventFiles, explaining_not_found
from itemfold.pricing.prices import Prices
from itemfold.wire.decoding import WITH_ACTIVITY


@click.command()
@click.argument("path", metavar="PATH", type=click.Path(exists=True, path_type=Path))
@click.option("--session", required=True, metavar="ID", help="The session to print.")
@click.option("--epoch", help="If several owners have used the session id, an epoch of the conversation that you want.")
@click.option(
    "--format",
    "wanted",
    type=click.Choice(get_args(Format)),
    default="json",
    show_default=True,
    help="How to write the transcript.",
)
@blobs_option
@prices_option
def transcript(
    path: Path, session: str, epoch: str | None, wanted: Format, blobs: str | None, prices_file: Path | None
) -> None:
    """Print what a person saw of a session.

    PATH is a Codex home, a recording, or the output of `fold`.
    """
    store, prices = Blobs(blobs) if blobs else None, Prices(prices_file)
    events = EventFiles.at([path], WITH_ACTIVITY).read(order=only_session(session))
    with loaded(events, session) as database, explaining_not_found(path, session):
        builder = TranscriptBuilder(database, session, Scope(epoch=epoch), store, prices=prices)
        write_transcript(builder, wanted, lambda part: click.echo(part, nl=False))
    click.echo(nl=wanted == "json")
