import threading
from collections.abc import Callable, Coroutine
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from itemfold.blobs.store import Blobs
from itemfold.capture.credentials import separate_from_server
from itemfold.capture.pipeline import FLUSH_SECONDS
from itemfold.capture.publisher import Publisher
from itemfold.capture.spooling.spool import MAX_SPOOL_BYTES, OPEN_TURNS, Spool, spool_folder
from itemfold.capture.transports.interceptor import Editor, Interceptor, NewGate, RawEventsWarning, with_raw_events
from itemfold.capture.transports.stdio import Relay, exit_as
from itemfold.cli.kafka_options import compression_option, kafka_options, run_async, stop_signal
from itemfold.cli.options import DIRECTORY, blobs_option, label_option, max_record_bytes_option, setting
from itemfold.cli.restore_options import restore_options, restorer_for
from itemfold.errors import ItemfoldError
from itemfold.kafka.connection import Connection
from itemfold.wire.printing import printable

# What only some taps use is imported where it is used, since a worker may start a tap for every turn.
if TYPE_CHECKING:
    from itemfold.capture.answers import InjectReply
    from itemfold.capture.transports.sockets import Address
    from itemfold.restore.restorer import Restorer

Answers = Callable[["InjectReply"], Coroutine[Any, Any, None]]

TERMINATED_FLUSH_SECONDS = 1.5
"""OpenAI's SDK sends SIGKILL 2 s after SIGTERM."""


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
@setting(
    "--session",
    help="The session for threads that the client binds to none. By default, each top-level thread is a session.",
)
@label_option("A label, such as tenant=acme, for every session. You can repeat it.")
@click.option(
    "--out", type=click.Path(dir_okay=False, path_type=Path), help="Append to this private file, and do not use Kafka."
)
@setting(
    "--raw-events",
    is_flag=True,
    help="Ask for raw events on behalf of a client that does not, which then gets them too. Ephemeral threads "
    "need this.",
)
@setting(
    "--no-rollouts",
    is_flag=True,
    help="Do not read Codex's rollouts. A thread with no raw events then has an incomplete history.",
)
@setting(
    "--answer", is_flag=True, help="Pass the answers of executors, once the operator has accepted them, to the server."
)
@click.option("--listen", metavar="URL", help="In place of COMMAND, accept clients at ws://HOST:PORT or unix://PATH.")
@click.option("--upstream", metavar="URL", help="With --listen, the address of the server to pass the clients to.")
@click.option("--beyond-loopback", is_flag=True, help="Allow --listen on an address that other machines can reach.")
@setting(
    "--spool-dir",
    type=DIRECTORY,
    help="Where events wait for Kafka. By default, itemfold/spool under XDG_STATE_HOME or ~/.local/state.",
)
@setting(
    "--max-spool-bytes",
    type=click.IntRange(min=65536),
    default=MAX_SPOOL_BYTES,
    help="When the spool is this large, new events are dropped and their histories are marked incomplete.",
)
@setting(
    "--flush-seconds",
    type=click.FloatRange(min=0),
    help="How long to wait for Kafka once the server has exited. By default it is 5 s, or 1.5 s after SIGTERM, "
    "and ends early if Kafka cannot be reached.",
)
@click.option(
    "--drain",
    is_flag=True,
    help="In place of COMMAND, send what is in the spool and exit. Exits 1 if events wait there for other brokers"
    " or another prefix.",
)
@setting(
    "--restore-from",
    metavar="SOURCE",
    help="A cache's URL or a recording. A thread that the client resumes, forks or reads is first restored from there.",
)
@restore_options
@blobs_option
@compression_option
@max_record_bytes_option
@kafka_options
def tap(
    connection: Connection,
    command: tuple[str, ...],
    out: Path | None,
    raw_events: bool,
    no_rollouts: bool,
    answer: bool,
    listen: str | None,
    upstream: str | None,
    beyond_loopback: bool,
    flush_seconds: float | None,
    drain: bool,
    restore_from: str | None,
    token_file: Path | None,
    allow_incomplete: bool,
    restore_seconds: float,
    **publishing: Any,
) -> None:
    """Run a Codex App Server, and record its events to Kafka or to a file.

    For example: `itemfold tap --session ID -- codex app-server`.

    Input, output, signals and the exit status pass through, so a client can start the tap in place of the server.
    """
    if drain + bool(command) + bool(listen) != 1 or bool(listen) != bool(upstream):
        raise click.UsageError(
            "give either the server's command, as in `-- codex app-server`, or --listen with --upstream, or --drain"
        )
    if answer and out:
        raise click.UsageError("--answer takes its replies from Kafka, so it cannot go with --out. Leave one out")
    if restore_from and no_rollouts:
        raise click.UsageError("--restore-from needs the rollouts to be published. Leave out --no-rollouts")
    server, env = separate_from_server(command, uses_s3=(publishing["blobs"] or "").startswith("s3://"))
    start = partial(Publisher, out or connection, rollouts=not no_rollouts, **publishing)
    if drain:
        _drain(connection, publishing["spool_dir"], publishing["compression"], None if no_rollouts else start)
        return
    sockets = _addresses(listen, upstream, beyond_loopback) if listen and upstream else None
    restorer = restore_from and restorer_for(
        restore_from, publishing["blobs"], token_file, allow_incomplete, restore_seconds
    )
    publisher, edit = start(), with_raw_events if raw_events else RawEventsWarning() if no_rollouts else None
    answers = _answers(connection, publisher, publishing["blobs"]) if answer else None
    gate = _gate(restorer, publisher, publishing["session"], publishing["labels"]) if restorer else None
    try:
        if sockets:
            status = run_async(_serve(publisher, *sockets, edit, answers, gate))
        else:
            relay = Relay(server, env, Interceptor(publisher, edit), gate)
            if answers:
                threading.Thread(target=run_async, args=[answers(relay.inject_reply)], daemon=True).start()
            status = relay.run()
            if relay.was_terminated and flush_seconds is None:
                publisher.close(TERMINATED_FLUSH_SECONDS, through_outage=False)
    finally:
        publisher.close(FLUSH_SECONDS if flush_seconds is None else flush_seconds, through_outage=bool(flush_seconds))
    exit_as(status)


