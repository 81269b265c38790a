"""The time that idle sessions expire by. It comes from the records, so a replay of them expires the same."""

from msgspec import Struct

WITNESSES = 3
"""How many records in a row must be ahead before time moves, to the earliest of them. One wild one moves nothing."""


class StreamTime(Struct, array_like=True, gc=False):
    now_ms: int = 0
    witnesses: int = 0
    earliest_ms: int = 0

    def advance(self, timestamp_ms: int) -> None:
        if timestamp_ms <= self.now_ms:
            self.witnesses = 0
            return
        if not self.witnesses or timestamp_ms < self.earliest_ms:
            self.earliest_ms = timestamp_ms
        self.witnesses += 1
        if self.witnesses == WITNESSES:
            self.now_ms, self.witnesses = self.earliest_ms, 0

    def last_seen(self, previous_ms: int, timestamp_ms: int) -> int:
        """Return when a session was last seen, given its new record.

        A timestamp long past, or none, makes it no older.
        """
        if timestamp_ms >= previous_ms:
            return timestamp_ms if timestamp_ms > self.now_ms else self.now_ms
        # Going back corrects a timestamp far in the future, but only to a time that other records bear out.
        return max(timestamp_ms, self.now_ms) if timestamp_ms >= self.now_ms > 0 else max(previous_ms, self.now_ms)
