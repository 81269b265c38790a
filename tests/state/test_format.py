"""State that another release wrote, or that was damaged."""

from contextlib import closing

import pytest

from itemfold import ItemfoldError, Record, Settings, StoredFolder
from itemfold.state.format import FORMAT, CorruptState
from tests.cache.stories import call, user
from tests.core.chat import IDLE
from tests.core.simulation import CONTEXT
from tests.state.stories import CALL, LOG, load_fixture, up_to_the_middle_of_a_turn

SAVED = load_fixture(FORMAT)


def use(saved):
    with closing(StoredFolder.restored(saved)) as folder:
        return folder.fold(Record("chat", b'{"method":"harness/sessionClosed"}'))


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_every_stored_format_opens_whole_and_carries_on(version):
    chat = up_to_the_middle_of_a_turn()
    # From here on, the chat checks each record's bytes against a folder that began from the fixture.
    chat.saved = load_fixture(version)
    head = chat.folder._sessions["chat"].head
    if version == 1:
        head.echoes = head.saved_bytes = 0  # The first release did not count them.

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
