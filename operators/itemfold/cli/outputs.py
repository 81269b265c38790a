"""Reads events without a broker: those that `fold` wrote, or those of recordings and rollouts, folded on the way."""

import gc
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain, filterfalse
from pathlib import Path
from typing import cast

import click

from itemfold.cache.scope import NotFound
from itemfold.capture.files import expand, read_records
from itemfold.capture.lines import read_lines
from itemfold.capture.rollouts.families import Report
from itemfold.capture.rollouts.files import is_rollout_name
from itemfold.cli.inputs import report_bad_files
from itemfold.cli.ordering import Order
from itemfold.cli.progress import ReadProgress, showing
from itemfold.core.settings import Settings
from itemfold.errors import ItemfoldError
from itemfold.state.stored_folder import StoredFolder
from itemfold.wire.codex import methods
from itemfold.wire.decoding import CachedTopic, Unreadable, decode_event
from itemfold.wire.events import SessionEvent
from itemfold.wire.positions import BACKFILL_CONNECTION
from itemfold.wire.printing import printable
from itemfold.wire.records import Record

MAX_EVENT_BYTES = 1024**3
RECORDS_BETWEEN_TRIMS = 1000
Events = Iterator[tuple[CachedTopic, SessionEvent]]
_ITEM_STARTS = tuple(
    b'{"method":"%b"' % method.encode()
    for method in (methods.RAW_ITEM, methods.ITEM_STARTED, methods.ITEM_COMPLETED, methods.COMPACTED)
)


def is_output(path: Path) -> bool:
    return (path / "items.jsonl").is_file()


class EventFiles:
    """The events of these topics in a command's paths. What cannot be read is noted in `report`."""

    def __init__(self, outputs: Iterable[Path], inputs: Iterable[Path], topics: Sequence[CachedTopic]) -> None:
        named = ((topic, folder / f"{topic}.jsonl") for folder in outputs for topic in topics)
        self._outputs = [(topic, path) for topic, path in named if topic != "activity" or path.exists()]
        self._inputs, self._topics = expand(inputs), topics
        self.progress, self.report = ReadProgress([*(path for _, path in self._outputs), *self._inputs]), Report()

    @classmethod
    def at(cls, paths: Sequence[Path], topics: Sequence[CachedTopic]) -> "EventFiles":
        return cls(filter(is_output, paths), (path for path in paths if not is_output(path)), topics)

    @property
    def are_rollouts(self) -> bool:
        return not self._outputs and all(is_rollout_name(path.name) for path in self._inputs)

    def read(self, *, items: bool = True, order: Order | None = None) -> Events:
        """Yield the events with a progress bar, and then say what could not be read."""
        with showing("Reading", self.progress):
            yield from self.events(items=items, order=order)
        report_bad_files(self.report)

    def events(self, *, items: bool = True, order: Order | None = None) -> Events:
        """Yield the events. Without `items`, rollouts give only their threads, turns and responses."""
        for topic, path in self._outputs:
            yield from self._read_output(topic, path)
        gc.set_threshold(100_000)  # The state is large and has no cycles.
        read = partial(read_records, opener=self.progress.open, report=self.report)
        records = chain.from_iterable(map(read, order(self._inputs) if order else [self._inputs]))
        topics, rejected = self._topics, 0
        with closing(StoredFolder(Settings(deltas="activity" in topics), log_changes=False)) as folder:
            for count, record in enumerate(records if items else filterfalse(_is_rollout_item, records), 1):
                outcome = folder.fold(record)
                rejected += outcome.verdict == "rejected"
                yield from cast(Events, [pair for pair in outcome.events if pair[0] in topics])
                if count % RECORDS_BETWEEN_TRIMS == 0:
                    folder.cache.trim()
        if rejected:
            self.report.bad_files.append(f"Lines that could not be read: {rejected:,}. `itemfold fold` names them")

    def _read_output(self, topic: CachedTopic, path: Path) -> Events:
        with self.progress.open(path) as file:
            for number, line, _ in read_lines(file, MAX_EVENT_BYTES):
                try:
                    yield topic, decode_event(topic, line)
                except Unreadable as error:
                    raise ItemfoldError(printable(f"{path}:{number} is not an event of `{topic}`: {error}")) from None


def _is_rollout_item(record: Record) -> bool:
    is_backfill = (record.connection or "").startswith(BACKFILL_CONNECTION) and record.sequence is None
    return is_backfill and (record.value or b"").startswith(_ITEM_STARTS)


@contextmanager
def explaining_not_found(where: Path, session: str, timeline: str = "") -> Iterator[None]:
    try:
        yield
    except NotFound as unknown:
        wanted = f"timeline '{timeline}' in" if unknown.what == "timeline" else "open"
        raise ItemfoldError(printable(f"{where} has no {wanted} session '{session}'")) from None
    except UnicodeEncodeError:
        raise click.UsageError("--session and --timeline take UTF-8 text") from None
