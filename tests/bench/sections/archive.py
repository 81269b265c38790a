"""A new cache on a large archive: its start, its cold sessions, its searches, its memory and the archive's size."""

import json
import random
import re
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from functools import partial
from statistics import quantiles

import msgspec

from itemfold.cache.archive.catalog import id_digest
from itemfold.cache.archive.objects import CATALOG, LOG, Entry, Objects, folder_of, new_name, pack, unpack, zstd
from itemfold.cache.archive.rows import Batch
from itemfold.cache.archive.writer import SEGMENT_ENTRIES
from tests.bench import search
from tests.bench.content import Content
from tests.bench.home import FIRST_DAY, Rollout
from tests.bench.meter import peak_mib, verify
from tests.bench.report import at_most
from tests.bench.stage import Stage
from tests.support.waiting import wait_until

SESSIONS, ITEMS, ORIGINALS, REQUESTS = 100_000, 50, 64, 200
MARK = b"~mark"


def write_rollouts(folder, count):
    """Write rollouts of about 50 items, and return their size."""
    content, size = Content(0), 0
    folder.mkdir()
    while count:
        rollout = Rollout(content, FIRST_DAY + timedelta(hours=count))
        while (items := sum('"type":"response_item"' in line for line in rollout.lines) - 2) < ITEMS - 2:
            rollout.turn()
        if items <= ITEMS + 2:
            size += (folder / f"rollout-{rollout.start:%FT%H-%M-%S}-{rollout.id}.jsonl").write_text(
                "".join(rollout.lines)
            )
            count -= 1
    return size


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


class Original:
    """A session that a real cache archived. Its copies differ in the last five characters of every id."""

    def __init__(self, objects, entry):
        (content,) = objects.contents(entry.session, entry.objects)
        tables = {}
        for table, columns, rows in unpack(content, Batch):
            tables.setdefault(table, []).extend(dict(zip(columns, row, strict=True)) for row in rows)
        self.public_ids = [row["public_id"] for row in tables["identities"]]
        self.session, self.items = entry.session, len(tables["places"])
        ids = [entry.session, *self.public_ids, *(row["name"] for row in tables["epochs"])]
        mark = partial(re.compile("|".join(map(re.escape, ids)).encode()).sub, lambda found: found[0][:-5] + MARK)
        self._rows, self._entry = mark(zstd.decompress(content)), mark(msgspec.msgpack.encode(entry))

    def id_in_copy(self, name, number):
        return f"{name[:-5]}{number:05x}"

    def copy(self, number, folder):
        ending = b"%05x" % number
        entry = msgspec.msgpack.decode(self._entry.replace(MARK, ending), type=Entry)
        entry.objects, entry.thread_digests = [new_name(1)], [id_digest(entry.session)]
        entry.id_digests = b"".join(id_digest(self.id_in_copy(each, number)) for each in self.public_ids)
        (folder / folder_of(entry.session) / entry.objects[0]).write_bytes(
            zstd.compress(self._rows.replace(MARK, ending))
        )
        return entry


def write_segments(originals, folder, parts):
    names = [new_name(1) for _ in parts]
    for name, numbers in zip(names, parts, strict=True):
        entries = [originals[number % len(originals)].copy(number, folder) for number in numbers]
        (folder / CATALOG / name).write_bytes(pack(entries)[0])
    return names


def multiply(originals, manifest, count, folder):
    for name in (LOG, CATALOG, *(f"sessions/{number:02x}" for number in range(256))):
        (folder / name).mkdir(parents=True)
    parts = [range(start, min(start + SEGMENT_ENTRIES, count)) for start in range(0, count, SEGMENT_ENTRIES)]
    with ProcessPoolExecutor(2) as pool:
        first, second = pool.map(partial(write_segments, originals, folder), [parts[::2], parts[1::2]])
    Objects(str(folder)).commit(msgspec.structs.replace(manifest, segments=first + second))


