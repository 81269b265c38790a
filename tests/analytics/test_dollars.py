"""Dollars in the table `responses`."""

import subprocess
from decimal import Decimal
from importlib.metadata import version

import pytest
from deltalake import DeltaTable

from itemfold.analytics.warehouse import Warehouse
from itemfold.errors import ItemfoldError
from itemfold.pricing.prices import LIST_PRICES
from tests.analytics.support import everything, exported, files_with, recording, rows
from tests.analytics.test_usage import ROLLOUTS, TOKENS, spent, usage
from tests.cli.support import run
from tests.core.chat import Chat
from tests.support.release import latest_release

LISTED = f"genai-prices {version('genai-prices')}"


def test_stored_dollars_change_only_when_asked_and_outlast_an_erasure(tmp_path):
    used, prices = TOKENS | {"totalTokens": 101_000}, tmp_path / "prices.toml"
    tables = exported(tmp_path, spent(tmp_path, ("gpt-5.1", None, used), ("mine", None, used)))

    def priced(*flags):
        assert run("export", tmp_path / "out", "--tables", tables, *flags).exit_code == 0
        return {row["model"]: (row["dollars"], row["price_list"]) for row in rows(tables, "responses")}

    listed = Decimal("0.07875"), LISTED
    assert priced() == {"gpt-5.1": listed, "mine": (None, None)}
    prices.write_text('[mine]\ninput = 0.000001\noutput = 0\n["gpt-5.1"]\ninput = 10\noutput = 0\n')
    own = (found := priced("--prices", prices))["mine"][1]
    assert found == {"gpt-5.1": listed, "mine": (Decimal("0.0000001"), own)} and own.startswith("own ")
    assert usage(tables)["total"]["dollars"] == 0.0787501
    assert usage(tables, "--prices", prices)["total"]["dollars"] == 1.0000001
    assert (found := priced("--prices", prices, "--reprice"))["gpt-5.1"] == (1, own)

    (erasing := Chat(session="s")).harness("sessionErased")
    exported(tmp_path, recording(tmp_path / "erase.jsonl", erasing))
    assert priced() == found and {row["session"] for row in rows(tables, "responses")} == {None}


def test_the_latest_releases_tables_are_read_as_they_are_and_an_export_prices_them(tmp_path):
    release, tables = latest_release(tmp_path / "release"), tmp_path / "tables"
    for arguments in (("fold", ROLLOUTS, "--out", tmp_path / "old"), ("export", tmp_path / "old", "--tables", tables)):
        subprocess.run([*release, *arguments], check=True, capture_output=True)
    before, report, rival = everything(tables), usage(tables, "--by", "project"), Warehouse(str(tables))
    settings = DeltaTable(tables / "responses").metadata().configuration
    assert "dollars" not in before["responses"][0] and everything(tables) == before

    assert run("export", tmp_path / "old", "--tables", tables).stdout == "exported 0 events\n"
    after = everything(tables)
    assert {name: [{c: row[c] for c in old[0]} for row in after[name]] for name, old in before.items()} == before
    assert float(sum(row["dollars"] or 0 for row in after["responses"])) == report["total"]["dollars"] > 0
    assert {row["price_list"] for row in after["responses"] if row["total_tokens"]} == {LISTED}
    assert settings.items() <= DeltaTable(tables / "responses").metadata().configuration.items()
    with pytest.raises(ItemfoldError, match="another process"):
        rival.upgrade(LIST_PRICES)

    session = after["sessions"][0]["session"]
    (erasing := Chat(session=session)).harness("sessionErased")
    exported(tmp_path, recording(tmp_path / "erase.jsonl", erasing))
    assert not files_with(session, tables) and usage(tables)["total"] == report["total"]
