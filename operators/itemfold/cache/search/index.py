"""The index's file: each conversation's compressed text, and an FTS5 table of its tokens.

All of it is derived, so a file that is damaged, or of another format, is started again.
"""

import sqlite3
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

import msgspec
from msgspec import Struct

from itemfold.cache.archive.objects import zstd
from itemfold.cache.database import PAGE_BYTES, SETTINGS, empty_log
from itemfold.cache.scope import label_digests
from itemfold.cache.search.passages import Passage
from itemfold.cache.search.words import checksums, label_tokens, name_tokens, text_tokens

FILE_NAME = "search.sqlite"
_FORMAT = crc32(f"1 {unicodedata.unidata_version}".encode()) >> 1
"""Deleting a conversation's tokens takes the same tokens again, so their rules are part of the format."""
_SCHEMA = f"""
BEGIN;
CREATE TABLE conversations (
    id INTEGER PRIMARY KEY, conversation TEXT NOT NULL UNIQUE,
    last_ms INTEGER NOT NULL, session TEXT NOT NULL,
    version TEXT -- Null while a blob is missing.
);
CREATE INDEX conversations_by_time ON conversations (last_ms, session);
CREATE TABLE texts (id INTEGER PRIMARY KEY, padding BLOB, body BLOB NOT NULL);
CREATE VIRTUAL TABLE tokens USING fts5(checksums, content='', detail=none, columnsize=0, tokenize=ascii);
CREATE TABLE purge_due (id INTEGER PRIMARY KEY); -- Has a row while `tokens` may hold checksums of erased text.
PRAGMA user_version = {_FORMAT};
COMMIT;
"""
_CANDIDATES = """
SELECT last_ms, session, conversation FROM conversations INDEXED BY conversations_by_time
WHERE (last_ms, session) < (?, ?) AND last_ms >= ? AND +id IN (SELECT rowid FROM tokens WHERE tokens MATCH ?)
ORDER BY last_ms DESC, session DESC
"""
_MERGE_PAGES = 200


class EpochText(Struct, array_like=True):
    session: str
    name: str
    labels: dict[str, str] = {}
    first_prompt: str = ""
    passages: list[Passage] = []


class Document(NamedTuple):
    conversation: str
    last_ms: int
    version: str | None
    epochs: list[EpochText]


Candidate = tuple[int, str, str]
"""A conversation's last activity, its latest session id, and its key."""


_decode = msgspec.msgpack.Decoder(list[EpochText]).decode


