"""Tokens and dollars."""

import csv
import json
from pathlib import Path

import pytest

from tests.analytics.support import exported, files_with, recording
from tests.cache.live import labelled_chat
from tests.cache.stories import user
from tests.cli.support import run
from tests.support.deployment import itemfold

ROLLOUTS = Path(__file__).parents[1] / "capture/rollouts/0.169.0"
LATE_ON_DECEMBER_1 = 1_796_167_800_000
TOKENS = {"inputTokens": 100_000, "cachedInputTokens": 50_000, "cacheWriteInputTokens": 20_000, "outputTokens": 1000}


def spent(folder, *responses, **labels):
    """A recording with a turn for each `(model, tier, usage)`."""
    chat = labelled_chat("s")
    chat.new_thread()
    for model, tier, usage in responses:
        chat.notify("thread/settings/updated", threadSettings={"model": model, "serviceTier": tier})
        chat.start_turn()
        params = {"threadId": chat.thread, "turnId": chat.turn, "usage": usage}
        chat.fold({"method": "rawResponse/completed", "params": params, "emittedAtMs": LATE_ON_DECEMBER_1})
    chat.harness("labels", labels=labels)
    return recording(folder / "in.jsonl", chat)


def usage(*arguments):
    return json.loads(run("usage", *arguments, "--format", "json").stdout)


def test_rollouts_the_output_of_fold_and_tables_agree_and_together_count_once(tmp_path):
    (home := tmp_path / "home").mkdir()
    for path in ROLLOUTS.iterdir():
        (home / path.name).write_bytes(path.read_bytes().replace(b"context>(cut)", b"context><cwd>/srv/shop</cwd>"))
    tables, by = exported(tmp_path, home, flags=["--text"]), ("--by", "day", "--by", "session", "--by", "project")
    report = usage(home, *by)
    assert report["total"]["dollars"] > 0
    assert {(row["project"], row["title"]) for row in report["rows"]} == {
        ("/srv/shop", "earlier question"),
        ("/srv/shop", "hello"),
    }
    for paths in ([tmp_path / "out"], [tables], [tables, home, tmp_path / "out"]):
        assert usage(*paths, *by) == report


def test_two_tenants_of_one_session_id_each_have_their_own_project_and_title(tmp_path):
    def conversation(tenant, *items, name=None):
        chat = labelled_chat("order-1", tenant=tenant)
        chat.thread = f"{tenant} {len(items)}"
        chat.start_turn(*items)
        chat.end_response(usage=TOKENS | {"totalTokens": 1})
        chat.notify("thread/name/updated", threadName=name)
        chat.harness("sessionClosed")
        return chat

    def at(folder):
        return user(f"<environment_context>\n<cwd>{folder}</cwd>\n</environment_context>")

    acme = conversation("acme", at("/srv/R&amp;D"), user("=Fix\nthe build"), user("now"))
    bolt = conversation("bolt", at("/srv/shop"), user("Add a cart"), name="Cart")
    source = recording(tmp_path / "in.jsonl", acme, conversation("acme", user("go on")), bolt)
    by = "--by", "project", "--by", "session", "--by", "label:tenant"

    def found(path):
        return [(r["project"], r["title"], r["label:tenant"], r["responses"]) for r in usage(path, *by)["rows"]]

    wanted = [("/srv/R&D", "=Fix the build", "acme", 2), ("/srv/shop", "Cart", "bolt", 1)]
    assert found(source) == wanted
    assert found(exported(tmp_path / "text", source, flags=["--text"])) == wanted
    plain = exported(tmp_path / "plain", source)
    assert [row[:2] for row in found(plain)] == [("/srv/R&D", None), ("/srv/shop", None)]
    assert not files_with("Cart", plain) and not files_with("the build", plain)
    header, first, _ = csv.reader(run("usage", source, *by, "--format", "csv").stdout.splitlines())
    assert (header[3], header[-1], first[-1]) == ("responses", "title", "'=Fix the build")
    assert run("usage", source, *by).stdout.splitlines()[2].endswith("  Cart")


def test_cached_written_long_and_priority_tokens_have_their_own_prices(tmp_path):
    (tmp_path / "prices.toml").write_bytes(
        b"\xef\xbb\xbf[mine]\r\ninput = 10\r\ncached_input = 1\r\ncache_write = 20\r\noutput = 100\r\n"
        b'above.200000 = {input = 30, output = 0}\r\n["gpt-5.1@flex"]\r\ninput = 1\r\noutput = 0\r\n'
    )

    def dollars(*response):
        return usage(spent(tmp_path, response), "--prices", tmp_path / "prices.toml")["total"]["dollars"]

    assert dollars("mine", None, TOKENS) == pytest.approx(0.3 + 0.05 + 0.4 + 0.1)
    assert (dollars("mine", None, {"inputTokens": 300_000}), dollars("gpt-5.1", "flex", TOKENS)) == (9, 0.1)
    standard = dollars("gpt-6.1-sol", "default", TOKENS)
    assert dollars("gpt-6.1-sol", "priority", TOKENS) > standard
    assert dollars("gpt-6.1-sol", None, {name: 3 * count for name, count in TOKENS.items()}) > 3.1 * standard
    assert dollars("gpt-6.1-sol", None, TOKENS | {"cacheWriteInputTokens": 0}) < standard
    assert dollars("gpt-6.1-sol", None, TOKENS | {"cachedInputTokens": 0}) > standard


def test_an_unknown_model_or_tier_has_no_price_and_is_named(tmp_path):
    source = spent(tmp_path, ("gpt-5.1", None, TOKENS), ("gpt-5.1", "gold", TOKENS), ("gpt-99", None, TOKENS))
    known, unknown = usage(source)["rows"]
    assert (known["unpriced"], unknown["unpriced"], unknown["dollars"]) == (["gpt-5.1@gold"], ["gpt-99"], None)
    done = run("usage", source)
    assert "gpt-5.1@gold, gpt-99" in done.stderr
    assert [line[-5:] for line in done.stdout.splitlines()[2:]] == ["price", f"{known['dollars']:.4f}+"[-5:]]


def test_days_are_those_of_the_time_zone(tmp_path):
    source = spent(tmp_path, ("gpt-5.1", None, TOKENS))
    days = [usage(source, "--timezone", zone)["rows"][0]["day"] for zone in ("UTC", "Asia/Tokyo")]
    assert days == ["2026-12-01", "2026-12-02"]
    assert "2026-12-02" in itemfold("usage", source, env={"TZ": "Asia/Tokyo"}).stdout
    assert usage(source, "--timezone", "Asia/Tokyo", "--until", "2026-12-01")["rows"] == []


@pytest.mark.parametrize("label", ["=1+1", " @SUM(A1)", "-2", "007", "1e5"])
def test_a_label_stays_text_in_a_spreadsheet(tmp_path, label):
    source = spent(tmp_path, ("gpt-5.1", None, TOKENS), tenant=label, plain='a, "b"')
    printed = run("usage", source, "--by", "label:tenant", "--by", "label:plain", "--format", "csv").stdout
    assert list(csv.reader(printed.splitlines()))[1][:2] == [f"'{label}", 'a, "b"']
