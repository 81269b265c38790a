"""The benchmark's figures are worth something only if its workload is repeatable, realistic and rightly counted."""

import json
from dataclasses import replace

import pytest

from tests.bench.conversation import RAW_ITEM, recording
from tests.bench.folding import cost_of_fold, fold
from tests.bench.meter import BenchmarkError
from tests.bench.workload import MIXES, SHAPES, Shape, Workload

SMALL = Shape(sessions=6, at_once=3)


def messages(shape):
    return [json.loads(bytes(line.message)) for line in Workload(shape)]


def raw_items(shape):
    return [message["params"]["item"] for message in messages(shape) if message.get("method") == RAW_ITEM]


def forms(messages):
    """The fields of each kind of message, and of the item in it."""
    for message in messages:
        params = message.get("params", message.get("result", {}))
        yield message.get("method"), tuple(message), frozenset(params), frozenset(params.get("item", ()))


def test_the_seed_decides_every_byte():
    assert list(Workload(SMALL)) == list(Workload(SMALL))
    assert messages(SMALL) != messages(replace(SMALL, seed=2))


def test_every_message_has_a_form_that_a_real_server_or_its_client_sent():
    assert set(forms(messages(SMALL))) <= set(forms(recording()))


def test_the_repetitive_variant_gives_nothing_to_tell_items_apart_by():
    items = raw_items(replace(SMALL, repetitive=True))
    prompts = {item["content"][0]["text"] for item in items if item.get("role") == "user"}

    assert {item["call_id"] for item in items if "call_id" in item} == {"call_0"}
    assert {prompt for prompt in prompts if not prompt.startswith("<environment_context>")} == {"continue"}
    assert not any("id" in item for item in items)


@pytest.mark.parametrize("repetitive", [False, True], ids=["distinct ids", "call_0"])
@pytest.mark.parametrize("mix", MIXES)
def test_fold_gives_exactly_the_known_counts(tmp_path, mix, repetitive):
    shape = replace(SMALL, mix=mix, repetitive=repetitive)
    counts = Workload(shape).write(tmp_path / "workload.jsonl")

    _, events = fold(tmp_path / "workload.jsonl")

    assert len(raw_items(shape)) > 1.5 * counts.items, "there are echoes to drop"
    assert (events["item.added"], events["activity"]) == (counts.items, counts.activity)
    assert events["item.revised"] == events["dead_letter"] == events["timeline.started"] == 0


@pytest.mark.parametrize("shape", list(SHAPES)[1:])
def test_however_the_conversations_arrive_they_give_the_known_counts(tmp_path, shape):
    counts = Workload(replace(SMALL, **SHAPES[shape])).write(tmp_path / "workload.jsonl")

    _, events = fold(tmp_path / "workload.jsonl")

    assert (events["item.added"], events["activity"]) == (counts.items, counts.activity)
    assert events["timeline.incomplete"] == events["dead_letter"] == events["timeline.started"] == 0


def test_every_thread_of_the_tools_mix_has_a_tool_list_of_todays_size():
    sent = [message["params"] for message in messages(replace(SMALL, mix="tools")) if message["method"] == RAW_ITEM]
    lists = {params["threadId"]: params["item"] for params in sent if params["item"]["type"] == "additional_tools"}

    assert set(lists) == {params["threadId"] for params in sent}
    assert all(20_000 <= len(json.dumps(item, separators=(",", ":"))) <= 35_500 for item in lists.values())


def test_a_run_that_is_one_item_short_gives_no_figure(tmp_path):
    counts = Workload(SMALL).write(tmp_path / "workload.jsonl", records=500)

    with pytest.raises(BenchmarkError, match="expected"):
        cost_of_fold(tmp_path / "workload.jsonl", replace(counts, items=counts.items + 1))
