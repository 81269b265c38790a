"""Orders the epochs of the sessions that asked for one id, and groups them into conversations."""

import sqlite3
from functools import cache

from itemfold.cache.scope import labels_of, sessions_asking_for
from itemfold.wire.conversations import EpochOwner, conversations
from itemfold.wire.events import SessionClosed
from itemfold.wire.jsontext import decode_object, encode
from itemfold.wire.session_ids import requested_id

_OF_SESSIONS = "FROM epochs WHERE session IN (SELECT value FROM json_each(?)) AND ordinal > 0"
_THREADS = "SELECT provider_id FROM identities WHERE epoch = ? AND kind = 'thread' AND provider_id NOT NULL"


class Epochs:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database, self._execute = database, database.execute

    def row_for(self, session: str, name: str) -> int:
        """Return an epoch's row, which is added if it is new."""
        row = self._execute("SELECT id FROM epochs WHERE session = ? AND name = ?", (session, name)).fetchone()
        insert = "INSERT INTO epochs (session, name, conversation) VALUES (?1, ?2, ?2 || ' ' || ?1)"
        epoch = row[0] if row else self._execute(insert, (session, name)).lastrowid
        assert epoch is not None
        return epoch

    def begin(self, epoch: int, session: str) -> None:
        """Put an epoch after the others, at its first event on `items`. The other topics may be read in any order."""
        (last,) = self._execute(f"SELECT max(ordinal) {_OF_SESSIONS}", (self._sessions(session),)).fetchone()
        self._execute("UPDATE epochs SET ordinal = ? WHERE id = ? AND ordinal = 0", ((last or 0) + 1, epoch))
        self.regroup(session)

    def close(self, epoch: int, event: SessionClosed) -> None:
        values = event.reason, encode(event.last_sequences or {}), epoch
        self._execute("UPDATE epochs SET closed = ?, last_sequences = ? WHERE id = ?", values)
        self.regroup(event.session)

    def note_labels(self, epoch: int, session: str, labels: dict[str, str]) -> None:
        query = "UPDATE epochs SET first_label_keys = ? WHERE id = ? AND first_label_keys IS NULL"
        self._execute(query, (encode(dict.fromkeys(labels)), epoch))
        self.regroup(session)

    def regroup(self, session: str) -> None:
        """Work out the conversations again, after anything that shows an owner has changed."""
        query = f"SELECT id, session, name, first_label_keys, closed {_OF_SESSIONS} ORDER BY ordinal"
        rows = self._execute(query, (self._sessions(session),)).fetchall()
        if len(rows) < 2:
            return
        owners, ids = [], {}
        for epoch, own_session, name, keys, closed in rows:
            labels = labels_of(self._database, epoch)
            first = {key: labels[key] for key in decode_object(keys) if key in labels} if keys else labels
            ids[key := f"{name} {own_session}"] = epoch
            owners.append(EpochOwner(key, own_session, first, labels, closed is not None))
        threads_of = cache(lambda key: [thread for (thread,) in self._execute(_THREADS, (ids[key],))])
        for group in conversations(owners, threads_of):
            for each in group:
                query = "UPDATE epochs SET conversation = ?1 WHERE id = ?2 AND conversation != ?1"
                self._execute(query, (group[0].epoch, ids[each.epoch]))

    def _sessions(self, session: str) -> str:
        return encode(sessions_asking_for(self._database, requested_id(session))).decode()
