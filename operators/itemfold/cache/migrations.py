"""Creates the cache's tables, and brings what earlier releases stored up to today's format."""

import sqlite3
from pathlib import Path
from typing import Any

from itemfold.blobs.store import digests_in
from itemfold.cache.epochs import Epochs
from itemfold.errors import ItemfoldError
from itemfold.wire.codex.context import was_wrongly_history
from itemfold.wire.jsontext import encode

SCHEMA = """
CREATE TABLE offsets (
    topic TEXT, partition INTEGER,
    topic_id TEXT NOT NULL,
    next INTEGER NOT NULL,
    PRIMARY KEY (topic, partition)
);
CREATE TABLE epochs (
    id INTEGER PRIMARY KEY,
    session TEXT NOT NULL, name TEXT NOT NULL,
    partition INTEGER,
    next_items_seq INTEGER NOT NULL DEFAULT 0,
    next_identities_seq INTEGER NOT NULL DEFAULT 0,
    identities_gap INTEGER NOT NULL DEFAULT 0,
    in_doubt INTEGER NOT NULL DEFAULT 0, -- Events may be lost after the last one stored. The next seq will tell.
    UNIQUE (session, name)
);
CREATE TABLE closing ( -- Epochs that one topic has closed, and this one has not.
    session TEXT, epoch TEXT, topic TEXT,
    PRIMARY KEY (session, epoch, topic)
) WITHOUT ROWID;
CREATE TABLE identities (
    public_id TEXT PRIMARY KEY,
    epoch INTEGER NOT NULL REFERENCES epochs ON DELETE CASCADE,
    kind TEXT NOT NULL,
    provider_id TEXT, provider_thread_id TEXT, provider_turn_id TEXT
);
CREATE INDEX identities_by_epoch ON identities (epoch);
CREATE INDEX turns_by_provider_id ON identities (epoch, provider_id) WHERE kind = 'turn';
CREATE TABLE completed_turns (
    epoch INTEGER REFERENCES epochs ON DELETE CASCADE, turn_id TEXT,
    PRIMARY KEY (epoch, turn_id)
) WITHOUT ROWID;
CREATE TABLE timelines (
    id INTEGER PRIMARY KEY,
    epoch INTEGER NOT NULL REFERENCES epochs ON DELETE CASCADE, name TEXT NOT NULL,
    replaced INTEGER NOT NULL DEFAULT 0,
    UNIQUE (epoch, name)
);
CREATE TABLE flaws (
    timeline INTEGER REFERENCES timelines ON DELETE CASCADE, reason TEXT,
    PRIMARY KEY (timeline, reason)
) WITHOUT ROWID;
CREATE TABLE items ( -- One revision, never changed, so that forks can share it.
    id INTEGER PRIMARY KEY,
    item_id TEXT NOT NULL, call_id TEXT, response_id TEXT,
    padding BLOB NOT NULL,
    body BLOB NOT NULL
);
CREATE TABLE places ( -- What a fork took from its parent is at negative positions.
    timeline INTEGER REFERENCES timelines ON DELETE CASCADE, position INTEGER,
    item INTEGER NOT NULL,
    PRIMARY KEY (timeline, position)
) WITHOUT ROWID;
CREATE INDEX places_by_item ON places (item);
CREATE TRIGGER release_item AFTER DELETE ON places
WHEN NOT EXISTS (SELECT 1 FROM places WHERE item = old.item)
BEGIN DELETE FROM items WHERE id = old.item; END;
"""

