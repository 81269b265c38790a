import shlex
import shutil
import sys
import textwrap
from importlib.resources import as_file
from typing import Any

import click

from itemfold.capture.files import read_records
from itemfold.cli.inputs import SAMPLE
from itemfold.cli.summary import describe, summarise
from itemfold.core.folder import Folder
from itemfold.wire.codex.context import text_of
from itemfold.wire.events import ItemAdded
from itemfold.wire.printing import printable

INTRODUCTION = """\
A real recording of Codex App Server 0.169 with a scripted model. The harness rebuilt the thread twice, and each
time the server echoed the whole history back. Every turn has the same prompt, the same calls and the same answer.
"""


@click.command()
def demo() -> None:
    """Fold a bundled recording with no broker, and show the history that comes of it."""
    folder = Folder()
    with as_file(SAMPLE) as sample:
        events = [event for record in read_records([sample]) for _, event in folder.fold(record).events]
    click.echo(INTRODUCTION)
    click.echo(describe(summarise(folder.take_counts(), folder.gauges)))
    click.echo(f"\n{'#':>3}  {'item id':<8}  {'call id':<8}  {'kind':<20}  content")
    for event in events:
        if isinstance(event, ItemAdded) and event.position is not None:
            kind, call = event.item.get("role") or event.item["type"], event.call_id or ""
            click.echo(f"{event.position:>3}  {event.item_id[:8]}  {call[:8]:<8}  {kind:<20}  {_glimpse(event.item)}")
    program = "itemfold" if shutil.which("itemfold") else shlex.quote(sys.argv[0])
    click.echo(f"\nTo see it in a browser: {printable(program)} inspect --sample")


def _glimpse(item: dict[str, Any]) -> str:
    if "name" in item:
        text = f"{item['name']}({item['arguments']})"
    else:
        text = text_of(item.get("content") or item.get("summary") or item.get("output"))
    return printable(textwrap.shorten(text, 60))
