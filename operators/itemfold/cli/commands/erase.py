import json
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

import click
import msgspec

from itemfold.cli.kafka_options import kafka_options, run_async
from itemfold.cli.options import bearer_token, blobs_option, label_option, setting, token_file_option, utf8
from itemfold.cli.progress import showing
from itemfold.consumer.reading import offset_keys
from itemfold.erasure import topics
from itemfold.erasure.epochs import Epoch, Scopes, own_blobs, read_epochs, thread_ids, whole_conversations
from itemfold.erasure.receipt import Receipt, deadlines
from itemfold.erasure.targets import BlobStore, Cache, Epochs, Erased, Selection, Tables, Target
from itemfold.errors import ItemfoldError
from itemfold.kafka.connection import Connection
from itemfold.wire.events import ErasureScope
from itemfold.wire.printing import printable
from itemfold.wire.session_ids import requested_id
from itemfold.wire.shapes import MAX_ID_LENGTH


@click.command()
@click.option(
    "--session",
    "sessions",
    multiple=True,
    metavar="ID",
    type=utf8,
    help="Erase all that has had this session id. You can repeat it.",
)
@label_option("Erase the conversations with this label. If you repeat it, all must match.", variable=False)
@setting(
    "--cache-url", "cache_urls", multiple=True, help="A cache to search, and to check afterwards. You can repeat it."
)
@token_file_option
@setting("--tables", metavar="DIR|s3://BUCKET/PREFIX", help="Exported tables to search, and to check afterwards.")
@blobs_option
@click.option("--yes", is_flag=True, help="Do not ask before erasing.")
@click.option("--force", is_flag=True, help="Erase a --session that is found nowhere.")
@click.option(
    "--wait-seconds",
    type=click.FloatRange(0, 86_400),
    default=120,
    show_default=True,
    help="How long to wait for the operator, and then for the other places.",
)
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
    """Delete the content of sessions everywhere, refuse their later records, and print a receipt.

    Give either --session or --label. The command searches `items` and the caches, tables and blobs that you name, shows
    what it found, and asks before it erases.

    Exits 1 if the operator has erased the sessions, but a place that you named has not confirmed it in time.
    """
    if bool(sessions) == bool(labels) or not all(0 < len(session) <= MAX_ID_LENGTH for session in sessions):
        raise click.UsageError(f"give either --label, or --session with an id of up to {MAX_ID_LENGTH:,} characters")
    targets: list[Target] = [Cache(url, bearer_token(token_file)) for url in cache_urls]
    targets += [kind(location) for kind, location in ((Tables, tables), (BlobStore, blobs)) if location]
    holdings, seen = _find(connection, Selection(sessions, labels), targets, force=force)
    with showing("Finding their threads and blobs"):
        lifetimes = run_async(topics.lifetimes_ms(connection))
        epochs = run_async(read_epochs(connection, {*sessions, *_merged(holdings.values())}, with_activity=bool(blobs)))
        scopes = _scopes(Selection(sessions, labels), _merged(holdings.values()), epochs)
        caches = [target for target in targets if isinstance(target, Cache)]
        own = own_blobs(epochs, scopes, _merged(cache.neighbours(scopes) for cache in caches)) if blobs else {}
    for session in scopes:
        where = "; ".join(name for name, held in holdings.items() if session in held)
        is_nowhere = not where and session in sessions
        click.echo(
            printable(f"{session}: {'found nowhere' if is_nowhere else 'in ' + (where or 'the topics')}"), err=True
        )
    if not yes:
        click.confirm(f"Erase {'it' if len(scopes) == 1 else f'all {len(scopes):,}'} for good?", abort=True, err=True)

    sources = run_async(offset_keys(connection, "items"))
    with showing("Waiting for the operator"):
        announced = run_async(topics.erase(connection, scopes, seen, wait_seconds))
    now = datetime.now(UTC).replace(microsecond=0)
    receipt = Receipt(sorted(scopes), now, thread_ids(epochs, scopes), deadlines(now, lifetimes))
    offsets = {sources[tp]: offset for tp, offset in announced.items()}
    with showing("Checking that they are gone"):
        receipt.check(targets, Erased(Selection(list(scopes), labels), offsets, own), wait_seconds)
    click.echo(json.dumps(msgspec.to_builtins(receipt)) if as_json else "\n".join(map(printable, receipt.lines())))
    if any(target.name not in receipt.gone for target in targets):
        raise SystemExit(1)


def _find(
    connection: Connection, wanted: Selection, targets: list[Target], *, force: bool
) -> tuple[dict[str, Epochs], topics.Partitions]:
    """Return what each place has of the wanted sessions, and the partitions that they were seen on."""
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
    if not (wanted.sessions or known or partitions):
        raise ItemfoldError("no session in a cache, table or topic has these labels. Nothing was erased. Check --label")
    return holdings, partitions


def _scopes(wanted: Selection, found: Epochs, epochs: list[Epoch]) -> Scopes:
    """Return what is to be erased of each session, which is all of every conversation that has been found."""
    if wanted.labels:
        named = _merged([found, whole_conversations(epochs, found)])
        return {session: ErasureScope(dict(wanted.labels), sorted(named[session])) for session in sorted(named)}
    own = _merged({each.session: {each.name}} for each in epochs if each.session in wanted.sessions)
    diverted = (session for session in whole_conversations(epochs, own) if session != requested_id(session))
    return dict.fromkeys(sorted({*wanted.sessions, *found, *diverted}))


def _merged(parts: Iterable[Epochs]) -> Epochs:
    merged = Epochs()
    for session, names in (pair for part in parts for pair in part.items()):
        merged.setdefault(session, set()).update(names)
    return merged