def _gate(restorer: "Restorer", publisher: Publisher, session: str | None, labels: dict[str, str]) -> NewGate:
    from itemfold.restore.gate import RestoreGate

    restorer.default_session, restorer.send_barrier = session, publisher.send_barrier
    return partial(RestoreGate, restorer, publisher, labels)


def _answers(connection: Connection, publisher: Publisher, blobs: str | None) -> Answers:
    from itemfold.capture.answers import deliver_answers

    return partial(deliver_answers, connection, publisher, Blobs(blobs) if blobs else None)


def _addresses(listen: str, upstream: str, beyond_loopback: bool) -> tuple["Address", "Address"]:
    from itemfold.capture.transports.sockets import Address
    from itemfold.observe.http import is_loopback

    address = Address.parse(listen)
    if address.url.scheme == "wss":
        raise click.UsageError("the tap does not serve TLS. Listen on ws://, and put a proxy in front of it")
    if not (beyond_loopback or is_loopback(address.url.host or "")):
        raise click.UsageError(
            "the server would treat remote clients as local ones. Listen on loopback, or pass --beyond-loopback"
        )
    if address == Address.parse(upstream):
        raise click.UsageError("--listen and --upstream name the same address. Choose another for --listen")
    return address, Address.parse(upstream)


async def _serve(
    publisher: Publisher,
    listen: "Address",
    upstream: "Address",
    edit: Editor | None,
    answers: Answers | None,
    gate: NewGate | None,
) -> int:
    import asyncio

    from itemfold.capture.transports.sockets import SocketRelay

    stop, relay = stop_signal(), SocketRelay(upstream, publisher, edit, gate)
    async with relay.listening(listen):
        answering = asyncio.create_task(answers(relay.inject_reply) if answers else stop.wait())
        await stop.wait()
        answering.cancel()
    return 0


def _drain(
    connection: Connection, spool_dir: Path | None, compression: str | None, start: Callable[[], Publisher] | None
) -> None:
    from itemfold.capture.spooling.batch_sender import BatchSender

    spool = Spool(spool_folder(connection, spool_dir))
    try:
        waiting = spool.count()
        if start and any((spool.folder / OPEN_TURNS).glob("*.json")):
            start().close()  # It begins by finishing the turns of killed taps.
        run_async(BatchSender(spool, connection, compression).send(until_empty=True))
    finally:
        spool.close()
    click.echo(printable(f"sent {waiting:,} events from {spool.folder}"))
    if elsewhere := _waiting_elsewhere(spool.folder):
        for folder, count in elsewhere.items():
            click.echo(
                printable(f"{count:,} events wait in {folder}, for other --bootstrap-servers or another --prefix"),
                err=True,
            )
        click.echo("To send those, run --drain again with the brokers and the prefix that their tap had.", err=True)
        raise SystemExit(1)


def _waiting_elsewhere(own: Path) -> dict[Path, int]:
    counts = {}
    for folder in sorted({file.parent for file in own.parent.glob("*/spool.sqlite")} - {own}):
        with suppress(ItemfoldError), closing(Spool(folder)) as other:
            counts[folder] = other.count()
    return {folder: count for folder, count in counts.items() if count}
