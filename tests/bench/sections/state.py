"""State larger than memory: 100,000 sessions of 100 items on one instance, a warm restart and a cold restore."""

import json
import shutil
import time
from contextlib import closing
from datetime import datetime
from hashlib import blake2b

import msgspec

from itemfold.wire.records import Line
from tests.bench.contenders import Itemfold
from tests.bench.meter import verify
from tests.bench.report import at_least, at_most
from tests.bench.stage import Stage
from tests.support.waiting import wait_until

SESSIONS = 100_000
ITEMS = 100
ITEMS_A_VISIT = 25
RESTORE_LIMIT_SECONDS = 1800
MESSAGE = '{"type":"message","id":"msg_%s","role":"assistant","content":[{"type":"output_text","text":"%s"}]}'


def run(bench):
    sessions = bench.scaled(SESSIONS)
    with Stage(bench.broker) as stage:
        bench.say(f"state: folding {sessions:,} sessions")
        seconds, peak = load(stage, sessions)
        bench.say("state: warm restarts")
        warm = [warm_restart(stage, ITEMS + repeat) for repeat in range(bench.repeats)]
        bench.say("state: cold restore")
        restore_seconds, restore_peak = cold_restore(stage, ITEMS + bench.repeats)
    items = sessions * ITEMS
    figures = {
        "Sessions": sessions,
        "Items": items,
        "Folded, items/s": items / seconds,
        "Peak RSS folding, MiB": peak,
        "Warm restart, s": warm,
        "Cold restore, s": restore_seconds,
        "Peak RSS restoring, MiB": restore_peak,
    }
    bench.report.table("State", [figures])
    targets = [
        at_most(f"Peak RSS with {sessions:,} sessions of {ITEMS} items", max(peak, restore_peak), 512, " MiB"),
        at_least("Cold restore, from the process's start to /readyz", items / restore_seconds, 100_000, " items/s"),
        at_most("Slowest warm restart, from assignment to committed output", max(warm), 5, " s"),
    ]
    bench.report.targets("state", targets)


def snapshot(session, positions):
    """Small items, many to a record, with ids as long as a provider's."""
    ids = (blake2b(b"%d/%d" % (session, position), digest_size=25).hexdigest() for position in positions)
    items = ",".join(MESSAGE % (item_id, item_id[:12]) for item_id in ids)
    return Line(f"session-{session}", msgspec.Raw(f'{{"method":"harness/snapshot","params":{{"items":[{items}]}}}}'))


def load(stage, sessions):
    # Every other session comes between two visits to one, so each visit finds it evicted from the cache.
    for start in range(0, ITEMS, ITEMS_A_VISIT):
        stage.fill(snapshot(session, range(start, start + ITEMS_A_VISIT)) for session in range(sessions))
    with Itemfold(stage).running() as operator:
        start = time.monotonic()
        seconds = stage.follow(operator)[-1].seconds - start
        wait_until(lambda: operator.service.metric("itemfold_records_total") == stage.fed, "the last commit's metrics")
        verify("items added", operator.service.metric("itemfold_items_total"), sessions * ITEMS)
        return seconds, operator.peak_mib()


def await_only_new_item(reader, position):
    """The first session is sent again with one item more. Only a whole state gives that item first, in its place."""
    record = wait_until(lambda: (record := reader.poll(0.05)) and not record.error() and record, "the new item")
    verify("the position of the first item after a restart", json.loads(record.value())["position"], position)


def warm_restart(stage, position):
    stage.fill([snapshot(0, range(position + 1))])
    with closing(stage.reader_at_end("items")) as reader, Itemfold(stage).running() as operator:
        await_only_new_item(reader, position)
        now = time.time()
        verify("stores rebuilt by a warm restart", operator.service.metric("itemfold_state_rebuilds_total"), 0)
        lines = map(json.loads, operator.service.output().splitlines())
        assigned = next(line["timestamp"] for line in lines if line["event"] == "assigned")
    return now - datetime.fromisoformat(assigned).timestamp()


def cold_restore(stage, position):
    shutil.rmtree(stage.state_dir())
    start = time.monotonic()
    with Itemfold(stage).running() as operator:
        while operator.service.get("/readyz")[0] != 200:
            verify("the operator's exit status while restoring", operator.process.poll(), None)
            verify("a restore past its time limit", time.monotonic() - start > RESTORE_LIMIT_SECONDS, False)
            time.sleep(0.1)
        seconds, peak = time.monotonic() - start, operator.peak_mib()
        verify("stores rebuilt", operator.service.metric("itemfold_state_rebuilds_total"), stage.partitions)
        with closing(stage.reader_at_end("items")) as reader:
            stage.fill([snapshot(0, range(position + 1))])
            await_only_new_item(reader, position)
    return seconds, peak
