from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import click

from itemfold.capture.files import expand, read_records
from itemfold.capture.rollouts.families import Report
from itemfold.cli.inputs import input_options, report_bad_files, thread_sessions, unknown_lines
from itemfold.cli.kafka_options import kafka_options, run_async
from itemfold.cli.options import max_record_bytes_option, printable, setting
from itemfold.kafka.connection import Connection
from itemfold.kafka.raw_topic import raw_topic
from itemfold.kafka.topics import RAW
from itemfold.wire.records import Defect, Record

CHUNK_BYTES = 2 * 1024 * 1024
STUB_BYTES = 512


@dataclass
class Tally:
    published: int = 0
    rejected: int = 0


@click.command()
@input_options
@setting("--session", help="The session of bare lines and rollouts. By default, the file's name or first thread.")
@max_record_bytes_option
@kafka_options
def publish(
    connection: Connection,
    files: tuple[Path, ...],
    pairs: tuple[str, ...],
    threads_file: Path | None,
    session: str | None,
    max_record_bytes: int,
) -> None:
    """Load recordings, Codex rollouts or folders of them into the raw topic. `-` is standard input.

    Exits 1, after finishing, if a line or a file could not be sent as it is.
    """
    sessions, report = thread_sessions(pairs, threads_file), Report()
    records = read_records(expand(files), session, max_record_bytes, sessions=sessions, report=report)
    tally = run_async(_publish(connection, records, max_record_bytes))
    rejected = f", rejected {tally.rejected:,}" if tally.rejected else ""
    click.echo(f"published {tally.published:,} records to {connection.topic(RAW)}{rejected}")
    if report.unknown_lines:
        click.echo(f"left out lines of unknown types: {unknown_lines(report.unknown_lines)}")
    report_bad_files(report)
    if tally.rejected or report.bad_files:
        raise SystemExit(1)


async def _publish(connection: Connection, records: Iterable[Record], max_record_bytes: int) -> Tally:
    tally = Tally()
    chunk: list[Record] = []
    chunk_bytes = 0
    async with raw_topic(connection) as topic:
        for record in records:
            size = len(record.value or b"")
            if size > max_record_bytes and not record.defect:
                record.defect = Defect("too_large", f"the message has {size} bytes, past --max-record-bytes")
            if record.defect:
                click.echo(printable(f"{record.source}:{record.line}: {record.defect.detail}"), err=True)
                # Its start, which is not valid JSON, becomes a dead letter: so the session learns of the loss.
                record.value = (record.value or b"")[: min(STUB_BYTES, size - 1)]
                tally.rejected += 1
            else:
                tally.published += 1
            chunk.append(record)
            chunk_bytes += size
            if chunk_bytes >= CHUNK_BYTES:
                await topic.send(chunk)
                chunk, chunk_bytes = [], 0
        await topic.send(chunk)
    return tally
