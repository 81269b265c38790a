"""Adds a file and a line number to each gap that a rejected line caused, by way of that line's dead letter."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from msgspec.json import decode
from msgspec.structs import asdict

from itemfold.cache.session_summary import LocatedGap
from itemfold.core.dead_letters import changes_history
from itemfold.wire.events import DeadLetter, Event, SessionEvent, Source, TimelineIncomplete, Topic


def located(events: Sequence[tuple[Topic, Event]]) -> Sequence[tuple[Topic, Event]]:
    """Locate the gaps among the events of one rejected record."""
    source = next((event.source for _, event in events if isinstance(event, DeadLetter)), Source())
    return [(topic, _at(event, source) if _is_damage(event) else event) for topic, event in events]


class GapLocator:
    """Locates the gaps in the output of `fold`. A session's dead letters come in the same order as its gaps."""

    def __init__(self, dead_letters: Path) -> None:
        self._path, self._seen = dead_letters, Counter[object]()

    def locate(self, event: SessionEvent) -> SessionEvent:
        if not (isinstance(event, TimelineIncomplete) and _is_damage(event)):
            return event
        sources, index = self._sources[event.session, event.time_ms], self._seen[event.session, event.time_ms]
        self._seen[event.session, event.time_ms] += 1
        return _at(event, sources[index]) if index < len(sources) else event

    @cached_property
    def _sources(self) -> dict[tuple[str | None, int | None], list[Source]]:
        sources = defaultdict(list)
        with suppress(OSError, ValueError), self._path.open("rb") as lines:
            for line in lines:
                with suppress(ValueError):
                    if changes_history((letter := decode(line, type=DeadLetter)).original):
                        sources[letter.session, letter.time_ms].append(letter.source)
        return sources


def _is_damage(event: Event) -> bool:
    return isinstance(event, TimelineIncomplete) and event.reason == "dead_letter"


def _at(gap: Event, source: Source) -> LocatedGap:
    return LocatedGap(**asdict(gap), source=source)
