"""The session that the stored fixtures hold. `python -m tests.state.stories` writes the current format's."""

import json
from pathlib import Path

from itemfold.state.format import FORMAT
from tests.cache.stories import assistant, call, output, reasoning, user
from tests.core.chat import USAGE, Chat
from tests.core.simulation import CONTEXT

CALL = call("call_0", '{"q": "owl", "weight": 1.50}', id="fc_0")
LOG = [user("hi"), reasoning("rs_1"), CALL, output("call_0", id="fco_1"), assistant("ok", phase="final_answer")]


def fixture_path(version):
    return Path(__file__).with_name(f"format-{version}.json")


def load_fixture(version):
    return {
        bytes.fromhex(key): bytes.fromhex(value) for key, value in json.loads(fixture_path(version).read_text()).items()
    }


def up_to_the_middle_of_a_turn():
    """A session with something in every table, and every kind of row."""
    chat = Chat()
    chat.play(*CONTEXT, *LOG)
    chat.new_thread(forkedFromId="thread-1")
    chat.new_thread(model="small")
    chat.reply(chat.inject(*LOG))
    chat.echo(*LOG)
    chat.start_turn(user("again"), call("call_1"))
    chat.end_response("resp_1", USAGE)
    chat.ask(7, "call_1", connection="server-1", sequence=5)
    chat.raw(CALL, assistant("wait"))
    chat.inject(user("note"))
    return chat


if __name__ == "__main__":
    saved = up_to_the_middle_of_a_turn().saved
    with fixture_path(FORMAT).open("x") as file:
        print(json.dumps({key.hex(): value.hex() for key, value in saved.items()}, indent=1), file=file)