def archive_rollouts(stage, count):
    """Take rollouts through the operator and a cache. Return the archive, and its size against theirs."""
    home, folder = stage.directory / "rollouts", stage.directory / "original"
    size, operator = write_rollouts(home, count), stage.start_operator()
    first = min(home.iterdir())
    for path, tenant in ((first.rename(stage.directory / first.name), "small"), (home, "a")):
        verify(
            "the exit status of publish", stage.itemfold("publish", path, "--label", f"tenant={tenant}").returncode, 0
        )
    stage.drain()
    operator.stop()
    cache = stage.start("cache", "--state-dir", stage.state_dir("first"), "--archive", folder).ready()
    verify("the exit status of the cache", cache.stop(), 0)
    return Objects(str(folder)), size_of(folder) / size


def milliseconds(cache, path, part, expected):
    started = time.monotonic()
    status, body, _ = cache.get(path)
    taken = (time.monotonic() - started) * 1000
    verify(f"the answer to {path}", (status, status == 200 and part(json.loads(body))), (200, expected))
    return taken


def measure(stage, originals, count, folder):
    state, started = stage.state_dir(f"new-{count}"), time.monotonic()
    cache = stage.start("cache", "--state-dir", state, "--archive", folder)
    wait_until(lambda: cache.get("/readyz")[0] == 200 or time.sleep(0.1), cache.output, 600)
    ready = time.monotonic() - started
    verify("cold sessions", cache.metric("itemfold_cache_cold_sessions"), count)
    database_mib = cache.metric("itemfold_cache_size_bytes") / 2**20
    numbers, histories, identities = random.Random(0).sample(range(count), min(count, REQUESTS)), [], []
    for index, number in enumerate(numbers):
        original = originals[number % len(originals)]
        session, public_id = (original.id_in_copy(each, number) for each in (original.session, original.public_ids[-1]))
        if index % 20:
            path, expected = f"/v1/sessions/{session}/history", (original.items, "complete")
            histories.append(milliseconds(cache, path, lambda found: (len(found["items"]), found["verdict"]), expected))
        else:
            identities.append(
                milliseconds(cache, f"/v1/identities/{public_id}", lambda found: found["session"], session)
            )
    pages = [milliseconds(cache, "/v1/sessions", lambda page: bool(page["sessions"]), True) for _ in range(5)]
    filling = search.while_filling(cache)
    row = {
        "Sessions": count,
        "Ready, s": ready,
        "Cold history, ms": histories,
        "p99": quantiles(histories, n=100, method="inclusive")[98],
        "Cold public id, ms": identities,
        "First page of the list, ms": pages,
        "Peak RSS, MiB": peak_mib(cache.process.pid),
        "Database, MiB": database_mib,
        "Archive, MiB": size_of(folder) / 2**20,
    }
    cache.kill()
    search.fill(state, stage.state_dir("first"))
    cache = stage.start("cache", "--state-dir", state, "--archive", folder).ready()
    searches = {"Sessions": count} | search.once_full(cache, state) | filling
    cache.kill()
    return row, searches


def run(bench):
    rows, searches = [], []
    with Stage(bench.broker) as stage:
        bench.say("archiving rollouts")
        objects, share = archive_rollouts(stage, max(4, min(ORIGINALS, bench.scaled(SESSIONS) // 100)))
        head = objects.head()
        originals = [Original(objects, entry) for name in head.segments for entry in objects.entries(name)]
        for count in (max(10, bench.scaled(SESSIONS // 10)), max(20, bench.scaled(SESSIONS))):
            bench.say(f"copying them to make {count:,} sessions")
            multiply(originals, head, count, folder := stage.directory / "copies")
            bench.say("starting a new cache")
            row, searched = measure(stage, originals, count, folder)
            rows.append(row)
            searches.append(searched)
            shutil.rmtree(folder)
    bench.report.table("A new cache on a local archive", rows)
    bench.report.table("Searching its cold sessions", searches)
    targets = [
        at_most(
            "The slowest search", max(max(row[title]) for row in searches for title in search.SEARCHES), 200, " ms"
        ),
        at_most("A cold history, p99", max(row["p99"] for row in rows), 200, " ms"),
        at_most("Time until a new cache is ready", max(row["Ready, s"] for row in rows), 60, " s"),
        at_most("The cache's peak memory", max(row["Peak RSS, MiB"] for row in rows + searches), 300, " MiB"),
        at_most("The archive against the rollouts", share, 0.5),
    ]
    bench.report.targets("archive", targets)
