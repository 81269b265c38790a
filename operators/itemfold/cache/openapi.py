"""The OpenAPI description of the cache's routes."""

from importlib.metadata import version
from typing import Any, get_args

import msgspec

from itemfold.cache.history import History, Identity, Repairs, View
from itemfold.wire.events import MAIN

DEFAULT_WAIT_MS = 10_000
MAX_WAIT_MS = 60_000

TEXT = {"type": "string"}


class Problem(msgspec.Struct):
    """Why a request failed: a code for programs, and a sentence for people."""

    error: str
    detail: str


def description() -> dict[str, Any]:
    (history, identity, problem), schemas = msgspec.json.schema_components(
        (History, Identity, Problem), ref_template="#/components/schemas/{name}"
    )
    failures = {
        "304": {"description": "If-None-Match has the current ETag."},
        "400": _json("A parameter is unknown or out of range.", problem),
        "401": _json("The cache has a token, and the request does not.", problem),
        "403": _json("The cache has no token, and the Host header does not name loopback.", problem),
        "404": _json("Never seen, or closed.", problem),
        "503": _json(
            "Not found so far, by a cache that has not caught up with Kafka. Or busy with large histories.", problem
        ),
    }
    wait = {"type": "integer", "minimum": 0, "maximum": MAX_WAIT_MS, "default": DEFAULT_WAIT_MS}
    get_history = {
        "operationId": "getHistory",
        "summary": "A timeline's items, ready for thread/inject_items",
        "parameters": [
            _parameter("id", "path", "The session id, percent-encoded.", TEXT),
            _parameter("timeline", "query", "A branch, as timeline.started names it.", TEXT | {"default": MAIN}),
            _parameter("after_turn", "query", "Wait for this turn's end. Its public id or the provider's.", TEXT),
            _parameter("wait_ms", "query", "How long after_turn may wait.", wait),
            _parameter("view", "query", "All that was said, or what the model sees after compacting.", _one_of(View)),
            _parameter("repairs", "query", "Repaired for the Responses API, or as it was.", _one_of(Repairs)),
        ],
        "responses": {"200": _json("The history. Check its verdict.", history), **failures},
    }
    get_identity = {
        "operationId": "getIdentity",
        "summary": "What a public id stands for",
        "parameters": [_parameter("public_id", "path", "An id from any output topic.", TEXT)],
        "responses": {"200": _json("The mapping.", identity), **failures},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "itemfold cache", "version": version("itemfold")},
        "security": [{"token": []}, {}],
        "paths": {
            "/v1/sessions/{id}/history": {"get": get_history},
            "/v1/identities/{public_id}": {"get": get_identity},
            "/metrics": _open_route("Prometheus metrics", {"200": "The metrics."}),
            "/healthz": _open_route("Liveness", {"200": "The process answers."}),
            "/readyz": _open_route("Readiness", {"200": "Caught up with Kafka.", "503": "Not yet, or cut off."}),
        },
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _one_of(words: Any) -> dict[str, Any]:
    return TEXT | {"enum": list(get_args(words)), "default": get_args(words)[0]}


def _parameter(name: str, place: str, meaning: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"name": name, "in": place, "required": place == "path", "description": meaning, "schema": schema}


def _json(meaning: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"description": meaning, "content": {"application/json": {"schema": schema}}}


def _open_route(summary: str, statuses: dict[str, str]) -> dict[str, Any]:
    responses = {status: {"description": meaning} for status, meaning in statuses.items()}
    return {"get": {"summary": summary, "security": [], "responses": responses}}
