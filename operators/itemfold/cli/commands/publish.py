from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import click

from itemfold.blobs.store import Blobs
from itemfold.capture.files import expand, read_records
from itemfold.capture.loading import load
from itemfold.capture.owners import OWNERS
from itemfold.capture.rollouts.families import OwnerOptions
from itemfold.capture.rollouts.reader import Report
from itemfold.capture.size_limits import SizeLimiter
from itemfold.capture.spooling.spool import spool_folder
from itemfold.capture.watching.watch import Watch
from itemfold.cli.inputs import input_options, report_bad_files, thread_sessions, unknown_lines
from itemfold.cli.kafka_options import compression_option, kafka_options, run_async, stop_signal
from itemfold.cli.options import DIRECTORY, blobs_option, label_option, max_record_bytes_option, setting
from itemfold.cli.progress import ReadProgress, showing
from itemfold.kafka.connection import Connection
from itemfold.kafka.raw_topic import RawTopic, raw_topic
from itemfold.kafka.topics import RAW
from itemfold.wire.printing import printable
from itemfold.wire.records import Record


@click.command()
@input_options
@setting(
    "--session", help="The session for input that names none. By default, the file's name or a rollout's first thread."
)
@label_option("A label, such as tenant=acme, for every session. You can repeat it.")
@click.option("--follow", is_flag=True, help="Keep publishing as the rollouts grow. FILES must be one Codex home.")
@setting(
    "--spool-dir",
    type=DIRECTORY,
    help="Where to remember the threads' sessions, and how far --follow has read. By default, the tap's folder.",
)
@blobs_option
@compression_option
@max_record_bytes_option
@kafka_options
def publish(
    connection: Connection,
    files: tuple[Path, ...],
    pairs: tuple[str, ...],
    threads_file: Path | None,
    session: str | None,
    labels: dict[str, str],
    follow: bool,
    spool_dir: Path | None,
    blobs: str | None,
    compression: str | None,
    max_record_bytes: int,
) -> None:
    """Send recordings or Codex rollouts to the raw topic.

    FILES are recordings, rollouts, folders of them, or - for standard input. A recording is sent as it is, with none of
    the tap's filtering.

    Exits 1, after finishing, if a line or a file could not be sent as it is.
    """
    sessions, report, tally = thread_sessions(pairs, threads_file), Report(), Counter[str]()
    limiter = SizeLimiter(max_record_bytes, Blobs(blobs) if blobs else None)
    state = spool_folder(connection, spool_dir)
    open_topic = partial(raw_topic, connection, compression)

    def reject(record: Record) -> None:
        assert record.defect is not None
        click.echo(printable(f"{record.source}:{record.line}: {record.defect.detail}"), err=True)
        tally["rejected"] += 1

    async def send(topic: RawTopic, records: Iterable[Record]) -> None:
        tally["published"] += await load(topic, records, limiter, reject)

    async def once() -> None:
        paths = expand(files)
        progress = ReadProgress(paths)
        records = read_records(
            paths,
            session,
            limiter.read_limit,
            progress.open,
            sessions=sessions,
            labels=labels,
            beside_spool=state / OWNERS,
            report=report,
            chunks=True,
        )
        async with open_topic() as topic:
            with showing("Publishing", progress):
                await send(topic, records)

    async def for_ever() -> None:
        watch = Watch(files[0], state, OwnerOptions(session, sessions, labels, state / OWNERS), limiter.read_limit)
        await watch.run(open_topic, send, stop_signal())

    if follow and (len(files) > 1 or not files[0].is_dir()):
        raise click.UsageError("--follow takes one folder, such as ~/.codex")
    run_async(for_ever() if follow else once())
    rejected = f", rejected {tally['rejected']:,}" if tally["rejected"] else ""
    click.echo(f"published {tally['published']:,} records to {connection.topic(RAW)}{rejected}")
    if report.unknown_lines:
        click.echo(f"left out lines of unknown types: {unknown_lines(report.unknown_lines)}")
    report_bad_files(report)
    if rejected or report.bad_files:
        raise SystemExit(1)
