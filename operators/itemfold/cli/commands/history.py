from pathlib import Path
from typing import get_args

import click
import msgspec

from itemfold.blobs.store import Blobs
from itemfold.cache.database import open_database
from itemfold.cache.history import Histories, Repairs, Unknown, View
from itemfold.cache.store import CACHED_TOPICS, CachedTopic, Store, Unreadable, decode_event
from itemfold.capture.files import read_lines
from itemfold.cli.options import blobs_option, printable
from itemfold.errors import ItemfoldError
from itemfold.wire.events import MAIN

MAX_EVENT_BYTES = 1024**3


@click.command()
@click.argument("directory", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--session", required=True, metavar="ID", help="The session to print.")
@click.option("--timeline", default=MAIN, show_default=True, help="A branch, as timeline.started names it.")
@click.option(
    "--view",
    type=click.Choice(get_args(View)),
    default="all",
    show_default=True,
    help="Everything that was said, or what the model sees after its last compaction.",
)
@click.option(
    "--repairs",
    type=click.Choice(get_args(Repairs)),
    default="openai",
    show_default=True,
    help="Repaired for the Responses API, or exactly as it was.",
)
@blobs_option
def history(directory: Path, session: str, timeline: str, view: View, repairs: Repairs, blobs: str | None) -> None:
    """Print a session's history from the output of `fold`, as the cache would serve it."""
    with open_database() as database:
        store = Store(database)
        for topic in CACHED_TOPICS:
            _load(store, topic, directory / f"{topic}.jsonl", session)
        try:
            found = Histories(database, Blobs(blobs) if blobs else None).history(
                session, timeline, view=view, repairs=repairs
            )
        except Unknown as unknown:
            wanted = f"timeline '{timeline}' in" if unknown.what == "timeline" else "open"
            raise ItemfoldError(printable(f"{directory} has no {wanted} session '{session}'")) from None
        except UnicodeEncodeError:
            raise click.UsageError("--session and --timeline take UTF-8 text") from None
    click.echo(msgspec.json.encode(found))


def _load(store: Store, topic: CachedTopic, path: Path, session: str) -> None:
    with path.open("rb") as file:
        for number, line, _ in read_lines(file, MAX_EVENT_BYTES):
            try:
                event = decode_event(topic, line)
            except Unreadable as error:
                raise ItemfoldError(printable(f"{path}:{number} is not an event of `{topic}`: {error}")) from None
            if event.session == session:
                store.apply(topic, event)
