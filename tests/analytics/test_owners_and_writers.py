"""Erasing one owner's epochs, usage after an erasure, and turns that move or end twice."""

import json
import shutil
from itertools import chain, count
from unittest.mock import patch

import pytest
from msgspec import to_builtins

from itemfold.analytics import delta, keys
from itemfold.analytics.warehouse import Warehouse
from itemfold.wire import events
from itemfold.wire.jsontext import encode_lines
from itemfold.wire.session_ids import diverted_id
from tests.analytics.support import crashing_at, everything, files_with, rows
from tests.analytics.test_tables import CHOICES
from tests.cache.stories import user
from tests.cli.support import run

NOON = 1_700_049_600_000


class Epoch:
    """Builds the events of one epoch."""

    def __init__(self, epoch, session="order-1"):
        self.epoch, self.session, self._numbers, self.labels = epoch, session, count(), {}

    def event(self, kind, **fields):
        number = next(self._numbers)
        return kind(session=self.session, epoch=self.epoch, seq=number, time_ms=NOON + number, **fields)

    def labelled(self, **labels):
        self.labels = labels
        return [self.event(events.SessionLabelled, labels=labels)]

    def turn(self, name, position, timeline="main"):
        where = {"timeline": timeline, "turn_id": name}
        item = {"revision": 0, "item_class": "history", "origin": "provider", "call_id": None, "orphan": False}
        item |= {"position": position, "item_id": f"item {name}", "response_id": None, "item": user(f"I am {name}")}
        response = {"thread_id": "t", "response_id": name, "key": name, "status": "completed", "model": "m"}
        response["labels"] = self.labels
        return [
            self.event(events.ItemAdded, **where, **item),
            self.event(events.ResponseCompleted, **where, **response, usage=events.Usage(total_tokens=10)),
        ]

    def end(self, name, status, tokens, **fields):
        fields |= {"timeline": "main", "thread_id": "t", "turn_id": name, "model": "m"}
        return [
            self.event(
                events.TurnCompleted, status=status, usage=tokens and events.Usage(total_tokens=tokens), **fields
            )
        ]

    def call(self, name):
        view = {"type": "commandExecution", "id": name, "exitCode": 3}
        return [self.event(events.Activity, method="item/completed", params={"item": view})]

    def move(self, timeline, position, turns, moved_to, moved_position):
        fields = {"timeline": timeline, "position": position, "moved_to": moved_to, "moved_position": moved_position}
        return [self.event(events.ItemsRetracted, reason="superseded", turn_ids=turns, **fields)]

    def erasure(self, *epochs, **labels):
        """On `items`, and on `activity`."""
        only = events.ErasureScope(labels, list(epochs))
        params = {"reason": "erased", "only": to_builtins(only)}
        own = self if self.epoch in epochs else Epoch("erasure", self.session)  # As the operator announces it.
        on_items = own.event(events.SessionClosed, reason="erased", only=only)
        return [on_items], [own.event(events.Activity, method=events.CLOSED_METHOD, params=params)]

    def metered(self, key):
        fields = {"status": "completed", "model": "m", "labels": {"tenant": "a", "user": "zoe"}}
        return [self.event(events.ResponseMetered, key=key, usage=events.Usage(total_tokens=10), **fields)]


def commit(tables, *batches):
    for batch in batches:
        Warehouse(str(tables), create=True).commit(batch, {"source": 1}, CHOICES)
    return everything(tables)


def after_each_crash(tmp_path, before, batch):
    """The tables, when the batch comes again in two parts after a crash before each of its commits."""
    commit(tmp_path / "before", before)
    for number in range(5):
        tables = shutil.copytree(tmp_path / "before", tmp_path / str(number))
        with crashing_at(number) as crashed:
            commit(tables, batch)
        yield commit(tables, batch[:-1], batch[-1:]) if crashed else everything(tables)
        if not crashed:
            return


@pytest.mark.parametrize(
    ("order", "is_named", "at_once"),
    [("iIaA", True, False), ("iIaA", False, True), *((order, False, False) for order in ("iIaA", "aAiI", "iaAI"))],
)
def test_an_erasure_takes_one_tenants_epochs_however_the_topics_interleave(tmp_path, order, is_named, at_once):
    """`i` and `a` are events on `items` and on `activity`, and `I` and `A` the erasure on each."""
    a, b = Epoch("first"), Epoch("second")
    steps = {"i": a.labelled(tenant="a") + a.turn("zoe", 0), "a": a.call("zoe's") + b.call("bob's")}
    steps["I"], steps["A"] = b.erasure(*["first"] * is_named, tenant="a")
    b_begins = Epoch("second").labelled(tenant="b") + b.turn("bob", 0)
    batches = [*map(steps.get, order), b_begins, [*chain(*b.erasure(tenant="a"))]]
    tables = commit(tmp_path, *([[*chain(*batches)]] if at_once else batches))

    owners = {
        name: sorted((row["epoch"] or "", row["labels"]["tenant"]) for row in own) for name, own in tables.items()
    }
    assert owners == {name: [("", "a")] * (name == "responses") + [("second", "b")] for name in tables}
    assert tables["tool_calls"][0]["exit_code"] == 3 and not files_with("I am zoe", tmp_path)


