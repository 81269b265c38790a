"""The AsyncAPI document, as the AsyncAPI project's own parser reads it. Needs Node.js and npm."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from schemas.generate import FOLDER
from tests.support.npm import node_environment

pytestmark = pytest.mark.deploy

PARSER_VERSION = "3.6.6"


@pytest.fixture(scope="module")
def parse():
    env = node_environment("@asyncapi/parser", PARSER_VERSION)

    def report(folder):
        command = ["node", Path(__file__).with_name("parse_asyncapi.cjs"), folder / "asyncapi.json"]
        return json.loads(subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout)

    return report


def test_the_parser_accepts_the_document_and_finds_payloads_and_headers(parse):
    report = parse(FOLDER)

    assert report["complaints"] == []
    assert len(report["channels"]) == 6
    assigned, closed = report["channels"]["{prefix}.identities"]
    assert (assigned["name"], closed["name"]) == ("identity.assigned", "session.closed")
    assert "public_id" in assigned["required"]
    assert {"traceparent", "ce_id"} <= set(assigned["headers"])
    assert "sequence" in report["channels"]["{prefix}.raw"][0]["headers"]


@pytest.mark.parametrize(
    ("file", "right", "wrong"),
    [
        ("asyncapi.json", '"action": "receive"', '"action": "listen"'),
        ("asyncapi.json", "definitions/ItemAdded", "definitions/ItemMissing"),
        ("asyncapi.json", '"delete"', '"forget"'),
        ("items.schema.json", '"type": "integer"', '"type": "whole"'),
    ],
)
def test_the_parser_refuses_a_broken_document(parse, tmp_path, file, right, wrong):
    broken = shutil.copytree(FOLDER, tmp_path / "schemas")
    (broken / file).write_text((broken / file).read_text().replace(right, wrong))

    assert parse(broken)["complaints"]