TO_FORMAT_2 = """
ALTER TABLE items ADD COLUMN typed INTEGER NOT NULL DEFAULT 0;
ALTER TABLE items ADD COLUMN blobs INTEGER NOT NULL DEFAULT 0;
CREATE TABLE sweeps ( -- Closed sessions whose blobs are still to be deleted.
    session TEXT PRIMARY KEY, closed_ms INTEGER NOT NULL, due REAL NOT NULL, erased INTEGER NOT NULL
) WITHOUT ROWID;
ALTER TABLE flaws ADD COLUMN inherited INTEGER NOT NULL DEFAULT 0;
UPDATE flaws SET inherited = 1 WHERE timeline IN (SELECT timeline FROM places WHERE position < 0);
CREATE TABLE compactions (
    id INTEGER PRIMARY KEY,
    timeline INTEGER NOT NULL REFERENCES timelines ON DELETE CASCADE, name TEXT NOT NULL,
    position INTEGER NOT NULL,
    result INTEGER, -- A row of `items` with the whole replacement as its body. Null until it is captured.
    UNIQUE (timeline, name)
);
CREATE TABLE forks ( -- A fork reads its parent's places in place, for as long as the parent leaves them alone.
    timeline INTEGER PRIMARY KEY REFERENCES timelines ON DELETE CASCADE,
    parent INTEGER NOT NULL,
    cut INTEGER NOT NULL,
    below INTEGER NOT NULL -- It has its own copies of those from here up to the cut.
);
ALTER TABLE items ADD COLUMN turn_id TEXT;
ALTER TABLE epochs ADD COLUMN last_ms INTEGER NOT NULL DEFAULT 0;
ALTER TABLE epochs ADD COLUMN tokens INTEGER NOT NULL DEFAULT 0;
ALTER TABLE epochs ADD COLUMN echoes INTEGER NOT NULL DEFAULT 0;
ALTER TABLE epochs ADD COLUMN saved_bytes INTEGER NOT NULL DEFAULT 0;
CREATE INDEX epochs_by_time ON epochs (last_ms, session);
CREATE TABLE labels (epoch INTEGER PRIMARY KEY REFERENCES epochs ON DELETE CASCADE, padding BLOB, body BLOB NOT NULL);
CREATE TABLE label_digests (
    epoch INTEGER REFERENCES epochs ON DELETE CASCADE, digest BLOB,
    PRIMARY KEY (epoch, digest)
) WITHOUT ROWID;
CREATE TABLE branches (
    id INTEGER PRIMARY KEY,
    epoch INTEGER NOT NULL REFERENCES epochs ON DELETE CASCADE, after_turn TEXT,
    padding BLOB, started BLOB NOT NULL -- Its `timeline.started`.
);
CREATE INDEX branches_by_epoch ON branches (epoch);
CREATE TABLE turns (
    id INTEGER PRIMARY KEY,
    epoch INTEGER NOT NULL REFERENCES epochs ON DELETE CASCADE, turn_id TEXT NOT NULL,
    timeline TEXT NOT NULL, started_ms INTEGER,
    reverted INTEGER NOT NULL DEFAULT 0,
    padding BLOB, ending BLOB, -- Its `turn.completed`.
    UNIQUE (epoch, turn_id)
);
CREATE TABLE streams ( -- An epoch on `activity`. It is served only while `epochs` has it too.
    id INTEGER PRIMARY KEY,
    session TEXT NOT NULL, epoch TEXT NOT NULL,
    next_seq INTEGER NOT NULL,
    whole_from INTEGER NOT NULL, -- The seq after the latest gap.
    stored_at REAL NOT NULL,
    UNIQUE (session, epoch)
);
CREATE TABLE activity (
    stream INTEGER NOT NULL REFERENCES streams ON DELETE CASCADE, seq INTEGER NOT NULL,
    turn_id TEXT,
    part_of TEXT, -- Set on what a later event will say whole, or say again.
    padding BLOB, body BLOB NOT NULL,
    UNIQUE (stream, seq)
);
CREATE INDEX activity_by_turn ON activity (stream, turn_id, seq);
CREATE INDEX activity_by_whole ON activity (stream, part_of) WHERE part_of IS NOT NULL;
CREATE INDEX forks_by_parent ON forks (parent, below);
CREATE INDEX compactions_by_result ON compactions (result);
CREATE TRIGGER release_result AFTER DELETE ON compactions
WHEN NOT EXISTS (SELECT 1 FROM compactions WHERE result = old.result)
BEGIN DELETE FROM items WHERE id = old.result; END;
"""

