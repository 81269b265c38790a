"""What changes with every record is stored in one small record."""

from contextlib import closing

from itemfold import StoredFolder
from itemfold.state.format import CHECKPOINT_KEY
from tests.cache.stories import user
from tests.core.chat import Chat, merge


def stream(chat, connection, *sequences):
    """Send deltas, and return their verdicts."""
    for sequence in sequences:
        chat.headers = {"connection": connection, "sequence": sequence, "timestamp_ms": 1000 + len(chat.records)}
        chat.notify("item/agentMessage/delta", turnId=chat.turn, itemId="msg", delta="word")
    return chat.verdicts[-len(sequences) :]


def test_a_delta_rewrites_only_the_counters_and_a_restored_folder_knows_it_again():
    with closing(StoredFolder()) as folder:
        chat = Chat(restoring=False, folder=folder)
        chat.start_turn(user("hi"))
        stream(chat, "tap", 0)
        saved = folder.take_changes()
        stream(chat, "tap", 1, 2)
        changes = folder.take_changes()

    assert [len(value) < 30 for key, value in changes.items() if key != CHECKPOINT_KEY] == [True]
    with closing(StoredFolder.restored(merge(saved, changes))) as chat.folder:
        assert stream(chat, "tap", 2, 3) == ["ignored", "emitted"]


def test_the_counters_stay_small_however_many_connections_have_been():
    with closing(StoredFolder()) as folder:
        chat, saved = Chat(restoring=False, folder=folder), {}
        chat.start_turn(user("hi"))
        for connection in range(60):
            stream(chat, str(connection), 0)
        for sequence in (1, 2):
            for connection in range(60):
                stream(chat, str(connection), sequence)
                saved = merge(saved, folder.take_changes())

    assert len(saved[min(key for key in saved if key != CHECKPOINT_KEY)]) < 40
    with closing(StoredFolder.restored(saved)) as chat.folder:
        assert all(stream(chat, str(connection), 2, 3) == ["ignored", "emitted"] for connection in range(60))
