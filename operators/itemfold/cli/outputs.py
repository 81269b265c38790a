"""Reads events without a broker: those that `fold` wrote, or those of recordings and rollouts, folded on the way."""

import gc
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import cast

import click

from itemfold.cache.scope import NotFound
from itemfold.capture.files import expand, read_records
from itemfold.capture.lines import read_lines
from itemfold.capture.rollouts.files import is_rollout_name
from itemfold.capture.rollouts.reader import Report
from itemfold.cli.gaps import GapLocator, located
from itemfold.cli.inputs import is_output, report_bad_files
from itemfold.cli.ordering import Order
from itemfold.cli.progress import ReadProgress, showing
from itemfold.core.settings import Settings
from itemfold.errors import ItemfoldError
from itemfold.state.stored_folder import StoredFolder
from itemfold.wire.decoding import CachedTopic, Unreadable, decode_event
from itemfold.wire.events import SessionEvent
from itemfold.wire.printing import printable

MAX_EVENT_BYTES = 1024**3
RECORDS_BETWEEN_TRIMS = 1000
Events = Iterator[tuple[CachedTopic, SessionEvent]]


class EventFiles:
    """Reads the events of some topics from a command's paths."""

    def __init__(self, outputs: Iterable[Path], inputs: Iterable[Path], topics: Sequence[CachedTopic]) -> None:
        named = ((topic, folder / f"{topic}.jsonl") for folder in outputs for topic in topics)
        self._outputs = [(topic, path) for topic, path in named if topic != "activity" or path.exists()]
        self.inputs, self._topics = expand(inputs), topics
        self.progress = ReadProgress([*(path for _, path in self._outputs), *self.inputs])
        self._report, self._rejected = Report(), 0

    @classmethod
    def at(cls, paths: Sequence[Path], topics: Sequence[CachedTopic]) -> "EventFiles":
        return cls(filter(is_output, paths), (path for path in paths if not is_output(path)), topics)

    @property
    def are_rollouts(self) -> bool:
        return not self._outputs and all(is_rollout_name(path.name) for path in self.inputs)

    @property
    def faults(self) -> list[str]:
        """A message for each file that could not be read so far."""
        return [printable(fault) for fault in self._report.bad_files]

    def read(self, order: Order | None = None) -> Events:
        """Yield the events with a progress bar, and then say what could not be read."""
        with showing("Reading", self.progress):
            yield from self.events(order)
        self.report_faults()

    def events(self, order: Order | None = None) -> Events:
        yield from self.stored_events()
        yield from self.fold(order(self.inputs) if order else [self.inputs])

    def stored_events(self) -> Events:
        """Yield the events that `fold` wrote."""
        for topic, path in self._outputs:
            locator = GapLocator(path.with_name("dead-letters.jsonl"))
            with self.progress.open(path) as file:
                for number, line, _ in read_lines(file, MAX_EVENT_BYTES):
                    try:
                        yield topic, locator.locate(decode_event(topic, line))
                    except Unreadable as error:
                        fault = f"{path}:{number} is not an event of `{topic}`: {error}. Run `itemfold fold` again"
                        raise ItemfoldError(printable(fault)) from None

    def fold(self, groups: Iterable[list[Path]]) -> Events:
        """Fold these inputs, one group after another."""
        gc.set_threshold(100_000)  # The state is large and has no cycles.
        read, topics = partial(read_records, opener=self.progress.open, report=self._report), self._topics
        with closing(StoredFolder(Settings(deltas="activity" in topics), log_changes=False)) as folder:
            for count, record in enumerate(chain.from_iterable(map(read, groups)), 1):
                outcome = folder.fold(record)
                self._rejected += outcome.verdict == "rejected"
                events = located(outcome.events) if outcome.verdict == "rejected" else outcome.events
                yield from cast(Events, [pair for pair in events if pair[0] in topics])
                if count % RECORDS_BETWEEN_TRIMS == 0:
                    folder.cache.trim()

    def report_faults(self) -> bool:
        """Say what could not be read, and return whether there was any such thing."""
        report_bad_files(self._report)
        if self._rejected:
            click.echo(f"Lines that could not be read: {self._rejected:,}. `itemfold fold` names them", err=True)
        return bool(self._report.bad_files or self._rejected)


@contextmanager
def explaining_not_found(where: Path, session: str, timeline: str = "") -> Iterator[None]:
    try:
        yield
    except NotFound as unknown:
        if unknown.what == "timeline":
            fault = f"{where} has no timeline '{timeline}' in session '{session}'. `itemfold transcript` lists them"
        else:
            fault = f"{where} has no session '{session}'. `itemfold sessions` lists those that it has"
        raise ItemfoldError(printable(fault)) from None
    except UnicodeEncodeError:
        raise click.UsageError("--session and --timeline take UTF-8 text") from None
