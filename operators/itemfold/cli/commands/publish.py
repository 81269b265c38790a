from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import click
import msgspec
from msgspec.structs import replace

from itemfold.capture.files import expand, read_records
from itemfold.capture.rollouts.families import Report
from itemfold.capture.traffic import UNREADABLE, Message, split_injection
from itemfold.cli.inputs import input_options, report_bad_files, thread_sessions, unknown_lines
from itemfold.cli.kafka_options import compression_option, kafka_options, run_async
from itemfold.cli.options import max_record_bytes_option, printable, setting
from itemfold.kafka.connection import Connection
from itemfold.kafka.raw_topic import raw_topic
from itemfold.kafka.topics import RAW
from itemfold.wire.codex import methods
from itemfold.wire.limits import excess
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
@compression_option
@max_record_bytes_option
@kafka_options
def publish(
    connection: Connection,
    files: tuple[Path, ...],
    pairs: tuple[str, ...],
    threads_file: Path | None,
    session: str | None,
    compression: str | None,
    max_record_bytes: int,
) -> None:
    """Load recordings, Codex rollouts or folders of them into the raw topic. `-` is standard input.

    Exits 1, after finishing, if a line or a file could not be sent as it is.
    """
    sessions, report = thread_sessions(pairs, threads_file), Report()
    records = read_records(expand(files), session, max_record_bytes, sessions=sessions, report=report)
    tally = run_async(_publish(connection, chain.from_iterable(map(_in_parts, records)), max_record_bytes, compression))
    rejected = f", rejected {tally.rejected:,}" if tally.rejected else ""
    click.echo(f"published {tally.published:,} records to {connection.topic(RAW)}{rejected}")
    if report.unknown_lines:
        click.echo(f"left out lines of unknown types: {unknown_lines(report.unknown_lines)}")
    report_bad_files(report)
    if tally.rejected or report.bad_files:
        raise SystemExit(1)


def _in_parts(record: Record) -> list[Record]:
    """An injection with too many items, as several records. The later ones count on a connection of their own."""
    if record.defect or not record.value or not excess(record.value):
        return [record]
    with suppress(*UNREADABLE):
        if msgspec.json.decode(record.value, type=Message).method == methods.INJECT:
            first, *rest = split_injection(record.value, len(record.value))
            own = None if record.sequence is None else f"{record.connection}/{record.sequence}"
            later = (
                replace(record, value=part, connection=own, sequence=n, previous=None) for n, part in enumerate(rest)
            )
            return [replace(record, value=first), *later]
    return [record]


async def _publish(
    connection: Connection, records: Iterable[Record], max_record_bytes: int, compression: str | None
) -> Tally:
    tally = Tally()
    chunk: list[Record] = []
    chunk_bytes = 0
    async with raw_topic(connection, compression) as topic:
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
