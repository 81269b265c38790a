import gc
import sys
from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import BinaryIO

import click

from itemfold.blobs.store import Blobs
from itemfold.capture.files import expand, read_records
from itemfold.capture.lines import STDIN
from itemfold.capture.loading import by_reference
from itemfold.capture.rollouts.reader import Report
from itemfold.capture.size_limits import SizeLimiter
from itemfold.cli.fold_options import fold_options
from itemfold.cli.inputs import input_options, report_bad_files, thread_sessions
from itemfold.cli.options import DIRECTORY, blobs_option, label_option, setting
from itemfold.cli.progress import ReadProgress, showing
from itemfold.cli.summary import describe, summarise
from itemfold.core.model.outcome import Outcome
from itemfold.core.settings import Settings
from itemfold.errors import ItemfoldError
from itemfold.state.stored_folder import StoredFolder
from itemfold.wire.events import OUTPUT_TOPICS, Topic
from itemfold.wire.jsontext import encode, encode_lines
from itemfold.wire.printing import printable
from itemfold.wire.records import Record

REJECTIONS_SHOWN = 10
WRITE_BUFFER_BYTES = 64 * 1024
TRIM_BYTES = 2 * 1024 * 1024
"""How much input to fold between trims of the session cache. A trim visits every session used since the last."""


@click.command()
@input_options
@setting(
    "--out",
    type=DIRECTORY,
    required=True,
    help="The folder for items.jsonl and the other outputs, which are overwritten.",
)
@setting(
    "--session", help="The session for input that names none. By default, the file's name or a rollout's first thread."
)
@label_option("A label, such as tenant=acme, for every session. You can repeat it.")
@blobs_option
@click.option("--explain", is_flag=True, help="Print each record's verdict and the rule behind it.")
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
@fold_options
def fold(
    files: tuple[Path, ...],
    pairs: tuple[str, ...],
    threads_file: Path | None,
    out: Path,
    session: str | None,
    labels: dict[str, str],
    blobs: str | None,
    explain: bool,
    as_json: bool,
    settings: Settings,
    cache_rows: int,
) -> None:
    """Turn recordings or Codex rollouts into files of events, with no broker.

    FILES are recordings, rollouts, folders of them, or - for standard input. Sessions that do not fit in memory go to a
    temporary file, and none expires.

    Exits 1, after finishing, if a line or a file was rejected.
    """
    paths, sessions, report = expand(files), thread_sessions(pairs, threads_file), Report()
    folder = StoredFolder(settings, cache_rows=cache_rows, log_changes=False)
    # The state is large and has no cycles, so the collector would only walk it again and again.
    gc.set_threshold(100_000)
    with closing(folder), ExitStack() as stack:
        outputs = _open_outputs(out, paths, stack)
        stack.enter_context(showing("Folding", progress := ReadProgress(paths), wanted=not explain))
        limiter = SizeLimiter(settings.max_record_bytes, Blobs(blobs) if blobs else None)
        records = read_records(
            paths,
            session,
            limiter.read_limit,
            progress.open,
            sessions=sessions,
            labels=labels,
            report=report,
            chunks=True,
        )
        if blobs:
            records = by_reference(records, limiter)
        rejected = _fold_all(folder, records, outputs, explain=explain, explain_on_stderr=as_json)
    summary = summarise(folder.take_counts(), folder.gauges)
    summary |= {"unknown_lines": dict(report.unknown_lines), "bad_files": len(report.bad_files)}
    click.echo(encode(summary) if as_json else describe(summary))
    report_bad_files(report)
    for mixed in folder.take_mixed_sessions():
        click.echo(
            printable(f"The session '{mixed}' seems to hold unrelated conversations. Give each its own."), err=True
        )
    if rejected:
        click.echo(f"Rejected {rejected:,}: see {printable(str(out / 'dead-letters.jsonl'))}", err=True)
    if rejected or report.bad_files:
        sys.exit(1)


def _open_outputs(out: Path, inputs: list[Path], stack: ExitStack) -> dict[Topic, BinaryIO]:
    targets = {topic: out / f"{topic}.jsonl" for topic in OUTPUT_TOPICS}
    for target in filter(Path.exists, targets.values()):
        if any(path != STDIN and path.samefile(target) for path in inputs):
            raise ItemfoldError(f"{printable(str(target))} is both an input and an output. Choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    return {topic: stack.enter_context(path.open("wb", WRITE_BUFFER_BYTES)) for topic, path in targets.items()}


def _fold_all(
    folder: StoredFolder,
    records: Iterable[Record],
    outputs: dict[Topic, BinaryIO],
    *,
    explain: bool,
    explain_on_stderr: bool,
) -> int:
    rejected = untrimmed_bytes = 0
    for record in records:
        outcome = folder.fold(record)
        for topic, event in outcome.events:
            outputs[topic].write(encode_lines((event,)))
        if explain:
            click.echo(_explanation(record, outcome), err=explain_on_stderr)
        if outcome.verdict == "rejected":
            rejected += 1
            if rejected <= REJECTIONS_SHOWN and not explain:
                click.echo(_explanation(record, outcome), file=sys.stderr)
        del outcome  # Before the next record, which may be as large.
        untrimmed_bytes += len(record.value or b"")
        if untrimmed_bytes > TRIM_BYTES:
            folder.cache.trim()
            untrimmed_bytes = 0
    return rejected


def _explanation(record: Record, outcome: Outcome) -> str:
    return printable(f"{record.source}:{record.line}  {outcome.verdict:<8}  {outcome.method or '-'}: {outcome.rule}")
