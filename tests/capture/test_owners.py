"""A thread has one owner for life."""

import json
import os
import shutil
import sqlite3
import stat
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from itemfold.capture.files import expand, read_records
from itemfold.capture.losses import Losses
from itemfold.capture.owners import Owner, OwnerFiles, owners_folder
from itemfold.capture.publisher import Connection, Publisher
from itemfold.capture.rollouts.reader import Report
from itemfold.capture.spooling.spool import Spool, spool_folder
from itemfold.errors import ItemfoldError
from tests.capture.oracle import Agent, Folded, as_shown
from tests.capture.support import line, notification, outgoing, raw_item, read_lines, request
from tests.capture.test_bindings import opened
from tests.capture.test_rollouts import ROLLOUTS
from tests.support.appserver import DEFAULT_MODEL, AppServer, say
from tests.support.deployment import ITEMFOLD, itemfold
from tests.support.release import latest_release
from tests.support.waiting import wait_until

ANN, BOB = {"tenant": "ann"}, {"tenant": "bob"}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


def publisher_at(home, destination, **settings):
    publisher = Publisher(destination, **settings)
    publisher.observe("client", line(request(0, "initialize")))
    publisher.observe("server", line({"id": 0, "result": {"codexHome": str(home)}}))
    return publisher


def resumed(publisher, thread, **binding):
    opened(publisher, 9, thread, "thread/resume", {"threadId": thread}, **binding)


def owners(records):
    return {Owner.of_record(record) for record in records}


def owner_of_text(out, text):
    (owner,) = owners(record for record in read_records([out]) if text.encode() in record.value)
    return owner


def test_a_new_process_finds_the_owner_of_a_thread_and_of_its_forks(tmp_path, out):
    with publisher_at(tmp_path, out) as first:
        opened(first, 1, "a", session=17, labels={"user": 4711, "paid": True})
        opened(first, 2, "f", "thread/fork", {"threadId": "a"}, "a")
        first.labels("17", {"plan": "gold"})
    with publisher_at(tmp_path, tmp_path / "later.jsonl", session="default") as second:
        opened(second, 1, "g", "thread/fork", {"threadId": "f"}, "f")
        resumed(second, "a")

    labels = {"user": "4711", "paid": "true", "plan": "gold"}
    assert owners(read_records([tmp_path / "later.jsonl"])) == {Owner.of("17", labels)}
    assert {stat.S_IMODE(file.stat().st_mode) for file in owners_folder(tmp_path).iterdir()} == {0o600}


def test_the_spool_remembers_an_owner_where_the_home_cannot(tmp_path, gate):
    connection, settings = Connection(gate.address), {"spool_dir": str(tmp_path)}
    for binding in ({"session": "s", "labels": ANN}, {}):
        publisher = publisher_at(tmp_path / "elsewhere", connection, **settings)
        resumed(publisher, "a", **binding)
        publisher.close(0)

    with closing(Spool(spool_folder(connection, tmp_path))) as spool:
        assert owners(spool.head(0, 10**6)[1]) == {Owner.of("s", ANN)}


def test_an_owner_is_forgotten_long_after_the_last_rollout_that_needs_it(tmp_path, out):
    root, fork, gone, moved = (str(uuid.uuid4()) for _ in range(4))
    folder, owner = owners_folder(tmp_path), Owner.of("s", ANN)
    files = OwnerFiles([folder])
    for thread, its_root in ((root, root), (fork, root), (gone, gone)):
        files.remember(thread, its_root, owner)
    files.remember(gone, gone, owner.confirmed(None, {"plan": "gold"}))
    (folder / "pruned").touch()
    for file in folder.iterdir():
        os.utime(file, (0, 0))
    files.remember(moved, moved, owner)
    (tmp_path / "archived_sessions").mkdir()
    (tmp_path / "archived_sessions" / f"rollout-1-{fork}.jsonl.zst").touch()

    with publisher_at(tmp_path, out):
        wait_until(lambda: not files.find(gone), "the owner to go")
        wait_until(lambda: all(file.stat().st_mtime for file in folder.iterdir()), "the others to be renewed")

    assert {file.name for file in folder.glob("*.json")} == {f"{thread}.0.json" for thread in (root, fork, moved)}


def test_of_many_writers_at_once_the_first_wins(tmp_path):
    def claim(number):
        return OwnerFiles([tmp_path / "owners"]).remember("t", "t", Owner.of("s", {"tenant": str(number)}))

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(claim, range(40)))) == 1


