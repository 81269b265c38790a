"""Carries out the erasures that were among missed records.

The operator remembers each erasure as a tombstone on its compacted state topic. After a gap in `items`, the sessions
that are in doubt are withheld until they have been compared with those tombstones.
"""

import asyncio
from collections import defaultdict

from itemfold.cache.archive.archive import Archive
from itemfold.cache.archive.objects import Gap
from itemfold.cache.scope import conversation_of, labels_of, sessions_asking_for
from itemfold.core.delivery.tombstones import Tombstone, digest_of
from itemfold.errors import ItemfoldError
from itemfold.kafka.client.failures import KafkaError
from itemfold.kafka.connection import Connection
from itemfold.kafka.scanning import scan
from itemfold.observe.logs import log
from itemfold.state.format import ERASURE_PREFIX, CorruptState, decode_erasure
from itemfold.wire.session_ids import diverted_id, requested_id

RETRY_SECONDS = 30
_TICK_SECONDS = 0.5
_PREFIX_LENGTH = len(ERASURE_PREFIX + digest_of(""))

Tombstones = dict[bytes, dict[bytes, Tombstone]]
"""By the digest of their session's id, and then by their key on the state topic."""


class MissedErasures:
    def __init__(self, connection: Connection, archive: Archive) -> None:
        self._connection, self._archive, self._database = connection, archive, archive.local.database
        self._noted: set[Gap] = set()
        self.suspects: frozenset[str] = frozenset()
        """The requested ids under which something may have been erased."""
        self.is_checking = False

    def note_gaps(self) -> None:
        """Suspect every session that is in doubt, if `items` has a gap that is new to this process."""
        gaps = {gap for gap in self._archive.gaps if gap.start.topic == "items"}
        if not gaps <= self._noted:
            doubted = self._database.execute("SELECT session FROM epochs WHERE in_doubt")
            self.suspects = frozenset(requested_id(session) for (session,) in doubted)
            self._noted, self.is_checking = gaps, bool(self.suspects)

    async def keep_checking(self) -> None:
        retry_at, now = float("inf"), asyncio.get_running_loop().time
        while True:
            if self.is_checking or (self.suspects and now() > retry_at):
                retry_at = float("inf") if await self._check() else now() + RETRY_SECONDS
            elif not self._archive.gaps:  # Another replica had read the records, or their loss has been accepted.
                self.suspects = frozenset()
            await asyncio.sleep(_TICK_SECONDS)

    async def _check(self) -> bool:
        """Erase what the operator has erased, and clear the other suspects. Return whether that could be done."""
        suspects, cause = self.suspects, None
        try:
            tombstones = await self._read_tombstones()
            left = {each for each in suspects if digest_of(each) in tombstones}
        except (ItemfoldError, KafkaError, OSError, CorruptState) as error:
            left, cause = set(suspects), f"{error!r}: allow this user to read {self._connection.topic('state')}"
        for requested in () if cause else list(left):
            try:
                if await self._settle(requested, tombstones):
                    left.remove(requested)
            except OSError as error:
                cause = f"cannot use the archive: {error}"
        if self.suspects is suspects:  # Otherwise, there has been another gap meanwhile.
            self.suspects, self.is_checking = frozenset(left), False
        if left:
            log.warning(
                "withholding sessions that missed records may have erased. --forget-gaps serves them",
                sessions=sorted(left)[:20],
                cause=cause or "the erasure was by labels that they may have gained: erase them by their ids",
            )
        return cause is None

    async def _read_tombstones(self) -> Tombstones:
        found: Tombstones = defaultdict(dict)
        async for _, record in scan(self._connection, "state"):
            if (key := record.key) and key.startswith(ERASURE_PREFIX):
                own = found[key[len(ERASURE_PREFIX) : _PREFIX_LENGTH]]
                if record.value is None:
                    own.pop(key, None)
                else:
                    own[key] = decode_erasure(key, record.value)[1]
        return found

    async def _settle(self, requested: str, tombstones: Tombstones) -> bool:
        """Remove what was erased under an id, and return whether all the rest is certain not to have been."""
        is_certain, query = True, "SELECT id FROM epochs WHERE session = ? AND in_doubt"
        async with self._archive.using(session=requested):
            for session in sessions_asking_for(self._database, requested):
                for (row,) in self._database.execute(query, (session,)).fetchall():
                    epochs = [each for each in conversation_of(self._database, row) if each.session == session]
                    answers = [_was_erased(session, labels_of(self._database, each.id), tombstones) for each in epochs]
                    if any(answers):
                        with self._database:
                            self._archive.local.remove(epochs, "erased")
                    elif None in answers:
                        is_certain = False
        return is_certain


def _was_erased(session: str, labels: dict[str, str], tombstones: Tombstones) -> bool | None:
    """Return whether an epoch was erased, or None if that depends on labels which it may have gained in the gap."""
    own = list(tombstones[digest_of(session)].values())
    if tombstones[digest_of(diverted_id(session, labels))]:  # That leaves one here too, which is not about this epoch.
        own = [each for each in own if each.labels or each.is_for_all]
    if any(each.is_for_all or each.refuses(session, labels, is_open=True) for each in own):
        return True
    may_match = (Tombstone(each.labels).refuses(session, labels, is_open=False) for each in own if each.labels)
    return None if any(may_match) else False
