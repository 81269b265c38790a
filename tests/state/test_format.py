"""State that another release wrote, or that was damaged."""

import json
import os
import subprocess
import sys
from contextlib import closing

import pytest

from itemfold import ItemfoldError, Record, Settings, StoredFolder
from itemfold.state.format import FORMAT, CorruptState
from itemfold.wire.events import ItemAdded
from tests.cache.stories import call, user
from tests.cli.support import lines
from tests.core.chat import IDLE, Chat
from tests.core.simulation import CONTEXT
from tests.state.stories import CALL, LOG, load_fixture, up_to_the_middle_of_a_turn
from tests.support.release import latest_release

SAVED = load_fixture(FORMAT)


def use(saved):
    with closing(StoredFolder.restored(saved)) as folder:
        return folder.fold(Record("chat", b'{"method":"harness/sessionClosed"}'))


@pytest.mark.parametrize("version", [*range(1, FORMAT + 1), "1-more-fields"])
def test_every_stored_format_opens_whole_and_carries_on(version, request):
    chat = up_to_the_middle_of_a_turn()
    # From here on, the chat goes on from the fixture, and its ledger checks that ids and numbers follow on.
    chat.saved = load_fixture(version)
    chat.folder = StoredFolder.restored(chat.saved)
    request.addfinalizer(chat.folder.close)

    assert chat.ask(8, "call_1", connection="server-1", sequence=5) is None
    assert chat.answer(chat.of("activity", "params")[-1]["callId"])["id"] == 7
    chat.show("dynamicToolCall", "call_0")
    chat.raw(user("note"))
    chat.end_turn()
    log = [*LOG, user("again"), call("call_1"), chat.history[7], CALL, user("note")]
    chat.rebuild(*CONTEXT, *log)

    assert (chat.history, chat.of("item.revised"), chat.gauges) == (log, [], IDLE)
    chat.harness("sessionClosed")
    assert list(chat.saved) == [b"checkpoint"]


SCRIPT = """
import json, sys
from itemfold import Record, StoredFolder
folder = StoredFolder()
for offset, (session, message) in enumerate(json.load(sys.stdin)):
    folder.fold(Record(session, json.dumps(message).encode(), offset))
print(json.dumps({key.hex(): value.hex() for key, value in folder.take_changes().items() if value}))
"""


def test_what_the_latest_release_stored_keeps_its_long_items_erasures_and_writer(tmp_path):
    long, before = user("x" * 100_000), Chat(restoring=False)
    before.play(long)
    before.rebuild(long)
    before.play(user("by the second thread"))
    before.fold({"method": "harness/sessionErased"}, session="erased")
    latest_release(tmp_path)
    messages = json.dumps([(record.session, json.loads(record.value)) for record in before.records])
    env = os.environ | {"PYTHONPATH": str(tmp_path / "operators")}
    stored = subprocess.run(
        [sys.executable, "-c", SCRIPT], input=messages, env=env, capture_output=True, text=True, check=True
    )
    saved = {bytes.fromhex(key): bytes.fromhex(value) for key, value in json.loads(stored.stdout).items()}
    assert {value[0] for value in saved.values()} == {1}

    with closing(StoredFolder.restored(saved)) as folder:

        def added(thread, turn, item, session="chat"):
            params = {"threadId": thread, "turnId": turn, "item": item}
            events = folder.fold(
                Record(session, lines({"method": "rawResponseItem/completed", "params": params}), connection=thread)
            ).events
            return [event.timeline == "main" for _, event in events if isinstance(event, ItemAdded)]

        assert added("thread-1", "late", user("by the first thread")) == [False]
        assert added("thread-2", "next", user("by the second again")) == [True]
        assert added("thread-3", "auto-compact-0", long) == added("any", "turn", long, "erased") == []


def test_the_fixture_has_every_table():
    assert {key[-9] for key in SAVED if key != b"checkpoint"} == set(range(5))


def test_a_newer_format_is_refused():
    with pytest.raises(ItemfoldError, match=f"has format {FORMAT + 1}.*Run the release that wrote it"):
        use({key: bytes([FORMAT + 1]) + value[1:] for key, value in SAVED.items()})


def test_another_namespace_is_refused():
    with pytest.raises(ItemfoldError, match="under the namespace 'default', not 'other'"):
        StoredFolder.restored(SAVED, Settings(namespace="other"))


DAMAGE = {
    "a bit at the end": lambda value: value[:-1] + bytes([value[-1] ^ 1]),
    "a bit at the start": lambda value: value[:5] + bytes([value[5] ^ 0x40]) + value[6:],
    "cut short": lambda value: value[:-1],
    "emptied": lambda value: b"",
    "another key's value": lambda value: next(other for other in SAVED.values() if other != value),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damage_to_any_value_is_noticed(damage):
    for key, value in SAVED.items():
        with pytest.raises(CorruptState):
            use(SAVED | {key: damage(value)})


def test_the_loss_of_any_of_a_sessions_records_is_noticed():
    for key in SAVED.keys() - {b"checkpoint"}:
        with pytest.raises(CorruptState):
            use(SAVED | {key: None})