@pytest.mark.parametrize("method", ["thread/resume", "thread/fork"])
@pytest.mark.parametrize(
    ("binding", "tap_labels"),
    [({"session": "other"}, {}), ({"labels": BOB}, {}), ({}, BOB), ({"sesion": "x"}, {}), ({"labels": {"a": []}}, {})],
)
def test_a_binding_that_cannot_be_honoured_raises_and_reveals_nothing(tmp_path, out, method, binding, tap_labels):
    with publisher_at(tmp_path, tmp_path / "first.jsonl") as first:
        opened(first, 1, "a", session="secret", labels=ANN)
    with publisher_at(tmp_path, out, labels=tap_labels) as second, pytest.raises(ItemfoldError) as refusal:
        second.observe("client", line(request(1, method, threadId="a", config={"itemfold": binding})))

    assert "secret" not in str(refusal.value)
    assert "ann" not in str(refusal.value)
    assert out.read_bytes() == b""


@pytest.mark.parametrize("config", [{"itemfold": "s"}, {"itemfold.session": "s"}, {"itemfold": {"session": True}}])
def test_the_tap_answers_a_refused_request_and_passes_on_the_rest(out, config):
    refused, passed = line(request("é", "thread/start", config=config)), line(request(2, "thread/start"))

    done = itemfold("tap", "--out", out, "cat", input=refused + passed, text=False)

    reply, echo = done.stdout.splitlines(keepends=True)
    assert (json.loads(reply)["id"], json.loads(reply)["error"]["code"], echo) == ("é", -32602, passed)


def test_an_unannounced_thread_is_never_guessed_into_a_tenants_session(tmp_path, out):
    with publisher_at(tmp_path, out, session="rest") as publisher:
        opened(publisher, 1, "a", session="ann", labels=ANN)
        opened(publisher, 2, "b", session="bob", labels=BOB)
        publisher.observe("server", line(notification("turn/started", "b", turn={"id": "1"})))
        for thread in ("child", "stranger"):
            publisher.observe("server", line(raw_item(f"by {thread}", thread)))
        spawn = {"type": "subAgentActivity", "id": "c", "agentThreadId": "child"}
        publisher.observe("server", line(notification("item/completed", "a", item=spawn)))

    assert owner_of_text(out, "by child") == Owner.of("ann", ANN)
    assert owner_of_text(out, "by stranger") == Owner("stranger")


def test_a_harness_message_has_its_owners_labels_or_raises(tmp_path, out):
    with publisher_at(tmp_path, out) as publisher:
        opened(publisher, 1, "a", session="s", labels=ANN)
        publisher.item("s", say("first"))
        opened(publisher, 2, "b", session="s", labels=BOB)
        with pytest.raises(ItemfoldError, match="several owners"):
            publisher.session_closed("s")
        publisher.session_closed("s", thread_id="a")
        publisher.item("s", say("second"))

    assert owner_of_text(out, "first") == owner_of_text(out, "sessionClosed") == Owner.of("s", ANN)
    assert owner_of_text(out, "second") == Owner.of("s", BOB)


@pytest.mark.parametrize("group", [1, 2, 9])
def test_each_owner_has_a_chain_and_a_close_ends_only_its_own(tmp_path, group):
    steps = [(ANN, "link"), (BOB, "link"), (ANN, "link"), (ANN, "end"), (ANN, "link"), (BOB, "link")]
    steps += [(None, "end"), (ANN, "link"), (BOB, "link")]
    batch = [outgoing("s", role, labels, number) for number, (labels, role) in enumerate(steps)]
    with closing(Spool(tmp_path)) as spool:
        for start in range(0, len(batch), group):
            spool.append(batch[start : start + group])

    records = [each.record for each in batch]
    assert [record.previous for record in records] == ["none", "none", "0", "2", "none", "1", "none", "none", "none"]


def test_a_recordings_chains_go_on_by_owner_in_the_next_process(out):
    for labels in (ANN, BOB, ANN):
        with Publisher(out, session="s", labels=labels) as publisher:
            publisher.item("s", say("hello"))
    ann, bob, again = read_lines(out)

    assert (bob["previous"], again["previous"]) == ("none", f"0@{ann['connection']}")


def test_losses_and_torn_lines_keep_their_labels(tmp_path, out):
    labels = {"a": "b", "previous": "x", "message": 'é"}'}
    with Publisher(str(out), session="s", labels=labels, max_record_bytes=1024) as publisher:
        publisher.observe("server", line(raw_item("x" * 2000)))
    out.write_bytes(out.read_bytes() + out.read_bytes()[:120])
    Losses(tmp_path, "lost.").note(Owner.of("s", labels))

    assert owners(read_records([out])) == Losses(tmp_path, "lost.").owners() == {Owner.of("s", labels)}


