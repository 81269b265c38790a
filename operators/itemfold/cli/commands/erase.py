import json
from datetime import UTC, datetime
from pathlib import Path

import click
import msgspec

from itemfold.analytics.export import sources_of
from itemfold.cli.kafka_options import kafka_options, run_async
from itemfold.cli.options import bearer_token, blobs_option, label_option, setting, token_file_option, utf8
from itemfold.cli.progress import showing
from itemfold.erasure import topics
from itemfold.erasure.receipt import Receipt, deadlines
from itemfold.erasure.targets import BlobStore, Cache, Erased, Selection, Tables, Target
from itemfold.errors import ItemfoldError
from itemfold.kafka.connection import Connection
from itemfold.wire.events import ErasureScope
from itemfold.wire.printing import printable
from itemfold.wire.shapes import MAX_ID_LENGTH


@click.command()
@click.option("--session", "sessions", multiple=True, metavar="ID", type=utf8, help="Repeat it.")
@label_option("Every session that has this label. Repeat it: all must hold.", variable=False)
@setting("--cache-url", "cache_urls", multiple=True, help="A cache to search, and to check afterwards. Repeat it.")
@token_file_option
@setting("--tables", metavar="DIR|s3://BUCKET/PREFIX", help="Exported tables, likewise.")
@blobs_option
@click.option("--yes", is_flag=True, help="Do not ask first.")
@click.option("--force", is_flag=True, help="Erase a --session that is found nowhere.")
@click.option("--wait-seconds", type=click.FloatRange(0, 86_400), default=120, show_default=True)
@click.option("--json", "as_json", is_flag=True, help="Print the receipt as JSON.")
@kafka_options
def erase(
    connection: Connection,
    sessions: tuple[str, ...],
    labels: dict[str, str],
    cache_urls: tuple[str, ...],
    token_file: Path | None,
    tables: str | None,
    blobs: str | None,
    yes: bool,
    force: bool,
    wait_seconds: float,
    as_json: bool,
) -> None:
    """Delete sessions' content everywhere, refuse them from then on, and print a receipt.

    Exits 1 if the operator has erased them, and a place that was given is not known to have.
    """
    if bool(sessions) == bool(labels) or not all(0 < len(session) <= MAX_ID_LENGTH for session in sessions):
        raise click.UsageError(f"give either --label, or --session with an id of up to {MAX_ID_LENGTH:,} characters")
    targets: list[Target] = [Cache(url, bearer_token(token_file)) for url in cache_urls]
    targets += [kind(location) for kind, location in ((Tables, tables), (BlobStore, blobs)) if location]
    scopes, seen = _find(connection, Selection(sessions, labels), targets, force=force)
    with showing("Finding their threads and blobs"):
        lifetimes = run_async(topics.lifetimes_ms(connection))
        threads = run_async(topics.thread_ids(connection, scopes))
        own_blobs = run_async(topics.own_blobs(connection, scopes)) if blobs else {}
    if not yes:
        click.confirm(f"Erase {'it' if len(scopes) == 1 else f'all {len(scopes):,}'} for good?", abort=True, err=True)

    sources = run_async(sources_of(connection, "items"))
    with showing("Waiting for the operator"):
        announced = run_async(topics.erase(connection, scopes, seen, wait_seconds))
    now = datetime.now(UTC).replace(microsecond=0)
    receipt = Receipt(sorted(scopes), now, threads, deadlines(now, lifetimes))
    offsets = {sources[tp]: offset for tp, offset in announced.items()}
    with showing("Checking that they are gone"):
        receipt.check(targets, Erased(Selection(list(scopes), labels), offsets, own_blobs), wait_seconds)
    click.echo(json.dumps(msgspec.to_builtins(receipt)) if as_json else "\n".join(map(printable, receipt.lines())))
    if any(target.name not in receipt.gone for target in targets):
        raise SystemExit(1)


def _find(
    connection: Connection, wanted: Selection, targets: list[Target], *, force: bool
) -> tuple[topics.Scopes, topics.Partitions]:
    """Say where each session is, and return what is to be erased of it."""
    with showing("Searching"):
        holdings = {target.name: target.find(wanted) for target in targets}
        known = {session for held in holdings.values() for session in held}
        partitions, epochs = run_async(topics.find(connection, wanted, known))
    holdings["the topics"] = {session: epochs.get(session, set()) for session in partitions}
    if (missing := sorted({*wanted.sessions} - {*known, *partitions})) and not force:
        names = printable(", ".join(missing))
        raise ItemfoldError(
            f"found in no cache, table or topic: {names}. Nothing was erased. Check the id, or pass --force"
        )
    if not (found := sorted({*wanted.sessions, *known, *partitions})):
        raise ItemfoldError("no session in a cache, table or topic has these labels. Nothing was erased")
    for session in found:
        where = "; ".join(name for name, held in holdings.items() if session in held)
        click.echo(printable(f"{session}: {f'in {where}' if where else 'found nowhere'}"), err=True)
    scopes: dict[str, ErasureScope | None] = dict.fromkeys(found)
    for session in found if wanted.labels else ():
        named = {epoch for held in holdings.values() for epoch in held.get(session, ())}
        scopes[session] = ErasureScope(dict(wanted.labels), sorted(named))
    return scopes, partitions
