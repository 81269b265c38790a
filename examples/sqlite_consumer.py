"""Keeps every history in SQLite, and honours erasure: `python sqlite_consumer.py FILE HOST:PORT PREFIX [BLOBS]`."""

import asyncio
import json
import sqlite3
import sys

from itemfold.consumer import Connection, Cut, Fork, Move, Put, consume, edit_of, encode, erasure_of, events

SCHEMA = """
PRAGMA foreign_keys = ON;
PRAGMA secure_delete = ON;  -- Without it, erased text stays in the file.
CREATE TABLE IF NOT EXISTS offsets (source TEXT PRIMARY KEY, next INTEGER);
CREATE TABLE IF NOT EXISTS epochs (epoch TEXT PRIMARY KEY, session TEXT, labels TEXT DEFAULT '{}');
CREATE INDEX IF NOT EXISTS epochs_by_session ON epochs (session);
CREATE TABLE IF NOT EXISTS items (
    epoch TEXT REFERENCES epochs ON DELETE CASCADE, timeline TEXT, position INTEGER, item TEXT,
    PRIMARY KEY (epoch, timeline, position) ON CONFLICT REPLACE
);
"""
PUT = "INSERT INTO items VALUES (?, ?, ?, ?)"
CUT = "DELETE FROM items WHERE epoch = ? AND timeline = ? AND position >= ?"
MOVE = "UPDATE items SET timeline = ?, position = position + ? WHERE epoch = ? AND timeline = ? AND position >= ?"
FORK = (
    "INSERT INTO items SELECT epoch, ?, position - ?, item FROM items WHERE epoch = ? AND timeline = ? AND position < ?"
)


def apply(database, event):
    run = database.execute
    if erasure := erasure_of(event):
        # Several tenants may have used this session id, and the erasure may be about one of them.
        for epoch, labels in run("SELECT epoch, labels FROM epochs WHERE session = ?", [event.session]).fetchall():
            if erasure.covers(epoch, json.loads(labels)):
                run("DELETE FROM epochs WHERE epoch = ?", [epoch])
        return
    edit, labels = edit_of(event), getattr(event, "labels", None)
    if isinstance(event, events.ResponseMetered) or not (edit or labels):
        return
    run("INSERT OR IGNORE INTO epochs (epoch, session) VALUES (?, ?)", [event.epoch, event.session])
    if labels:
        run("UPDATE epochs SET labels = ? WHERE epoch = ?", [json.dumps(labels), event.epoch])
    match edit:
        case Put(timeline, position):
            run(PUT, [event.epoch, timeline, position, encode(event.item).decode()])
        case Cut(timeline, start):
            run(CUT, [event.epoch, timeline, start])
        case Move(timeline, start, target, shift):
            run(MOVE, [target, shift, event.epoch, timeline, start])
        case Fork(timeline, parent, end):
            run(FORK, [timeline, end, event.epoch, parent, end])


async def main(file, servers, prefix, blobs=None):
    database = sqlite3.connect(file)
    database.executescript(SCHEMA)
    offsets = dict(database.execute("SELECT * FROM offsets"))
    async for batch in consume(Connection(servers, prefix), offsets, blobs=blobs):
        with database:  # The rows and the offsets are one transaction, so a kill repeats and loses nothing.
            database.execute("BEGIN IMMEDIATE")
            if dict(database.execute("SELECT * FROM offsets")) != offsets:
                sys.exit(f"another process is writing to {file}")
            for event in batch.events:
                apply(database, event)
            database.executemany("REPLACE INTO offsets VALUES (?, ?)", batch.offsets.items())
        offsets = offsets | batch.offsets


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
