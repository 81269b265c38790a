"""The largest legal record, clients that never read, many forks and sub-agents, and a home of old rollouts."""

import json
import select
import socket
import time
from contextlib import ExitStack

import psutil

from itemfold import Folder
from itemfold.cache.loading import loaded
from itemfold.cache.transcript.conversation import TranscriptBuilder
from itemfold.cache.transcript.writing import write_transcript
from itemfold.wire.codex.views import STREAMED_FIELDS
from itemfold.wire.decoding import WITH_ACTIVITY
from itemfold.wire.limits import MAX_ITEMS
from tests.bench.contenders import Itemfold
from tests.bench.folding import fold
from tests.bench.meter import cost_of, peak_mib, verify
from tests.bench.report import at_most
from tests.bench.stage import Stage
from tests.cache.service import history_path, start_cache
from tests.cache.stories import assistant, user
from tests.capture.test_watching import add_old_rollout, following
from tests.core.chat import Chat
from tests.support.deployment import ITEMFOLD, itemfold
from tests.support.waiting import wait_until

STALLED_CLIENTS = 12
OLD_ROLLOUTS = 10_000
IDLE_SECONDS = 10


def run(bench):
    bench.say("extremes")
    bench.report.targets("extremes", [*largest_record(bench), *many_timelines(bench), *old_rollouts(bench)])


def largest_record(bench):
    """As many items as a record may have, in 30 MiB."""
    items = [assistant(f"{number:0200}", id=f"msg_{number}") for number in range(MAX_ITEMS)]
    message = json.dumps({"method": "harness/historyReplaced", "params": {"items": items}}, separators=(",", ":"))
    (path := bench.directory / "largest.jsonl").write_text(message)
    what = f"{MAX_ITEMS:,} items in one record of {len(message) / 2**20:.0f} MiB"
    cost, types = fold(path)
    verify("items folded", types["item.added"], MAX_ITEMS)
    yield at_most(f"Peak RSS of fold on {what}", cost.peak_mib, 768, " MiB")
    with Stage(bench.broker, partitions=1) as stage:
        stage.produce([("large", message.encode())], **{"message.max.bytes": 2**26, "compression.type": "lz4"})
        with Itemfold(stage).running() as operator:
            stage.drain()
            yield at_most("Peak RSS of run on it", operator.peak_mib(), 768, " MiB")
        yield from stalled_clients(start_cache(stage).ready())


def stalled_clients(cache):
    path, slowest = history_path("large"), 0
    with ExitStack() as stack:
        clients = [
            stack.enter_context(socket.create_connection(("127.0.0.1", cache.port))) for _ in range(STALLED_CLIENTS)
        ]
        for client in clients:
            client.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        while len(select.select(clients, [], [], 0)[0]) < len(clients):
            start = time.monotonic()
            verify("/healthz", cache.get("/healthz")[0], 200)
            slowest = max(slowest, time.monotonic() - start)
            time.sleep(0.05)
        verify("the answers", {client.recv(12) for client in clients}, {b"HTTP/1.1 200"})
        yield at_most(
            f"Peak RSS of the cache as {STALLED_CLIENTS} clients never read it",
            peak_mib(cache.process.pid),
            256,
            " MiB",
        )
        yield at_most("Slowest /healthz meanwhile", slowest, 1, " s")


def many_timelines(bench):
    count = bench.scaled(1000)
    for what, seconds in (
        ("history, of forks", history_of_forks),
        ("the core, of idle sub-agents", fold_of_sub_agents),
        ("a transcript, of kilobytes streamed into each field", transcript_of_streams),
    ):
        yield at_most(
            f"CPU time of {what}: {count * 10:,} against {count:,}",
            seconds(bench, count * 10) / seconds(bench, count),
            13,
        )


def with_threads(count, link):
    chat = Chat(restoring=False)
    chat.play(user("hi"))
    for number in range(count):
        chat.new_thread(**link(chat.thread))
        chat.play(user(f"task {number}"))
    return chat


def history_of_forks(bench, count):
    """Each is a fork of the one before, and the last is asked for."""
    chat, out = with_threads(count, lambda thread: {"forkedFromId": thread}), bench.directory / f"forks-{count}"
    itemfold(
        "fold", "-", "--session", "s", "--out", out, input=b"\n".join(r.value for r in chat.records).decode()
    ).check_returncode()
    last = json.loads((out / "items.jsonl").read_bytes().splitlines()[-1])["timeline"]
    return cost_of([ITEMFOLD, "history", out, "--session", "s", "--timeline", last]).cpu_seconds


def fold_of_sub_agents(_, count):
    records, folder = with_threads(count, lambda _: {"parentThreadId": "thread-1"}).records, Folder()
    start = time.process_time()
    for record in records:
        folder.fold(record)
    return time.process_time() - start


def transcript_of_streams(_, count):
    return sum(transcript_of_stream(method, index, count) for method, (_, index) in STREAMED_FIELDS.items())


def transcript_of_stream(method, index, count):
    """The item has not completed, so its text is all in deltas."""
    chat, seconds = Chat(restoring=False), []
    chat.start_turn()
    for _ in range(count):
        chat.activity(method, itemId="item", delta="x" * 1000, **({index: 0} if index else {}))
    with loaded(pair for pair in chat.emitted if pair[0] in WITH_ACTIVITY) as database:
        for _ in range(3):
            parts, start = [], time.process_time()
            write_transcript(TranscriptBuilder(database, chat.session), "json", parts.append)
            seconds.append(time.process_time() - start)
    verify("all the text", sum(map(len, parts)) > count * 1000, True)
    return min(seconds)


def old_rollouts(bench):
    count = bench.scaled(OLD_ROLLOUTS)
    with Stage(bench.broker, partitions=1) as stage:
        (home := stage.directory / "home" / "sessions").mkdir(parents=True)
        for number in range(count):
            add_old_rollout(home, number)
        with following(stage, home.parent) as process:
            wait_until(lambda: stage.ends("raw")[0] >= count, "the old rollouts", 600)
            before = sum(psutil.Process(process.pid).cpu_times()[:2])
            time.sleep(IDLE_SECONDS)
            share = (sum(psutil.Process(process.pid).cpu_times()[:2]) - before) / IDLE_SECONDS
            start = time.monotonic()
            add_old_rollout(home, count)
            wait_until(lambda: stage.ends("raw")[0] > count, "the new rollout")
            yield at_most(f"publish --follow with {count:,} old rollouts: CPU while idle", 100 * share, 5, "%")
            yield at_most("From a new file to the raw topic", time.monotonic() - start, 2, " s")
