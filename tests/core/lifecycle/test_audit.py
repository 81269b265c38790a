"""The order in which a server sent its items, held against the order of its timeline."""

import pytest

from tests.cache.stories import assistant, user
from tests.core.lifecycle.test_writers import ONE, THREE, TWO, Server

NOTE = [user("a note")]


@pytest.fixture
def misplacing(monkeypatch):
    """No rule moves what a rebuild has left out."""
    monkeypatch.setattr("itemfold.core.lifecycle.takeovers.begin_turn", lambda *_: None)


@pytest.mark.parametrize("added", [[], NOTE])
def test_a_turn_that_follows_items_which_its_model_never_saw_is_incomplete(chat, misplacing, added):
    Server(chat, "a").play(ONE).play(TWO)
    b = Server(chat, "b", *ONE, *added)
    assert chat.of("timeline.incomplete") == []
    b.play(THREE)
    assert (chat.history, chat.of("timeline.incomplete", "reason")) == (ONE + TWO + added + THREE, ["misplaced_item"])


@pytest.mark.parametrize("mend", ["revert", "replace"])
def test_the_mark_goes_with_the_misplaced_turn(chat, misplacing, mend):
    Server(chat, "a").play(ONE).play(TWO)
    with Server(chat, "b", *ONE).play(THREE):
        if mend == "revert":
            chat.reply(chat.request("thread/revert", beforeTurnId=chat.turn))
        else:
            chat.harness("historyReplaced", items=ONE + THREE)
    assert chat.of("timeline.filled", "reason") == chat.of("timeline.incomplete", "reason") == ["misplaced_item"]


@pytest.mark.parametrize(
    "replay", [TWO, NOTE + TWO, [*ONE, *NOTE, *TWO], [ONE[0], *TWO], NOTE], ids=lambda replay: str(len(replay))
)
def test_a_harness_may_trim_its_replay_and_put_items_of_its_own_into_it(chat, replay):
    Server(chat, "a").play(ONE).play(TWO)
    Server(chat, "b", *replay).play(THREE)
    assert (chat.history[-2:], chat.of("timeline.incomplete")) == (THREE, [])


@pytest.mark.parametrize(
    ("method", "items"), [("snapshot", [assistant("old", id="msg_old")]), ("historyReplaced", TWO + NOTE + ONE)]
)
def test_what_a_harness_states_between_two_turns_misplaces_nothing(chat, method, items):
    server = Server(chat, "a").play(ONE).play(TWO)
    chat.harness(method, items=items)
    server.play(THREE)
    assert (chat.history[-len(items) - 2 :], chat.of("timeline.incomplete")) == (items + THREE, [])


def test_unrelated_threads_of_one_server_may_take_turns(chat):
    first = Server(chat, "a").play(ONE)
    with Server(chat, "a").play(TWO):
        chat.reply(chat.inject(*NOTE))
        chat.echo(*NOTE)
    first.play(THREE)
    assert chat.of("timeline.incomplete") == []
