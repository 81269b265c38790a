"""The state's pattern of access on one embedded store. Arguments: its name, a directory, the number of sessions.

Each visit to a session reads all its records, then writes one small record and two pages.
Commits are atomic, and not synced.
"""

import random
import sys
from pathlib import Path

from itemfold.state.format import session_prefix
from itemfold.state.store import LocalStore, StoreCheckpoint

VISITS = 4
VISITS_A_COMMIT = 2000
PAGE_BYTES = 2500


class SQLite:
    def __init__(self, directory):
        self.store = LocalStore(directory / "store.sqlite")
        self.records = self.store.records

    def commit(self, changes):
        self.store.write(changes)
        self.store.commit(StoreCheckpoint("", 0, 0, 0))


class LMDB:
    def __init__(self, directory):
        import lmdb

        self.env = lmdb.open(str(directory), map_size=2**36, sync=False, readahead=False)

    def records(self, prefix):
        with self.env.begin() as transaction:
            cursor = transaction.cursor()
            return under(prefix, cursor if cursor.set_range(prefix) else ())

    def commit(self, changes):
        with self.env.begin(write=True) as transaction:
            transaction.cursor().putmulti(changes.items())


class RocksDB:
    def __init__(self, directory):
        import rocksdict

        self.db = rocksdict.Rdict(str(directory), rocksdict.Options(raw_mode=True))
        self.new_batch = lambda: rocksdict.WriteBatch(raw_mode=True)

    def records(self, prefix):
        return under(prefix, self.db.items(from_key=prefix))

    def commit(self, changes):
        batch = self.new_batch()
        for key, value in changes.items():
            batch.put(key, value)
        self.db.write(batch)


def under(prefix, records):
    found = []
    for key, value in records:
        if not key.startswith(prefix):
            break
        found.append((key, value))
    return found


def main(name, directory, sessions):
    store, chance, changes = globals()[name](Path(directory)), random.Random(1), {}
    prefixes = [session_prefix(chance.randbytes(16).hex()) for _ in range(int(sessions))]
    for visit in range(VISITS):
        for count, prefix in enumerate(prefixes, 1):
            if len(store.records(prefix)) != 3 * visit:
                sys.exit(f"{name} lost a record")
            for page, size in enumerate([150, PAGE_BYTES, PAGE_BYTES], 3 * visit + 1):
                changes[prefix + page.to_bytes(9)] = chance.randbytes(size)
            if count % VISITS_A_COMMIT == 0 or count == len(prefixes):
                store.commit(changes)
                changes = {}


if __name__ == "__main__":
    main(*sys.argv[1:])
