"""Cutting threads' logs into the chunks from which they can be restored."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.json import decode, encode

from itemfold.capture.lines import FileRewritten
from itemfold.capture.rollouts.files import Rollout
from itemfold.capture.rollouts.logs import BrokenLog, FindBase, LogReader
from itemfold.wire.chunks import START, key_of, pack, texts_in
from itemfold.wire.codex import context, methods
from itemfold.wire.codex.log import LogLine
from itemfold.wire.codex.rollouts import UNREADABLE

log = logging.getLogger("itemfold")

CHUNK_BYTES = 256 * 1024


class Chunk(NamedTuple):
    value: bytes
    last: LogLine


class _Items(Struct):
    """The params of a raw item or of a compaction, or the payload of a compaction's line."""

    item: Any = None
    items: list[dict[str, Any]] | None = None
    replacement_history: list[dict[str, Any]] | None = None

    def keys(self) -> Iterator[str]:
        """Yield the keys of the texts that events will have. Those leave out the context in a compaction's result."""
        replacement = self.items or self.replacement_history or ()
        kept = (each for each in replacement if each.get("type") == "compaction" or context.is_prompt(each))
        return (key_of(text) for item in (self.item, *kept) for text in texts_in(item))


class _WithItems(Struct):
    params: _Items


class SessionContent:
    """What one session is known to have: its items' texts, and the digests at which chunks have ended."""

    def __init__(self) -> None:
        self.texts: set[str] = set()
        self.digests: set[str] = set()

    def note(self, method: str | None, value: bytes) -> None:
        """Note a message that the session has been sent. Lines can refer to the texts of its items from now on."""
        if method in (methods.RAW_ITEM, methods.COMPACTED):
            with suppress(*UNREADABLE):
                self.texts.update(decode(value, type=_WithItems).params.keys())

    def lacks_item_of(self, line: LogLine) -> bool:
        kind, payload = line.line.type, line.line.payload
        with suppress(*UNREADABLE):
            if kind in ("response_item", "compacted"):
                items = decode(payload, type=_Items) if kind == "compacted" else _Items(decode(payload))
                return not self.texts.issuperset(items.keys())
        return False


class FamilyChunker:
    """Gives the chunks of a family's logs, for a reader that has given all of their items first."""

    def __init__(self) -> None:
        self.content, self._chunkers = SessionContent(), dict[str, Chunker]()

    def chunks(
        self, rollouts: list[Rollout], sent: Mapping[str, str], *, finish: bool
    ) -> Iterator[tuple[Rollout, Chunk]]:
        """Yield the new chunks of these rollouts, which are oldest first. `sent` says how far each log was sent."""

        def find_base(later: Rollout) -> Rollout | None:
            return next((each for each in rollouts if each.is_base_of(later)), None)

        for thread, last in {each.header.id: each for each in rollouts}.items():
            if last.header.is_helper or last.is_bare or last.stream:
                continue
            if (chunker := self._chunkers.get(thread)) is None or chunker.rollout.key != last.key:
                chunker = self._chunkers[thread] = Chunker(last, find_base, self.content)
                if thread in sent:
                    chunker.skip_through(sent[thread])
            chunker.rollout.path = last.path
            yield from ((last, chunk) for chunk in chunker.chunks(everything=finish))


class Chunker:
    """Cuts a thread's log into chunks. Each turn's end also ends a chunk, so that forks can share chunks."""

    def __init__(self, rollout: Rollout, find_base: FindBase, content: SessionContent) -> None:
        self.rollout, self._find_base, self._content = rollout, find_base, content
        self._reader = LogReader(rollout, find_base)
        self._unsent: deque[LogLine] = deque()
        self.sent = START
        """The digest at the end of its last chunk."""
        self._is_broken = False

    def turn_ends(self) -> list[LogLine]:
        """Read the whole log, and return the line that ends each turn that is still unsent."""
        self._unsent += self._read()
        return [line for line in self._unsent if line.ends_turn]

    def skip_through(self, digest: str) -> None:
        """Leave out the log up to this digest, if it leads there."""
        self._unsent += self._read()
        if any(line.digest == digest for line in self._unsent):
            while self.sent != digest:
                self._note_sent(line := self._unsent.popleft(), is_end=line.ends_turn or line.digest == digest)

    def has_ended(self, turn: str) -> bool:
        """Read on, and return whether the file has this turn's end, or is not going to."""
        ends = self.turn_ends()
        return self._is_broken or not self._unsent or self._unsent[-1].turn != turn or any(e.turn == turn for e in ends)

    def chunks(self, *, everything: bool = False, running: str | None = None) -> Iterator[Chunk]:
        """Yield what is new. Without `everything`, a line waits for its item, and the `running` turn keeps its end."""
        for line in self._read():
            self._unsent.append(line)
            if line.ends_turn and everything:
                yield from self._cut(len(self._unsent))
        yield from self._cut(len(self._unsent) if everything else self._count_ready(running))

    def _read(self) -> Iterator[LogLine]:
        try:
            yield from () if self._is_broken else self._reader.read()
        except (FileRewritten, FileNotFoundError):
            self._reader, self.sent = LogReader(self.rollout, self._find_base), START
            self._unsent.clear()
        except (OSError, BrokenLog) as error:
            self._is_broken = True
            log.info("the thread %r can be restored only from its history: %s", self.rollout.header.id, error)

    def _count_ready(self, running: str | None) -> int:
        ends = (count for count, line in enumerate(self._unsent, 1) if line.ends_turn and line.turn != running)
        ready, may_be_view = max([self._count_known(self._unsent), *ends]), False
        for count, line in enumerate(islice(self._unsent, ready, None), ready + 1):
            kind = line.line.type
            if line.ends_turn or self._content.lacks_item_of(line):
                break
            # A view comes just before the item that has its text.
            may_be_view = kind == "event_msg" or (may_be_view and kind != "response_item")
            ready = ready if may_be_view else count
        return ready

    def _count_known(self, lines: Iterable[LogLine]) -> int:
        return max((count for count, line in enumerate(lines, 1) if line.digest in self._content.digests), default=0)

    def _cut(self, count: int) -> Iterator[Chunk]:
        lines = [self._unsent.popleft() for _ in range(count)]
        known = self._count_known(lines)
        self.sent = lines[known - 1].digest if known else self.sent
        packed, size, in_chunk = [], 0, set[str]()
        for line in lines[known:]:
            packed.append(pack(line.text, self._content.texts, in_chunk))
            size += sum(map(len, packed[-1]))
            if line.ends_turn or size >= CHUNK_BYTES or line is lines[-1]:
                chain = {"after": self.sent, "digest": line.digest, "turnId": line.turn, "endsTurn": line.ends_turn}
                params = {"threadId": self.rollout.header.id, **chain, "lines": packed}
                time_ms = max(round(line.line.timestamp.timestamp() * 1000), 0)
                self._note_sent(line, is_end=True)
                yield Chunk(encode({"method": methods.CHUNK, "params": params, "emittedAtMs": time_ms}), line)
                packed, size, in_chunk = [], 0, set()

    def _note_sent(self, line: LogLine, *, is_end: bool) -> None:
        if is_end:
            self.sent = line.digest
            self._content.digests.add(line.digest)
