"""Sessions that two servers write at once, and the check that each timeline still had one writer at a time."""

import json
from collections import defaultdict
from functools import cache
from itertools import count

from tests.core.chat import Chat
from tests.core.ledger import Ledger
from tests.core.lifecycle.test_writers import ONE, THREE, TWO, Server
from tests.faults.outputs import Diverged

PREFIX = "rivals-"


def the_old_server_wakes(chat):
    old = Server(chat, "a").play(ONE)
    new = Server(chat, "b", *ONE)
    old.play(TWO)
    new.play(THREE)


def its_turn_comes_late(chat):
    old = Server(chat, "a").play(ONE)
    Server(chat, "b", *ONE).play(THREE)
    old.play(TWO)


def the_rebuild_lacks_its_turn(chat):
    Server(chat, "a").play(ONE).play(TWO)
    Server(chat, "b", *ONE).play(THREE)


STORIES = the_old_server_wakes, its_turn_comes_late, the_rebuild_lacks_its_turn
"""In each, `main` ends as turns one and three, and a branch as turns one and two."""


@cache
def told(story):
    story(chat := Chat(restoring=False))
    chat.harness("sessionClosed")
    return chat.records


def records():
    for number in count():
        for sequence, record in enumerate(told(STORIES[number % len(STORIES)])):
            headers = {"connection": record.connection, "sequence": str(sequence)}
            yield f"{PREFIX}{number}", record.value, headers


def check_one_writer(outputs, deployment):
    """Check every such session that has ended, and return how many there were."""
    ledgers = defaultdict(Ledger)
    for name in ("identities", "items"):
        for partition in range(deployment.partitions):
            for key, value, _ in outputs.get((deployment.topic(name), partition), ()):
                if key.startswith(PREFIX.encode()) and b'"session.closed"' not in value:
                    ledgers[key].take(name, json.loads(value))
    latest = max(ledgers, key=lambda key: (len(key), key), default=None)
    ended = {key: ledger for key, ledger in ledgers.items() if key != latest}
    for key, ledger in ended.items():
        histories = [ledger.history(timeline, whole=True) for timeline in ledger.timelines]
        if histories != [ONE + THREE, ONE + TWO]:
            raise Diverged(f"{key} has the timelines {histories}")
    return len(ended)
