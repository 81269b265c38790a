"""Events without a broker: those that `fold` wrote, or those of recordings and rollouts, folded on the way."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import cast

import click

from itemfold.cache.scope import NotFound
from itemfold.capture.files import expand, read_records
from itemfold.capture.lines import read_lines
from itemfold.capture.rollouts.families import Report
from itemfold.cli.inputs import report_bad_files
from itemfold.core.settings import Settings
from itemfold.errors import ItemfoldError
from itemfold.state.stored_folder import StoredFolder
from itemfold.wire.decoding import CachedTopic, Unreadable, decode_event
from itemfold.wire.events import SessionEvent
from itemfold.wire.printing import printable

MAX_EVENT_BYTES = 1024**3
Events = Iterator[tuple[CachedTopic, SessionEvent]]


def is_output(path: Path) -> bool:
    return (path / "items.jsonl").is_file()


def read_output(directory: Path, topics: Iterable[CachedTopic]) -> Events:
    for topic in topics:
        path = directory / f"{topic}.jsonl"
        if topic == "activity" and not path.exists():
            continue
        with path.open("rb") as file:
            for number, line, _ in read_lines(file, MAX_EVENT_BYTES):
                try:
                    yield topic, decode_event(topic, line)
                except Unreadable as error:
                    raise ItemfoldError(printable(f"{path}:{number} is not an event of `{topic}`: {error}")) from None


def read_or_fold(paths: Sequence[Path], topics: Sequence[CachedTopic], report: Report | None = None) -> Events:
    """What cannot be read is said on standard error, and added to the report."""
    for path in filter(is_output, paths):
        yield from read_output(path, topics)
    report, rejected = report or Report(), 0
    records = read_records(expand(path for path in paths if not is_output(path)), report=report)
    with closing(StoredFolder(Settings(deltas="activity" in topics), log_changes=False)) as folder:
        for record in records:
            outcome = folder.fold(record)
            rejected += outcome.verdict == "rejected"
            yield from cast(Events, (pair for pair in outcome.events if pair[0] in topics))
            if record.offset % 1000 == 0:
                folder.cache.trim()
    if rejected:
        report.bad_files.append(f"Lines that could not be read: {rejected:,}. `itemfold fold` names them")
    report_bad_files(report)


@contextmanager
def explaining_not_found(where: Path, session: str, timeline: str = "") -> Iterator[None]:
    try:
        yield
    except NotFound as unknown:
        wanted = f"timeline '{timeline}' in" if unknown.what == "timeline" else "open"
        raise ItemfoldError(printable(f"{where} has no {wanted} session '{session}'")) from None
    except UnicodeEncodeError:
        raise click.UsageError("--session and --timeline take UTF-8 text") from None