def test_an_erasure_by_label_survives_a_crash(tmp_path):
    a, b = Epoch("first"), Epoch("second")
    before = a.labelled(tenant="a") + a.turn("zoe", 0) + b.labelled(tenant="b") + b.turn("bob", 0)
    for tables in after_each_crash(tmp_path, before, a.turn("zoe again", 1) + b.erasure(tenant="a")[0]):
        assert [[row["epoch"] for row in tables[name]] for name in ("sessions", "turns", "items")] == [["second"]] * 3
        assert sorted(row["labels"]["tenant"] for row in tables["responses"]) == ["a", "a", "b"]


def test_a_diverted_session_is_a_session_of_its_own(tmp_path):
    a, b = Epoch("first"), Epoch("second", diverted_id("order-1", {"tenant": "b"}))
    tables = commit(tmp_path, a.turn("zoe", 0) + b.turn("bob", 0), [a.event(events.SessionClosed, reason="erased")])
    assert [row["session"] for row in tables["items"]] == [b.session]


def test_usage_after_an_erasure_is_kept_like_that_before_it_and_counts_once(tmp_path):
    a = Epoch("first")
    told = a.labelled(tenant="a", user="zoe") + a.turn("before", 0) + a.erasure("first")[0]
    later = a.metered("before") + a.metered("after") + a.metered("after")
    tables = commit(tmp_path / "tables", told, later, later)
    one, other = ({**row, "key": None} for row in tables.pop("responses"))
    assert one == other and (one["session"], one["labels"]) == (None, {"tenant": "a"}) and not any(tables.values())

    (tmp_path / "out").mkdir()
    (tmp_path / "out/items.jsonl").write_bytes(encode_lines(told + later))
    for paths in (["out"], ["tables"], ["out", "tables"]):
        done = run("usage", *(tmp_path / path for path in paths), "--by", "label:tenant", "--format", "json")
        assert [(row["label:tenant"], row["total_tokens"]) for row in json.loads(done.stdout)["rows"]] == [("a", 20)]


def test_superseded_turns_move_and_stay_billed_wherever_a_commit_is_cut_short(tmp_path):
    a = Epoch("first")
    before = a.turn("1", 0) + a.turn("2", 1) + a.turn("3", 2)
    batch = a.move("main", 1, ["2", "3"], "branch", 0) + a.turn("4", 1) + a.move("branch", 1, ["3"], "main", 2)
    for tables in after_each_crash(tmp_path, before, batch):
        assert [(row["place"], row["timeline"], row["position"], row["text"][-1]) for row in tables["items"]] == [
            ("first/branch/0", "branch", 0, "2"),
            ("first/main/0", "main", 0, "1"),
            ("first/main/1", "main", 1, "4"),
            ("first/main/2", "main", 2, "3"),
        ]
        for name in ("turns", "responses"):
            assert [row["timeline"] for row in tables[name]] == ["main", "branch", "main", "main"]
        assert not any(row["retracted"] for row in tables["turns"])


@pytest.mark.parametrize("tokens", [5, None])
def test_the_later_end_of_a_turn_wins(tmp_path, tokens):
    a = Epoch("first")
    first = a.turn("1", 0) + a.end("1", "interrupted", 10)
    second = a.end("1", "completed", tokens, earlier_usage=events.Usage(total_tokens=10))
    (turn,) = commit(tmp_path, first, second, first + second)["turns"]
    assert (turn["status"], turn["total_tokens"], turn["duration_ms"]) == ("completed", 10 + (tokens or 0), 3)


def test_a_commit_reads_no_past_response_or_session_and_still_counts_each_response_once(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "_MOST_UNSORTED", 0)
    commit(tmp_path, Epoch("old", "old").turn("1", 0))
    warehouse = Warehouse(str(tmp_path))
    warehouse.commit(Epoch("a", "a").turn("2", 0), {}, CHOICES)
    with patch.object(delta.DeltaTable, "to_pyarrow_dataset", side_effect=AssertionError):
        new = Epoch("b", "b")
        warehouse.commit(new.turn("1", 0) + new.turn("2", 1) + new.turn("3", 2), {}, CHOICES)
    assert [row["session"] for row in rows(tmp_path, "responses")] == ["old", "a", "b"]
