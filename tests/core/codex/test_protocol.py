"""The newest server's own schema: every item type, server request and id field in it has been classed."""

import json
import re
import subprocess

import pytest

from itemfold.wire.codex.context import CONTEXT_TYPES, TRAJECTORY_TYPES
from itemfold.wire.codex.methods import is_activity
from itemfold.wire.codex.views import OF_RAW_ITEMS
from itemfold.wire.vocabulary import ITEM_TYPES
from tests.core.chat import Chat
from tests.core.ledger import ACTIVITY_ID_PATHS, values_at
from tests.support.appserver import codex_binary

pytestmark = pytest.mark.codex

OTHER_VIEWS = {
    *("hookPrompt", "functionCallOutput", "plan", "subAgentActivity"),
    *("enteredReviewMode", "exitedReviewMode", "contextCompaction"),
}
"""Views that are no sign of a missing item."""
STAY_ON_THE_MACHINE = {"account/chatgptAuthTokens/refresh", "attestation/generate", "currentTime/read"}
STAY_ON_THE_MACHINE |= {"applyPatchApproval", "execCommandApproval"}  # Of the first protocol, which has no turns.
ID_LIKE = re.compile(r"(^id|Id|_id)s?$")
NAMES_SOMETHING_ELSE = {
    *("clientId", "content.fileId", "output.file_id", "fileId", "pluginId", "processId", "generationId"),
    *("appContext.connectorId", "appContext.linkId", "failure.limitId", "action.connectorId", "action.processId"),
    *("approvalId", "action.approvalId", "environmentId", "questions.id"),
    *("elicitationId", "moderation.promptWellbeingResults.inputItemId", "turn.clientTurnId"),
}
"""Fields that name no thread, turn, item or call, and so pass through."""


def id_like_paths(node, definitions, path=(), seen=()):
    if not isinstance(node, dict):
        return
    if (name := node.get("$ref", "").rpartition("/")[2]) and name not in seen:
        yield from id_like_paths(definitions[name], definitions, path, (*seen, name))
    choices = [choice for key in ("oneOf", "anyOf", "allOf") for choice in node.get(key, ())]
    for inner in (*choices, node.get("items"), node.get("additionalProperties")):
        yield from id_like_paths(inner, definitions, path, seen)
    for key, inner in node.get("properties", {}).items():
        if ID_LIKE.search(key):
            yield ".".join((*path, key))
        yield from id_like_paths(inner, definitions, (*path, key), seen)


@pytest.fixture(scope="module")
def schema(tmp_path_factory):
    folder = tmp_path_factory.mktemp("schema")
    command = [codex_binary(), "app-server", "generate-json-schema", "--experimental", "--out", folder / "out"]
    subprocess.run(command, env={"CODEX_HOME": str(folder)}, check=True, capture_output=True)
    return lambda name: json.loads((folder / "out" / f"{name}.json").read_bytes())


def words(union, field):
    return {choice["properties"][field]["enum"][0] for choice in union["oneOf"]}


def test_every_type_of_raw_item_is_classed(schema):
    found = words(schema("ClientRequest")["definitions"]["ResponseItem"], "type")

    assert "message" in found
    assert found - ITEM_TYPES - CONTEXT_TYPES - TRAJECTORY_TYPES == set()


def test_every_type_of_view_is_classed(schema):
    assert words(schema("ServerNotification")["definitions"]["ThreadItem"], "type") == OF_RAW_ITEMS | OTHER_VIEWS


def test_every_server_request_is_activity_or_known_to_stay_private(schema):
    requests = words(schema("ServerRequest"), "method")

    assert "mcpServer/elicitation/request" in requests
    assert {method for method in requests if not is_activity(method, has_id=True)} <= STAY_ON_THE_MACHINE


def test_every_id_like_field_is_replaced_or_known_to_name_something_else(schema):
    found = set()
    for name in ("ServerNotification", "ServerRequest"):
        messages = schema(name)
        for message in (choice["properties"] for choice in messages["oneOf"]):
            if is_activity(message["method"]["enum"][0], has_id="id" in message):
                found.update(id_like_paths(message["params"], messages["definitions"]))

    assert found >= ACTIVITY_ID_PATHS
    assert {re.sub(r"^(item|turn\.items)\.", "", path) for path in found - ACTIVITY_ID_PATHS} <= NAMES_SOMETHING_ELSE


def test_each_of_those_fields_comes_out_as_a_public_id():
    lists = {"receiverThreadIds": ["x"], "memoryCitation": {"threadIds": ["x"]}, "fragments": [{"hookRunId": "x"}]}
    view = {"type": "any", **dict.fromkeys(("id", "senderThreadId", "agentThreadId"), "x"), **lists}
    nested = {"item": view, "turn": {"id": "x", "rootTurnId": "x", "items": [view]}, "run": {"id": "x"}}
    chat = Chat()

    params = chat.activity("item/any", itemId="x", callId="x", targetItemId="x", reviewId="x", **nested)

    assert all(values_at(params, path)[0] in chat.ledger.identities for path in ACTIVITY_ID_PATHS)
