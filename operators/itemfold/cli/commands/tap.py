from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import click

from itemfold.capture.publisher import FLUSH_SECONDS, Publisher
from itemfold.capture.raw_events import RawEventsWarning, with_raw_events
from itemfold.capture.relay import exit_as, relay
from itemfold.capture.spooling.courier import drain as drain_spool
from itemfold.capture.spooling.spool import MAX_SPOOL_BYTES, NOTES, Spool, spool_folder
from itemfold.cli.kafka_options import compression_option, kafka_options, run_async
from itemfold.cli.options import DIRECTORY, max_record_bytes_option, printable, setting
from itemfold.errors import ItemfoldError
from itemfold.kafka.connection import Connection


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
@setting("--session", help="The conversation's id. By default, each top-level thread is a session.")
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="Append to this file, not to Kafka.")
@setting("--raw-events", is_flag=True, help="Turn raw events on for a client that does not ask for them.")
@setting(
    "--no-rollouts", is_flag=True, help="Read none of Codex's files. Threads without raw events then give no items."
)
@setting("--spool-dir", type=DIRECTORY, help="Where events wait for Kafka. By default, ~/.local/state/itemfold/spool.")
@setting(
    "--max-spool-bytes", type=click.IntRange(min=65536), default=MAX_SPOOL_BYTES, help="Past it, events are dropped."
)
@setting("--flush-seconds", type=click.FloatRange(min=0), default=FLUSH_SECONDS, help="The wait for Kafka at exit.")
@click.option("--drain", is_flag=True, help="Run no command: send what is in the spool, and exit.")
@compression_option
@max_record_bytes_option
@kafka_options
def tap(
    connection: Connection,
    command: tuple[str, ...],
    session: str | None,
    out: Path | None,
    raw_events: bool,
    no_rollouts: bool,
    spool_dir: Path | None,
    max_spool_bytes: int,
    flush_seconds: float,
    drain: bool,
    compression: str | None,
    max_record_bytes: int,
) -> None:
    """Run an App Server and publish its events: `itemfold tap --session ID -- codex app-server`.

    Input, output, signals and the exit status pass through.
    """
    if drain == bool(command):
        raise click.UsageError("give either the server's command, as in `-- codex app-server`, or --drain")
    if drain:
        _drain(connection, spool_dir, compression, rollouts=not no_rollouts)
        return
    publisher = Publisher(
        out or connection,
        session=session,
        spool_dir=spool_dir,
        max_spool_bytes=max_spool_bytes,
        max_record_bytes=max_record_bytes,
        rollouts=not no_rollouts,
        compression=compression,
    )
    warning = RawEventsWarning()

    def from_client(line: bytes) -> None:
        publisher.observe("client", line)
        if no_rollouts:
            warning.check(line)

    try:
        edit = with_raw_events if raw_events else None
        status = relay(command, from_client, partial(publisher.observe, "server"), edit)
    finally:
        publisher.close(flush_seconds)
    exit_as(status)


def _drain(connection: Connection, spool_dir: Path | None, compression: str | None, *, rollouts: bool) -> None:
    spool = Spool(spool_folder(connection, spool_dir))
    try:
        waiting = spool.count()
        if rollouts and any((spool.folder / NOTES).glob("*.json")):
            # A publisher begins by finishing the turns of killed taps.
            Publisher(connection, spool_dir=spool_dir, compression=compression).close()
        run_async(drain_spool(spool, connection, compression))
    finally:
        spool.close()
    click.echo(printable(f"sent {waiting:,} events from {spool.folder}"))
    if elsewhere := _waiting_elsewhere(spool.folder):
        for folder, count in elsewhere.items():
            click.echo(
                printable(f"{count:,} events wait in {folder}, for other --bootstrap-servers or another --prefix"),
                err=True,
            )
        raise SystemExit(1)


def _waiting_elsewhere(own: Path) -> dict[Path, int]:
    counts = {}
    for folder in sorted({file.parent for file in own.parent.glob("*/spool.sqlite")} - {own}):
        with suppress(ItemfoldError), closing(Spool(folder)) as other:
            counts[folder] = other.count()
    return {folder: count for folder, count in counts.items() if count}
