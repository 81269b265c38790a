from pathlib import Path
from typing import get_args

import click
import msgspec

from itemfold.blobs.store import Blobs
from itemfold.cache.history import Histories, Repairs, View
from itemfold.cache.loading import loaded
from itemfold.cache.scope import Scope
from itemfold.cli.options import blobs_option
from itemfold.cli.outputs import EventFiles, explaining_not_found
from itemfold.wire.decoding import CACHED_TOPICS
from itemfold.wire.events import MAIN


@click.command()
@click.argument("directory", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--session", required=True, metavar="ID", help="The session to print.")
@click.option("--epoch", help="If several owners have used the session id, an epoch of the conversation that you want.")
@click.option(
    "--timeline",
    default=MAIN,
    show_default=True,
    help="The timeline to print. A branch is named by its thread's public id.",
)
@click.option(
    "--view",
    type=click.Choice(get_args(View)),
    default="all",
    show_default=True,
    help="`all` is all that was said. `model` is what the model sees after its last compaction.",
)
@click.option(
    "--repairs",
    type=click.Choice(get_args(Repairs)),
    default="openai",
    show_default=True,
    help="`openai` repairs what the Responses API would refuse. `none` leaves the items as they were.",
)
@blobs_option
def history(
    directory: Path, session: str, epoch: str | None, timeline: str, view: View, repairs: Repairs, blobs: str | None
) -> None:
    """Print the items from which a session's thread can be rebuilt, as the cache would serve them.

    DIR is the output of `fold`. The command exits 0 whatever the history's verdict is.
    """
    events = EventFiles([directory], [], CACHED_TOPICS).read()
    with loaded(events, session) as database, explaining_not_found(directory, session, timeline):
        histories = Histories(database, Blobs(blobs) if blobs else None, Scope(epoch=epoch))
        click.echo(msgspec.json.encode(histories.history(session, timeline, view=view, repairs=repairs)))