class SearchIndex:
    """One connection to the index, for one thread at a time."""

    def __init__(self, directory: Path | None = None) -> None:
        """Open the index in a directory, or else an empty one in a file with no name."""
        path = directory / FILE_NAME if directory else None
        if path and not _is_usable(path):
            for suffix in ("-wal", "-shm", ""):
                path.with_name(path.name + suffix).unlink(missing_ok=True)
            path.touch(0o600)
        self._database = sqlite3.connect(path or "", timeout=2, check_same_thread=False)
        self._database.executescript(f"{SETTINGS} PRAGMA cache_size = -16384;")
        self._execute = self._database.execute
        if not self._execute("PRAGMA user_version").fetchone()[0]:
            self._database.executescript(_SCHEMA)
        self._purging_to, self._log_has_deleted_text = 0, True

    def close(self) -> None:
        self._database.close()

    def candidates(self, expression: str, after: tuple[int, str], since_ms: int) -> Iterator[Candidate]:
        """Yield the conversations that have the tokens, newest first."""
        with closing(self._execute(_CANDIDATES, (*after, since_ms, expression))) as rows:
            yield from rows

    def text_of(self, conversation: str) -> list[EpochText]:
        query = "SELECT body FROM conversations JOIN texts USING (id) WHERE conversation = ?"
        row = self._execute(query, (conversation,)).fetchone()
        return _decode(zstd.decompress(row[0])) if row else []

    def has(self, conversation: str) -> bool:
        return bool(self._execute("SELECT 1 FROM conversations WHERE conversation = ?", (conversation,)).fetchone())

    def versions(self) -> Iterator[tuple[str, str | None]]:
        return self._execute("SELECT conversation, version FROM conversations")

    def lacks(self, documents: list[Document]) -> list[Document]:
        query = "SELECT 1 FROM conversations WHERE conversation = ? AND version = ?"
        return [each for each in documents if not self._execute(query, (each.conversation, each.version)).fetchone()]

    def put(self, documents: Iterable[Document]) -> None:
        """Store conversations in place of what was stored of them."""
        with self._database:
            for conversation, last_ms, version, epochs in documents:
                self._delete(conversation, self.text_of(conversation), _keys(epochs))
                values = conversation, last_ms, epochs[-1].session, version
                row = self._execute("INSERT INTO conversations VALUES (NULL, ?, ?, ?, ?)", values).lastrowid
                body = zstd.compress(msgspec.msgpack.encode(epochs))
                self._execute("INSERT INTO texts VALUES (?, zeroblob(?), ?)", (row, PAGE_BYTES, body))
                self._execute("INSERT INTO tokens (rowid, checksums) VALUES (?, ?)", (row, _checksums(epochs)))

    def erase(self, remaining: dict[str, set[tuple[str, str]]]) -> None:
        """Delete each of these conversations that has text of any epoch but its remaining ones."""
        with self._database:
            for conversation, kept in remaining.items():
                if not _keys(epochs := self.text_of(conversation)) <= kept:
                    self._delete(conversation, epochs, kept)

    def _delete(self, conversation: str, epochs: list[EpochText], kept: set[tuple[str, str]]) -> None:
        if not _keys(epochs) <= kept:
            self._execute("INSERT INTO purge_due VALUES (NULL)")
        for (row,) in self._execute("SELECT id FROM conversations WHERE conversation = ?", (conversation,)).fetchall():
            query = "INSERT INTO tokens (tokens, rowid, checksums) VALUES ('delete', ?, ?)"
            self._execute(query, (row, _checksums(epochs)))
            for table in ("conversations", "texts"):
                self._execute(f"DELETE FROM {table} WHERE id = ?", (row,))
            self._log_has_deleted_text = True

    def purge(self) -> bool:
        """Do a step of rewriting `tokens` without what was erased, which FTS5 only marks. Return if more follow."""
        if not self._purging_to and not (due := self._execute("SELECT max(id) FROM purge_due").fetchone()[0]):
            return False
        pages, self._purging_to = (_MERGE_PAGES, self._purging_to) if self._purging_to else (-_MERGE_PAGES, due)
        with self._database:
            before = self._database.total_changes
            self._execute("INSERT INTO tokens (tokens, rank) VALUES ('merge', ?)", (pages,))
            if self._database.total_changes - before < 2:  # That is how FTS5 says that nothing was left to merge.
                self._execute("DELETE FROM purge_due WHERE id <= ?", (self._purging_to,))
                self._purging_to, self._log_has_deleted_text = 0, True
        return bool(self._purging_to)

    def erase_deleted_text(self) -> bool:
        """Clear any deleted text from the write-ahead log. Return False if a search that is under way prevents that."""
        if self._log_has_deleted_text:
            self._log_has_deleted_text = not empty_log(self._database)
        return not self._log_has_deleted_text


def _is_usable(path: Path) -> bool:
    if not path.exists():
        return False
    with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(path)) as database:
        return bool(database.execute("PRAGMA user_version").fetchone()[0] == _FORMAT)
    return False


def _keys(epochs: list[EpochText]) -> set[tuple[str, str]]:
    return {(each.session, each.name) for each in epochs}


def _checksums(epochs: list[EpochText]) -> str:
    tokens: set[str] = set()
    for epoch in epochs:
        names = epoch.session, epoch.first_prompt, *epoch.labels.values()
        tokens.update(label_tokens(label_digests(epoch.labels)), *map(name_tokens, names))
        tokens.update(text_tokens("\n".join([passage.text for passage in epoch.passages])))
    return checksums(tokens)
