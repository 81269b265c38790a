"""Brings the local catalog up to the archive's latest manifest, whichever replica wrote it.

A cache that has read all that the manifest has *follows* it: its loaded sessions are at least as new, and stay. Any
other *rewinds*: it gives up what differs, and reads the topics again from the manifest's offsets. Each step can be
repeated, so a kill at any point is harmless.
"""

from collections.abc import AsyncIterator, Callable, Collection

from itemfold.cache.archive.journal import State
from itemfold.cache.archive.objects import Entry, Manifest
from itemfold.cache.archive.sessions import LocalSessions, wholeness
from itemfold.cache.scope import MISSED
from itemfold.cache.tombstones import tombstone_of
from itemfold.errors import ItemfoldError

Read = Callable[[list[str]], AsyncIterator[tuple[str, list[Entry]]]]


class MustRewind(Exception):
    """Raised when the archive has what this cache cannot get by reading on."""


class Follower:
    def __init__(self, local: LocalSessions, read: Read) -> None:
        self._local, self._read, self._database = local, read, local.database
        self._catalog, self._journal = local.catalog, local.journal
        self.topics: Collection[str] = ()
        """The topics that this cache reads."""

    def join(self, head: Manifest) -> None:
        """Pin every session, if the database is new to this archive, so that the archive gets those that it lacks."""
        base = self._journal.state.base
        if base.number and head.continues(base):
            return
        if self._catalog.where("is_cold LIMIT 1"):
            raise ItemfoldError(
                "this cache keeps its sessions in another archive, or in a later copy of this one."
                " Copy that archive here, or give the cache an empty --state-dir"
            )
        with self._database:
            self._database.execute("DELETE FROM archived")
            for session in self._local.rows.sessions():
                self._journal.mark(session, "pin")
            self._journal.state = State(gaps=base.gaps + self._journal.state.gaps, is_rewinding=bool(head.number))
            self._journal.save()

    def has_read(self, head: Manifest) -> bool:
        """Return whether this cache has passed every offset of a manifest."""
        mine = {(at.topic, at.partition): at for at in self._journal.offsets()}
        ends = [*mine.values(), *(gap.start for gap in self._journal.state.gaps)]
        reached = {(at.topic, at.partition, at.topic_id): at.offset for at in sorted(ends, key=lambda at: at.offset)}
        wanted = [at for at in head.offsets if at.topic in self.topics]
        return all(reached.get((at.topic, at.partition, at.topic_id), -1) >= at.offset for at in wanted)

    def fills_a_gap(self, head: Manifest) -> bool:
        """Return whether a manifest has got further than where this cache missed records."""
        theirs = {(at.topic, at.partition): at for at in head.offsets}
        starts = [gap.start for gap in self._journal.state.gaps if gap not in head.gaps]
        pairs = [(start, theirs.get((start.topic, start.partition), start)) for start in starts]
        return any(at.topic_id != start.topic_id or at.offset > start.offset for start, at in pairs)

    async def follow(self, head: Manifest, *, is_own: bool = False) -> None:
        """Take in a manifest that this cache has passed, or raise MustRewind."""
        state = self._journal.state
        is_anothers_first = not (is_own or state.base.number)
        if state.is_rewinding or is_anothers_first or self.fills_a_gap(head):
            raise MustRewind
        with self._database:
            if not is_own:
                self._pin_what_was_missed(head)
            state.gaps = [gap for gap in state.gaps if gap not in head.gaps]
            self._journal.save()

        def take(session: str, entry: Entry | None, segment: str) -> None:
            known = self._catalog.find(session)
            if known and entry and known.version == entry.version:
                self._catalog.move(session, segment)
            elif is_own:
                self._local.record(session, entry, segment, is_cold=bool(known and known.is_cold))
            else:
                self._take_from_another(head, session, entry, segment)

        await self._take_changes(head, take, ())
        with self._database:
            self._journal.settle(head)
            state.base = head
            self._journal.save()

    def _take_from_another(self, head: Manifest, session: str, entry: Entry | None, segment: str) -> None:
        known, marks = self._catalog.find(session), self._journal.marks(session)
        is_loaded = not known.is_cold if known else self._journal.is_unarchived(session)
        self._journal.settle(head, session)
        if "pin" in marks:
            differs = not self._has_better(session, entry)
        else:
            is_emptied = not ((entry and entry.objects) or self._journal.is_unarchived(session))
            differs = is_emptied or bool(entry and entry.origin != (known.origin if known else ""))
        if is_loaded and not differs:
            self._local.record(session, entry, segment, is_cold=False)
            return
        if is_loaded:
            if self._journal.has_events(session):
                raise MustRewind
            self._journal.forget(session)
        self._local.replace(session, entry, segment)

    async def rewind(self, head: Manifest) -> None:
        """Become a copy of a manifest, but for the pinned sessions that are better here. Store nothing meanwhile."""
        state = self._journal.state
        with self._database:
            self._pin_what_was_missed(head)
            state.is_rewinding = True
            self._journal.save()
        await self._unpin_the_erased(head)
        is_stale, pinned, changed = self.fills_a_gap(head), self._journal.pinned(), self._journal.unarchived()

        def take(session: str, entry: Entry | None, segment: str) -> None:
            known = self._catalog.find(session)
            if session in pinned and (not entry or (not is_stale and self._has_better(session, entry))):
                self._local.record(session, entry, segment, is_cold=False)
            elif known and entry and known.version == entry.version and session not in changed:
                self._catalog.move(session, segment)
            else:
                if session in changed:
                    self._journal.forget(session)
                self._local.replace(session, entry, segment)

        if changed or self._catalog.segments() or self._local.rows.sessions():
            await self._take_changes(head, take, changed)
        else:  # A new cache has nothing to compare.
            async for segment, entries in self._read(head.segments):
                with self._database:
                    self._local.rows.restore(self._local.rows.merge(entry.resident for entry in entries))
                    self._catalog.add(entries, segment, is_cold=True)
        with self._database:
            self._take_offsets(head)
            self._journal.state = State(base=head)
            self._journal.save()

    def _take_offsets(self, head: Manifest) -> None:
        """Go to the manifest's offsets, or stay before them while pinned sessions need the events between."""
        pinned, offsets = self._journal.pinned(), {(at.topic, at.partition): at for at in head.offsets}
        has_lost = False
        for mine in self._journal.offsets() if pinned else ():
            theirs = offsets.setdefault((mine.topic, mine.partition), mine)
            if theirs.topic_id != mine.topic_id:
                has_lost = True
            elif mine.offset < theirs.offset:
                offsets[mine.topic, mine.partition] = mine
        query = f"UPDATE epochs SET in_doubt = max(in_doubt, {MISSED}) WHERE closed IS NULL AND id = ?"
        for session in pinned if has_lost else ():
            self._database.executemany(query, self._local.rows.values("epochs", "id", session))
        self._database.execute("DELETE FROM offsets")
        rows = [(at.topic, at.partition, at.topic_id, at.offset) for at in offsets.values()]
        self._database.executemany("INSERT INTO offsets VALUES (?, ?, ?, ?)", rows)

    async def _take_changes(
        self, head: Manifest, take: Callable[[str, Entry | None, str], None], also: Collection[str]
    ) -> None:
        """Pass on each entry of the segments that are new, each session that has gone, and `also` these sessions."""
        again = {known.segment for session in also if (known := self._catalog.find(session))}
        read = set(self._journal.state.base.segments) - again
        unseen = set(also)
        async for segment, entries in self._read([name for name in head.segments if name not in read]):
            with self._database:
                for entry in entries:
                    take(entry.session, entry, segment)
                    unseen.discard(entry.session)
        with self._database:
            for segment in self._catalog.segments().difference(head.segments):
                unseen.update(self._catalog.where("segment = ?", segment))
            for session in unseen:
                take(session, None, "")

    def _pin_what_was_missed(self, head: Manifest) -> None:
        """Hold on to the sessions that changed here, if the manifest lacks records that this cache may have."""
        if not set(head.gaps) <= {*self._journal.state.base.gaps, *self._journal.state.gaps}:
            for session in self._journal.unarchived():
                if not self._catalog.find_cold(session):
                    self._journal.mark(session, "pin")

    async def _unpin_the_erased(self, head: Manifest) -> None:
        """Give up the pinned sessions whose erasure the archive knows of, and this cache does not."""
        pinned = {tombstone_of(session, "erased"): session for session in self._journal.pinned()}
        async for _, entries in self._read(head.segments if pinned else []):
            with self._database:
                for tombstone in pinned.keys() & {entry.session for entry in entries}:
                    if not self._local.rows.has(tombstone):
                        self._journal.forget(pinned[tombstone])
                        self._journal.mark(pinned[tombstone], "rows")

    def _has_better(self, session: str, entry: Entry | None) -> bool:
        tombstone = tombstone_of(session, "erased")
        has_erased = self._local.rows.has(tombstone) and not self._catalog.find(tombstone)
        return entry is None or has_erased or wholeness(self._local.rows, session) > entry.wholeness