def test_the_latest_releases_spool_keeps_its_records_and_chains(tmp_path, gate):
    tap = "tap", "--session", "s", "--spool-dir", tmp_path, "--bootstrap-servers", gate.address, "--flush-seconds", "0"
    for program, labels in ((latest_release(tmp_path), ()), ([ITEMFOLD], ()), ([ITEMFOLD], ("--label", "tenant=ann"))):
        subprocess.run([*program, *tap, *labels, "cat"], input=line(raw_item("hi")), check=True, capture_output=True)

    folder = spool_folder(Connection(gate.address), tmp_path)
    with closing(Spool(folder)) as spool, closing(sqlite3.connect(folder / "spool.sqlite")) as database:
        old, new, labelled = spool.head(0, 10**6)[1]
        assert database.execute("PRAGMA user_version").fetchone() == (2,)
    assert (old.labels, new.previous, labelled.labels) == (None, f"0@{old.connection}", ANN)


@pytest.fixture
def home(tmp_path):
    shutil.copytree(ROLLOUTS / "0.169.0", tmp_path / "home/sessions")
    return tmp_path / "home"


def backfill(home, **options):
    return list(read_records(expand([home]), **options))


def test_a_backfill_remembers_beside_the_spool_and_a_contradiction_loses_nothing(tmp_path, home):
    memory, report = {"beside_spool": tmp_path / "owners"}, Report()
    first = backfill(home, session="s", labels=ANN, **memory)
    root = first[0].connection.removeprefix("rollout:")

    assert backfill(home, labels=BOB, report=report, **memory) == []
    assert "another value for the label `tenant`" in report.bad_files[0]
    assert first[0] not in backfill(home, sessions={root: "other"}, report=report, **memory)
    assert backfill(home, session="default", **memory) == first
    assert not (home / "itemfold").exists()


@pytest.mark.codex
def test_a_fork_of_a_fork_in_an_older_home_belongs_with_its_root(tmp_path, out):
    with Agent(DEFAULT_MODEL) as model:
        with AppServer(tmp_path, model, raw=False) as server:
            thread = root = server.start_thread()
            for _ in range(2):
                server.turn(thread, "hello")
                thread = server.request("thread/fork", threadId=thread)["thread"]["id"]
            server.turn(thread, "hello")
            server.stop()
        with AppServer(tmp_path, model, wrapper=(ITEMFOLD, "tap", "--out", out, "--"), raw=False) as server:
            server.request("thread/resume", threadId=thread)
            server.turn(thread, "again")
            server.stop()

    assert owners(read_records([out])) == owners(backfill(server.home)) == {Owner(root)}


@pytest.mark.codex
@pytest.mark.parametrize(("raw", "ephemeral"), [(False, False), (True, False), (True, True)])
def test_a_thread_that_goes_on_after_a_close_has_its_labels_and_its_past(tmp_path, out, raw, ephemeral):
    with Agent(DEFAULT_MODEL) as model, AppServer(tmp_path, model, raw=raw) as server, Publisher(out) as publisher:

        def catch_up():
            for text in [server.transcript.pop(0) for _ in range(len(server.transcript))]:
                message = json.loads(text)
                publisher.observe("client" if "id" in message and "method" in message else "server", text)

        thread = server.start_thread(ephemeral=ephemeral, config={"itemfold": {"session": "s", "labels": ANN}})
        server.turn(thread, "before")
        catch_up()
        publisher.session_closed("s")
        server.turn(thread, "after")
        catch_up()

    history = Folded(out).served()
    assert owners(read_records([out])) == {Owner.of("s", ANN)}
    assert history["verdict"] == ("incomplete" if ephemeral else "complete")
    assert ephemeral or as_shown(history) == model.last_conversation()


def test_a_reused_id_takes_nothing_from_the_owner_that_closed_it(tmp_path, out):
    with publisher_at(tmp_path, out) as publisher:
        opened(publisher, 1, "a", session="s", labels=ANN)
        publisher.session_closed("s")
        publisher.labels("s", BOB)
        publisher.item("s", say("for bob"))
        opened(publisher, 2, "b", session="s")

    assert owner_of_text(out, "for bob") == owner_of_text(out, "in b") == Owner.of("s", BOB)
    assert OwnerFiles([owners_folder(tmp_path)]).find("a") == ("a", Owner.of("s", ANN))
