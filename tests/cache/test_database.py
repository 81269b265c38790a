"""The file on disk: what leaves it, and which formats open."""

import random
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from itemfold.cache.database import FILE_NAME, open_database, size_bytes
from itemfold.cache.history import Histories
from itemfold.cache.store import Store
from itemfold.errors import ItemfoldError
from tests.cache.stories import Story, apply, call, output, user


def test_no_fragment_of_an_erased_session_stays_among_the_open_ones(tmp_path):
    rng = random.Random(3)  # With this seed, secure_delete alone leaves text of three sessions behind.
    stories = [Story(str(number), str(number)) for number in range(400)]
    with open_database(tmp_path) as database:
        store = Store(database)
        for oldest in range(370):
            with database:
                for story in rng.choices(stories[oldest : oldest + 30], k=25):
                    added = story.add({"type": f"<said by {story.session}>" * rng.choice([1, 2, 3, 8, 40])})
                    apply(store, [("items", added)])
                if oldest % 4:
                    stories[oldest].close("erased")
                    apply(store, [("items", stories[oldest].items[-1])])
        store.erase_deleted_text()

        found = {
            int(name) for file in tmp_path.iterdir() for name in re.findall(rb"<said by (\d+)>", file.read_bytes())
        }
    assert {number for number in found if number < 370} == {n for n in range(0, 370, 4) if stories[n].items}


def test_a_history_that_is_replaced_again_and_again_takes_no_more_room():
    story = Story()
    items = story.says(*["text" * 500] * 50)
    with open_database() as database:
        apply(Store(database), story.records())
        before = size_bytes(database)
        for _ in range(10):
            story.retract(0, "replaced")
            for item in items:
                story.add_again(item)
        apply(Store(database), story.records())

        assert size_bytes(database) < before * 1.1


def test_format_1_still_opens_and_takes_new_events(tmp_path):
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as stored:
        stored.executescript(Path(__file__).with_name("cache-v1.sql").read_text())
    story = Story()
    story.add(output("call_0"), answers=story.add(call("call_0", id="fc_1")))
    story.branch("fork", "main", 2)
    story.says("new", timeline="fork")

    with open_database(tmp_path) as database:
        apply(Store(database), [("items", story.items[-1]), ("identities", story.identities[-1])])
        history = Histories(database).history("chat", "fork")

    assert (history.items, history.verdict) == ([call("call_0", id="fc_1"), output("call_0"), user("new")], "complete")


def test_a_newer_format_is_refused(tmp_path):
    with open_database(tmp_path) as database:
        database.execute("PRAGMA user_version = 4")

    with pytest.raises(ItemfoldError, match="has format 4, and this itemfold reads up to 3"), open_database(tmp_path):
        pass


def test_a_damaged_file_is_named_and_left_alone(tmp_path):
    (tmp_path / FILE_NAME).write_bytes(b"not a database" * 100)

    with pytest.raises(ItemfoldError, match="is damaged"), open_database(tmp_path):
        pass
    assert (tmp_path / FILE_NAME).read_bytes() == b"not a database" * 100


def test_only_its_owner_can_read_the_cache(tmp_path):
    with open_database(tmp_path):
        assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}