TO_FORMAT_3 = """
CREATE TABLE blob_references ( -- They outlive their epoch until its blobs have been swept.
    session TEXT, epoch TEXT, digest TEXT,
    PRIMARY KEY (session, epoch, digest)
) WITHOUT ROWID;
INSERT OR IGNORE INTO blob_references
SELECT session, epochs.name, value
FROM (SELECT timeline, item FROM places UNION ALL SELECT timeline, result FROM compactions)
JOIN items ON items.id = item AND blobs JOIN timelines ON timelines.id = timeline JOIN epochs ON epochs.id = epoch
JOIN json_each(digests_in(body));
INSERT OR IGNORE INTO blob_references
SELECT session, epoch, value FROM activity JOIN streams ON streams.id = stream JOIN json_each(digests_in(body));
ALTER TABLE epochs ADD COLUMN closed TEXT; -- The reason, once `items` has closed it.
ALTER TABLE epochs ADD COLUMN ordinal INTEGER NOT NULL DEFAULT 0; -- Within its requested id. 0 until on `items`.
ALTER TABLE epochs ADD COLUMN conversation TEXT; -- The name and the session of its conversation's first epoch.
ALTER TABLE epochs ADD COLUMN first_label_keys BLOB;
ALTER TABLE epochs ADD COLUMN follows TEXT; -- As its latest `records_missing` has it.
ALTER TABLE epochs ADD COLUMN last_sequences BLOB; -- As its `session.closed` has them.
CREATE INDEX epochs_by_name ON epochs (name);
CREATE TABLE responses ( -- A later epoch can report one again, under the same key.
    epoch INTEGER REFERENCES epochs ON DELETE CASCADE, turn_id TEXT, key TEXT,
    time_ms INTEGER, model TEXT, tier TEXT, usage TEXT NOT NULL,
    PRIMARY KEY (epoch, turn_id, key)
) WITHOUT ROWID;
INSERT INTO responses -- Their keys were not kept, so a turn's end stands for them.
SELECT epoch, turn_id, '', json_extract(body, '$.time_ms'), json_extract(body, '$.model'),
       json_extract(body, '$.service_tier'), json_extract(body, '$.usage')
FROM (SELECT epoch, turn_id, CAST(ending AS TEXT) body FROM turns) WHERE json_type(body, '$.usage') = 'object';
INSERT INTO responses -- Of the turns that have not ended, only the number of tokens is known.
SELECT id, 'unended-' || name, '', NULL, NULL, NULL, json_object('total_tokens', rest) FROM (
    SELECT id, name, tokens - (
        SELECT coalesce(sum(json_extract(usage, '$.total_tokens')), 0) FROM responses WHERE epoch = epochs.id
    ) rest FROM epochs
) WHERE rest > 0;
CREATE TABLE marks ( -- Where a transcript shows a gap or a compaction: after an item, or at the start of a turn.
    id INTEGER PRIMARY KEY,
    epoch INTEGER NOT NULL REFERENCES epochs ON DELETE CASCADE, timeline TEXT NOT NULL,
    turn_id TEXT NOT NULL, after TEXT NOT NULL, -- Either may be empty.
    reason TEXT NOT NULL, compaction TEXT NOT NULL, -- One of them is empty.
    file TEXT, line INTEGER,
    UNIQUE (epoch, timeline, reason, compaction, turn_id, after)
);
UPDATE epochs SET ordinal = id WHERE next_items_seq > 0;
UPDATE epochs SET conversation = name || ' ' || session;
CREATE INDEX epochs_by_conversation ON epochs (conversation, ordinal);
CREATE TABLE tombstones (session TEXT PRIMARY KEY) WITHOUT ROWID; -- Digests of the ids that were erased.
CREATE TABLE archive_state (id INTEGER PRIMARY KEY, body BLOB NOT NULL);
CREATE TABLE archive_marks ( -- Sessions that need a snapshot: the offset of their last event, or a kind of change.
    session TEXT, topic TEXT, partition INTEGER,
    offset INTEGER NOT NULL, since REAL NOT NULL,
    PRIMARY KEY (session, topic, partition)
) WITHOUT ROWID;
CREATE TABLE archive_events ( -- Those of cold or large sessions that the archive lacks.
    id INTEGER PRIMARY KEY,
    session TEXT NOT NULL, topic TEXT NOT NULL, partition INTEGER NOT NULL,
    offset INTEGER NOT NULL, since REAL NOT NULL,
    padding BLOB, body BLOB NOT NULL
);
CREATE INDEX archive_events_by_session ON archive_events (session);
CREATE TABLE archived (
    id INTEGER PRIMARY KEY,
    session TEXT NOT NULL UNIQUE, folder TEXT NOT NULL, segment TEXT NOT NULL,
    version TEXT NOT NULL, origin TEXT NOT NULL, names TEXT NOT NULL,
    snapshot_bytes INTEGER NOT NULL, event_bytes INTEGER NOT NULL, is_cold INTEGER NOT NULL
);
CREATE INDEX archived_by_folder ON archived (folder);
CREATE INDEX archived_by_segment ON archived (segment);
CREATE INDEX archived_by_state ON archived (is_cold, event_bytes);
CREATE TABLE archive_summaries (id INTEGER PRIMARY KEY REFERENCES archived ON DELETE CASCADE, padding BLOB, body BLOB);
CREATE TABLE archive_ids (id INTEGER PRIMARY KEY REFERENCES archived ON DELETE CASCADE, digests BLOB NOT NULL);
CREATE TABLE archive_threads (
    id INTEGER REFERENCES archived ON DELETE CASCADE, digest BLOB,
    PRIMARY KEY (id, digest)
) WITHOUT ROWID;
CREATE INDEX archive_threads_by_digest ON archive_threads (digest);
CREATE INDEX identities_by_thread ON identities (provider_thread_id, epoch);
CREATE TABLE rollout_chunks (
    id INTEGER PRIMARY KEY,
    epoch INTEGER NOT NULL REFERENCES epochs ON DELETE CASCADE,
    thread TEXT NOT NULL, after TEXT NOT NULL, digest TEXT NOT NULL, turn TEXT, -- The provider's ids.
    blobs INTEGER NOT NULL, padding BLOB, body BLOB NOT NULL,
    UNIQUE (epoch, thread, after, digest)
);
CREATE TABLE rollout_texts ( -- Items that chunks may refer to, and that are in no history.
    id INTEGER PRIMARY KEY,
    epoch INTEGER NOT NULL REFERENCES epochs ON DELETE CASCADE,
    blobs INTEGER NOT NULL, padding BLOB, body BLOB NOT NULL
);
CREATE INDEX rollout_texts_by_epoch ON rollout_texts (epoch);
CREATE TABLE barriers (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE);
"""

STEPS = (SCHEMA, TO_FORMAT_2, TO_FORMAT_3)
"""What takes each format to the next. A new database goes through all of them."""
VERSION = len(STEPS)


def migrate(database: sqlite3.Connection, path: Path | None) -> None:
    """Bring the database up to today's format, in one transaction."""
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version > VERSION:
        raise ItemfoldError(f"{path} has format {version}, and this itemfold reads up to {VERSION}. Upgrade itemfold")
    if version < VERSION:
        database.create_function("digests_in", 1, lambda body: encode(list(digests_in(body))).decode())
        database.executescript(f"BEGIN; {''.join(STEPS[version:])} PRAGMA user_version = {VERSION};")
        with database:
            for (session,) in database.execute("SELECT session FROM epochs GROUP BY 1 HAVING count(*) > 1").fetchall():
                Epochs(database).regroup(session)


def is_stored_context(item: dict[str, Any], typed: bool) -> bool:
    """Return whether a stored item is context that the first release took for history.

    Such an item keeps its position, which later events count from, so it is left out as it is read.
    """
    return not typed and was_wrongly_history(item)
