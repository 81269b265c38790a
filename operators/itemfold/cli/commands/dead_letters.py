import json
from collections import Counter
from collections.abc import Callable
from typing import get_args

import click
import msgspec

from itemfold.cli.kafka_options import kafka_options, run_async
from itemfold.cli.progress import showing
from itemfold.kafka.connection import Connection
from itemfold.kafka.scanning import scan
from itemfold.wire.decoding import Unreadable, decode_any
from itemfold.wire.events import DeadLetter, SessionClosed
from itemfold.wire.printing import printable
from itemfold.wire.records import DeadLetterReason


@click.command("dead-letters")
@click.option("--session", help="List only the records of this session.")
@click.option("--reason", type=click.Choice(get_args(DeadLetterReason)), help="List only the records with this cause.")
@click.option("--show-original", is_flag=True, help="Include the rejected bytes, which may hold conversation text.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")
@kafka_options
def dead_letters(
    connection: Connection, session: str | None, reason: str | None, show_original: bool, as_json: bool
) -> None:
    """List the records that the operator rejected, with their causes and offsets.

    Exits 1 if the topic has a record that this version cannot read.
    """
    causes: Counter[str] = Counter()
    render = _as_json if as_json else _as_text

    def show(letter: DeadLetter) -> None:
        if session in (None, letter.session) and reason in (None, letter.reason):
            causes[letter.reason] += 1
            click.echo(render(letter, show_original))

    unreadable = run_async(_visit(connection, show))
    if not as_json:
        counts = ", ".join(f"{count} {cause}" for cause, count in causes.most_common())
        click.echo(f"{causes.total()} in all: {counts}" if causes else "no dead letters")
    if unreadable:
        raise SystemExit(1)


async def _visit(connection: Connection, show: Callable[[DeadLetter], None]) -> int:
    """Show each dead letter but those of erased sessions, and return how many records were something else."""
    unreadable, erased_at = 0, {}
    with showing("Reading the dead letters"):
        async for tp, record in scan(connection, "dead-letters"):
            if isinstance(event := _read(record.value), SessionClosed):
                erased_at[tp, event.session] = record.offset
    async for tp, record in scan(connection, "dead-letters"):
        if (event := _read(record.value)) is None:
            unreadable += 1
            place = f"{tp[0]}/{tp[1]}@{record.offset}"
            click.echo(f"{place} is not a dead letter that this version of itemfold can read", err=True)
        elif isinstance(event, DeadLetter) and record.offset > erased_at.get((tp, event.session or ""), -1):
            show(event)
    return unreadable


def _read(value: bytes | None) -> object:
    try:
        return decode_any("dead-letters", value or b"")
    except Unreadable:
        return None


def _as_json(letter: DeadLetter, show_original: bool) -> str:
    fields = msgspec.to_builtins(letter)
    if not show_original:
        del fields["original"]
    return json.dumps(fields)  # ASCII only, so it is safe on a terminal.


def _as_text(letter: DeadLetter, show_original: bool) -> str:
    source = letter.source
    place = f"{source.topic}/{source.partition}@{source.offset}"
    session = "-" if letter.session is None else letter.session
    lines = [f"{place}  {letter.reason}  {letter.size} bytes  session {session}  {letter.detail}"]
    if show_original and letter.original is not None:
        cut = " [cut short]" if letter.truncated else ""
        lines.append(f"    {letter.original.decode(errors='backslashreplace')}{cut}")
    return "\n".join(map(printable, lines))
