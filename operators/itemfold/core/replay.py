"""One pass through a timeline's history: which items it holds, and the search among the rest."""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Sequence

from itemfold.core.pages import Pages
from itemfold.core.progress import Place
from itemfold.core.rows import Entry
from itemfold.core.timeline import KeyOf, Timeline

_WORD_BITS = 60
_RUN_WORTH_REMEMBERING = 8


class Replay:
    """A thread's progress, or that of a single snapshot or replacement, which has no thread."""

    __slots__ = ("_edits", "_held_runs", "bits", "is_snapshot", "place", "thread", "timeline")

    def __init__(
        self, timeline: Timeline, place: Place, bits: Pages[int], thread: int | None = None, is_snapshot: bool = False
    ) -> None:
        self.timeline = timeline
        self.place = place
        self.bits = bits
        """One bit for each row of the index."""
        self.thread = thread
        self.is_snapshot = is_snapshot
        self._held_runs: dict[Hashable, int] = {}
        self._edits = timeline.edits

    def holds(self, entry: Entry) -> bool:
        if entry.thread == self.thread and entry.thread is not None:
            return True
        word, bit = divmod(entry.row, _WORD_BITS)
        words = self.bits.values
        return word < len(words) and words[word] >> bit & 1 == 1

    def hold(self, entry: Entry) -> None:
        word, bit = divmod(entry.row, _WORD_BITS)
        bits = self.bits
        while len(bits.values) <= word:
            bits.append(0)
        bits.values[word] |= 1 << bit
        bits.touch(word)

    def let_go(self, entry: Entry) -> None:
        word, bit = divmod(entry.row, _WORD_BITS)
        if word < len(self.bits.values):
            self.bits.values[word] &= ~(1 << bit)
            self.bits.touch(word)
        self._held_runs.clear()

    def start_over(self) -> None:
        for word in range(len(self.bits.values)):
            self.bits.values[word] = 0
            self.bits.touch(word)
        self._held_runs.clear()
        self.place.last_match = self.place.last_live = -1
        self.place.after_new = False

    def match(self, entry: Entry) -> None:
        assert entry.position is not None
        self.hold(entry)
        self.place.last_match = entry.position
        self.place.after_new = False

    def is_next(self, entry: Entry) -> bool:
        return entry.position == self.place.last_match + 1 and not self.place.after_new

    def find(self, key_of: KeyOf, key: Hashable, *, anywhere: bool) -> Entry | None:
        """The first entry with this key that is not held: after the last match, or failing that `anywhere`."""
        entries, last_match = self.timeline.entries, self.place.last_match
        if last_match + 1 < len(entries):
            following = entries[last_match + 1]
            if key_of(following) == key and not self.holds(following):
                return following
        positions = self.timeline.positions(key_of, key)
        if not positions:
            return None
        found = self._first_not_held(key_of, positions, bisect_right(positions, last_match))
        if found is None and anywhere:
            found = self._first_not_held(key_of, positions, 0)
        return found

    def _first_not_held(self, key_of: KeyOf, positions: Sequence[int], start: int) -> Entry | None:
        # Long runs of held entries are remembered and jumped. Otherwise a session in which every call is
        # call_0 would take quadratic time.
        if self._edits != self.timeline.edits:
            self._edits = self.timeline.edits
            self._held_runs.clear()
        entries, index = self.timeline.entries, start
        while index < len(positions) and self.holds(entries[positions[index]]):
            position = positions[index]
            index = bisect_left(positions, self._held_runs.get((key_of, position), position + 1), index)
        if index - start > _RUN_WORTH_REMEMBERING:
            self._held_runs[key_of, positions[start]] = positions[index - 1] + 1
        return entries[positions[index]] if index < len(positions) else None
