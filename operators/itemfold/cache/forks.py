"""Tracks what a fork inherits, and copies it only when the parent is about to change it."""

import sqlite3
from typing import NamedTuple

FROM_THE_START = -(2**62)


class Segment(NamedTuple):
    """The part of a timeline below a position, and the shift from its positions to the fork's."""

    timeline: int
    below: int
    shift: int


class Forks:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._execute = database.execute

    def segments(self, timeline: int) -> list[Segment]:
        """Return the segments that make up a timeline's history, oldest first."""
        found = [Segment(timeline, 2**62, 0)]
        query = "SELECT parent, below, cut FROM forks WHERE timeline = ?"
        while link := self._execute(query, (found[-1].timeline,)).fetchone():
            found.append(Segment(link[0], link[1], found[-1].shift - link[2]))
        return found[::-1]

    def add(self, fork: int, parent: int, cut: int) -> bool:
        """Record a fork, and return whether the parent has all that the fork begins with."""
        (last,) = self._execute("SELECT max(position) FROM places WHERE timeline = ?", (parent,)).fetchone()
        length = 0 if last is None else max(last + 1, 0)
        self._execute("INSERT INTO forks VALUES (?, ?, ?, ?)", (fork, parent, cut, min(cut, length)))
        return length >= cut

    def before_change(self, parent: int, position: int) -> None:
        query = "SELECT timeline, cut, below FROM forks WHERE parent = ? AND below > ?"
        for fork, cut, below in self._execute(query, (parent, position)).fetchall():
            self._copy(fork, Segment(parent, below, -cut), position)
            self._execute("UPDATE forks SET below = ? WHERE timeline = ?", (position, fork))

    def before_replacement(self, parent: int) -> None:
        """Copy all that the parent's forks inherit, because the parent is about to lose what it inherited as well."""
        for (fork,) in self._execute("SELECT timeline FROM forks WHERE parent = ?", (parent,)).fetchall():
            for segment in self.segments(fork)[:-1]:
                self._copy(fork, segment, FROM_THE_START)
        self._execute("DELETE FROM forks WHERE ? IN (parent, timeline)", (parent,))

    def _copy(self, fork: int, segment: Segment, start: int) -> None:
        self._execute(
            "INSERT INTO places SELECT ?, position + ?, item FROM places"
            " WHERE timeline = ? AND position >= ? AND position < ?",
            (fork, segment.shift, segment.timeline, start, segment.below),
        )
