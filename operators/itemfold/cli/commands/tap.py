from functools import partial
from pathlib import Path

import click

from itemfold.capture.courier import drain as drain_spool
from itemfold.capture.publisher import FLUSH_SECONDS, Publisher
from itemfold.capture.raw_events import RawEventsWarning, with_raw_events
from itemfold.capture.relay import exit_as, relay
from itemfold.capture.spool import MAX_SPOOL_BYTES, NOTES, Spool, spool_folder
from itemfold.cli.kafka_options import kafka_options, run_async
from itemfold.cli.options import DIRECTORY, max_record_bytes_option, printable, setting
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
    max_record_bytes: int,
) -> None:
    """Run an App Server and publish its events: `itemfold tap --session ID -- codex app-server`.

    Input, output, signals and the exit status pass through.
    """
    if drain == bool(command):
        raise click.UsageError("give either the server's command, as in `-- codex app-server`, or --drain")
    if drain:
        _drain(connection, spool_dir, rollouts=not no_rollouts)
        return
    publisher = Publisher(
        out or connection,
        session=session,
        spool_dir=spool_dir,
        max_spool_bytes=max_spool_bytes,
        max_record_bytes=max_record_bytes,
        rollouts=not no_rollouts,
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


def _drain(connection: Connection, spool_dir: Path | None, *, rollouts: bool) -> None:
    spool = Spool(spool_folder(connection, spool_dir))
    try:
        waiting = spool.count()
        if rollouts and any((spool.folder / NOTES).glob("*.json")):
            Publisher(connection, spool_dir=spool_dir).close()  # It begins by finishing the turns of killed taps.
        run_async(drain_spool(spool, connection))
    finally:
        spool.close()
    click.echo(printable(f"sent {waiting:,} events from {spool.folder}"))
