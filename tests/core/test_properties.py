"""What holds for any session. The ledger also checks that no provider's id shows in `items` or `activity`."""

import json
import random

import pytest

from itemfold import Settings
from tests.core.chat import IDLE, Chat, Wire
from tests.core.mutation import fold_damaged
from tests.core.simulation import Simulation, meaning
from tests.core.test_recordings import CASES, messages_of


@pytest.mark.parametrize("seed", range(120))
def test_the_history_is_the_log_and_another_rebuild_adds_nothing(seed):
    chat = Chat(restoring=False)
    session = Simulation(chat, seed).run(turns=6)

    assert list(map(meaning, chat.history)) == list(map(meaning, session.log))
    assert chat.ledger.pairing() == session.pairing
    added = chat.of("item.added")

    session.rebuild()

    assert chat.of("item.added") == added
    assert chat.of("item.revised") == chat.of("timeline.incomplete") == []
    assert chat.gauges == IDLE


@pytest.mark.parametrize("seed", range(500, 530))
def test_replacing_the_history_with_itself_keeps_every_public_id(seed):
    chat = Chat(restoring=False)
    session = Simulation(chat, seed).run(turns=4)
    before = [(event["item_id"], event["call_id"]) for event in chat.ledger.timelines["main"]]

    chat.harness("historyReplaced", items=session.log)

    assert [(event["item_id"], event["call_id"]) for event in chat.ledger.timelines["main"]] == before


@pytest.mark.parametrize("seed", range(600, 630))
def test_a_rebuild_from_the_last_few_turns_overwrites_nothing(seed):
    chat = Chat(restoring=False)
    session = Simulation(chat, seed).run(turns=5)
    before = chat.history
    prompts = [position for position, item in enumerate(session.log) if item.get("role") == "user"]
    del session.log[: session.rng.choice(prompts or [0])]

    session.rebuild()

    assert chat.history[: len(before)] == before


@pytest.mark.parametrize("seed", range(1000, 1012))
def test_saving_and_restoring_between_any_two_records_changes_no_byte(seed):
    chat = Chat(restoring=True)
    Simulation(chat, seed).run(turns=4)

    chat.harness("sessionClosed")

    assert list(chat.saved) == [b"checkpoint"]


@pytest.mark.parametrize("seed", range(2000, 2010))
def test_no_public_id_is_reissued_where_the_providers_ids_are_all_the_same(seed):
    chat = Chat(restoring=False)
    Simulation(chat, seed).run(turns=3)
    chat.harness("sessionClosed")
    once = chat.of("identity.assigned", "public_id")

    def ids(times=1, settings=None, **options):
        wire = Wire(settings, restoring=False, **options)
        for record in chat.records * times:
            wire.fold(record.value)
        return wire.of("identity.assigned", "public_id")

    everywhere = ids(times=2) + ids(session="another") + ids(settings=Settings(namespace="another"))

    assert ids() == once
    assert len(set(everywhere)) == len(everywhere) == 4 * len(once)


@pytest.mark.parametrize("seed", range(3000, 3040))
def test_damaged_sessions_never_raise_break_no_invariant_and_leave_nothing_behind(seed):
    chat, rng = Chat(restoring=False), random.Random(seed)
    Simulation(chat, seed).run(turns=3)
    messages = [json.loads(record.value) for record in chat.records]

    wire = fold_damaged(messages if seed % 3 else messages_of(*rng.choice(CASES)), rng, restoring=seed % 2)

    assert set(wire.gauges.values()) == {0}
    assert wire.saved is None or list(wire.saved) == [b"checkpoint"]
