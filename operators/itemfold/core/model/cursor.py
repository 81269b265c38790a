"""One pass through a timeline's history: which items it holds, and the search among the rest."""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Sequence

from itemfold.core.model.open_work import ReplayPosition
from itemfold.core.model.pages import Pages
from itemfold.core.model.rows import ItemRow
from itemfold.core.model.timeline import KeyOf, Timeline

_WORD_BITS = 60
_RUN_WORTH_REMEMBERING = 8


class Cursor:
    """A thread's progress, or that of a single snapshot or replacement, which has no thread."""

    __slots__ = ("_bits", "_edits", "_held_runs", "_place", "calls", "is_snapshot", "thread", "timeline")

    def __init__(
        self,
        timeline: Timeline,
        place: ReplayPosition | None = None,
        bits: Pages[int] | None = None,
        thread: int | None = None,
        is_snapshot: bool = False,
    ) -> None:
        self.timeline = timeline
        self._place = place or ReplayPosition()
        self.calls = self._place.calls
        """Those that it has passed, and whose outputs it has not."""
        self._bits = bits or Pages()
        """One bit for each row of the index."""
        self.thread = thread
        self.is_snapshot = is_snapshot
        self._held_runs: dict[Hashable, int] = {}
        self._edits = timeline.edits

    @property
    def last_match(self) -> int:
        return self._place.last_match

    @property
    def last_live(self) -> int:
        return self._place.last_live

    @property
    def after_new(self) -> bool:
        """Whether the latest copy was a new item."""
        return self._place.after_new

    @property
    def has_replayed(self) -> bool:
        return bool(self._bits.values)

    def holds(self, entry: ItemRow) -> bool:
        if entry.thread == self.thread and entry.thread is not None:
            return True
        word, bit = divmod(entry.row, _WORD_BITS)
        words = self._bits.values
        return word < len(words) and words[word] >> bit & 1 == 1

    def hold(self, entry: ItemRow) -> None:
        word, bit = divmod(entry.row, _WORD_BITS)
        bits = self._bits
        while len(bits.values) <= word:
            bits.append(0)
        bits.put(word, bits.values[word] | 1 << bit)

    def let_go(self, entry: ItemRow) -> None:
        word, bit = divmod(entry.row, _WORD_BITS)
        if word < len(self._bits.values):
            self._bits.put(word, self._bits.values[word] & ~(1 << bit))
        self._held_runs.clear()

    def match(self, entry: ItemRow) -> None:
        assert entry.position is not None
        self.hold(entry)
        self._place.last_match, self._place.after_new = entry.position, False

    def pass_new(self) -> None:
        self._place.after_new = True

    def pass_known(self) -> None:
        self._place.after_new = False

    def pass_live(self, position: int) -> None:
        """Note that the thread has seen everything up to this position."""
        self._place.last_match = self._place.last_live = position

    def skip_to(self, position: int) -> None:
        self._place.last_match, self._place.after_new = max(self.last_match, position), False

    def back_to(self, position: int) -> None:
        self._place.last_match, self._place.after_new = min(self.last_match, position), False

    def stay_within(self, length: int) -> None:
        place = self._place
        place.last_match, place.last_live = min(place.last_match, length - 1), min(place.last_live, length - 1)

    def count_replay_as_live(self) -> None:
        """Count what was replayed as seen.

        If the thread is resumed, it still has all that was injected: the same words again are a new item.
        """
        place = self._place
        place.last_live = len(self.timeline.entries) - 1 if place.after_new else max(place.last_live, place.last_match)

    def start_over(self) -> None:
        for word in range(len(self._bits.values)):
            self._bits.put(word, 0)
        self._held_runs.clear()
        self.pass_live(-1)
        self.pass_known()

    def is_next(self, entry: ItemRow) -> bool:
        return entry.position == self._place.last_match + 1 and not self._place.after_new

    def find(self, key_of: KeyOf, key: Hashable, *, anywhere: bool) -> ItemRow | None:
        """Return the first entry with this key that is not held: after the last match, or failing that `anywhere`."""
        entries, last_match = self.timeline.entries, self._place.last_match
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

    def _first_not_held(self, key_of: KeyOf, positions: Sequence[int], start: int) -> ItemRow | None:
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
