"""The OpenAPI description of the cache's routes."""

from importlib.metadata import version
from typing import Any, get_args

import msgspec

from itemfold.cache.archive.archive import ArchiveStatus
from itemfold.cache.freshness import Freshness
from itemfold.cache.history import History, HistoryVerdict, Identity, Repairs, View
from itemfold.cache.http.changes import Changes
from itemfold.cache.http.histories import DEFAULT_WAIT_MS, MAX_WAIT_MS
from itemfold.cache.http.problems import Problem
from itemfold.cache.listing import DEFAULT_LIMIT, MAX_LIMIT, Page
from itemfold.cache.transcript.model import Transcript
from itemfold.cache.transcript.writing import Format
from itemfold.wire.events import MAIN
from itemfold.wire.restoring import ThreadOwner, ThreadRollouts

TEXT = {"type": "string"}


def description() -> dict[str, Any]:
    references, schemas = msgspec.json.schema_components(
        (History, Identity, Problem, Page, Transcript, ArchiveStatus, ThreadOwner, ThreadRollouts, Changes, Freshness),
        ref_template="#/components/schemas/{name}",
    )
    history, identity, problem, page, transcript, archive, owner, rollouts, changes, freshness = references
    failures = {
        "304": {"description": "If-None-Match has the current ETag."},
        "400": _json("A parameter is unknown or out of range.", problem),
        "401": _json("The request has no token, or one that is wrong or has expired.", problem),
        "403": _json("The cache has no token, and the Host header does not name loopback.", problem),
        "404": _json("Never seen, closed, or beyond what the token allows.", problem),
        "410": _json("In place of 404, where part of the topics left before any cache had read it.", problem),
        "503": _json("The cache has not caught up with Kafka, cannot read its archive, or is busy.", problem),
    }
    wait = {"type": "integer", "minimum": 0, "maximum": MAX_WAIT_MS, "default": DEFAULT_WAIT_MS}
    epoch = _parameter("epoch", "query", "Any epoch of the conversation, where several have had the id.", TEXT)
    session = _parameter("id", "path", "The session id, percent-encoded.", TEXT)
    limit = {"type": "integer", "minimum": 1, "maximum": MAX_LIMIT, "default": DEFAULT_LIMIT}
    list_sessions = {
        "operationId": "listSessions",
        "summary": "The sessions, newest first",
        "parameters": [
            _parameter("session", "query", "Only this one.", TEXT),
            _parameter("label", "query", "KEY=VALUE. All must hold.", {"type": "array", "items": TEXT}),
            _parameter("requested_id", "query", "Only those that have this id, or were diverted from it.", TEXT),
            _parameter("verdict", "query", "Only those with it.", TEXT | {"enum": list(get_args(HistoryVerdict))}),
            _parameter("search", "query", "Words that were said, or part of an id or of a label's value.", TEXT),
            _parameter("since", "query", "Last active then or later. ISO 8601, or milliseconds since 1970.", TEXT),
            _parameter("until", "query", "Last active before then.", TEXT),
            _parameter("limit", "query", "The most that a page has.", limit),
            _parameter("after", "query", "The last page's `next`.", TEXT),
        ],
        "responses": {"200": _json("A page.", page), **failures},
    }
    as_asked = _json("The transcript.", transcript)
    as_asked["content"]["text/markdown"] = {"schema": TEXT}
    get_transcript = {
        "operationId": "getTranscript",
        "summary": "What a person saw",
        "parameters": [session, epoch, _parameter("format", "query", "How it is written.", _one_of(Format))],
        "responses": {"200": as_asked, **failures},
    }
    get_changes = {
        "operationId": "getChanges",
        "summary": "What has changed in a timeline's transcript",
        "parameters": [
            session,
            epoch,
            _parameter("timeline", "query", "A branch, as timeline.started names it.", TEXT | {"default": MAIN}),
            _parameter("after", "query", "The last answer's `cursor`. Without it, all of the timeline comes.", TEXT),
        ],
        "responses": {"200": _json("The changes.", changes), **failures},
    }
    get_status = {
        "operationId": "getStatus",
        "summary": "Whether answers are up to date",
        "responses": {"200": _json("Why they may not be.", freshness), **failures},
    }
    events = "Each message is an event of `activity`. A last one named reload, closed or expired says why it ends."
    follow = {
        "operationId": "followActivity",
        "summary": "A session's activity, live",
        "parameters": [
            session,
            _parameter("after", "query", "A transcript's `cursor`, or `start`. By default, from now on.", TEXT),
            _parameter("Last-Event-ID", "header", "The last event's id. It wins over `after`.", TEXT),
        ],
        "responses": {"200": {"description": events, "content": {"text/event-stream": {"schema": TEXT}}}, **failures},
    }
    runs = {"description": "Each message is an AG-UI event.", "content": {"text/event-stream": {"schema": TEXT}}}
    follow_ag_ui = {
        "operationId": "followAgUi",
        "summary": "A timeline's past and its turns, as AG-UI events",
        "parameters": [
            session,
            epoch,
            _parameter("timeline", "query", "A branch, as timeline.started names it. By default, main.", TEXT),
            _parameter("turn", "query", "Wait for this turn, and end with it. Its public id or the provider's.", TEXT),
        ],
        "responses": {"200": runs, **failures},
    }
    run_ag_ui = follow_ag_ui | {"operationId": "runAgUi", "summary": "The same. The body is not used"}
    get_history = {
        "operationId": "getHistory",
        "summary": "A timeline's items, ready for thread/inject_items",
        "parameters": [
            session,
            epoch,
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
    get_archive = {
        "operationId": "getArchive",
        "summary": "How far the archive is behind, and what it lacks",
        "responses": {"200": _json("Its state.", archive), **failures},
    }
    thread = [
        _parameter("thread_id", "path", "The provider's id of the thread.", TEXT),
        _parameter("session", "query", "Its session, if several have the thread.", TEXT),
    ]
    failures_of_threads = failures | {"409": _json("Several sessions have the thread.", problem)}
    get_thread = {
        "operationId": "getThread",
        "summary": "Whose a thread is",
        "parameters": [*thread, _parameter("wait_ms", "query", "How long to wait for it.", wait | {"default": 0})],
        "responses": {"200": _json("Its session and labels.", owner), **failures_of_threads},
    }
    get_rollouts = {
        "operationId": "getRollouts",
        "summary": "The lines from which a thread and its sub-agents are restored",
        "parameters": [
            *thread,
            _parameter("barrier", "query", "Wait for the tap/barrier with this id.", TEXT),
            _parameter("after_turn", "query", "Wait for this turn's end.", TEXT),
            _parameter("wait_ms", "query", "How long those two may wait.", wait),
            _parameter("have", "query", "The digest of the caller's log. If that is current, no lines come.", TEXT),
        ],
        "responses": {"200": _json("The logs. Check their reasons.", rollouts), **failures_of_threads},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "itemfold cache", "version": version("itemfold")},
        "security": [{"token": []}, {}],
        "paths": {
            "/v1/sessions/{id}/history": {"get": get_history},
            "/v1/sessions": {"get": list_sessions},
            "/v1/sessions/{id}/transcript": {"get": get_transcript},
            "/v1/sessions/{id}/changes": {"get": get_changes},
            "/v1/sessions/{id}/activity": {"get": follow},
            "/v1/sessions/{id}/ag-ui": {"get": follow_ag_ui, "post": run_ag_ui},
            "/v1/identities/{public_id}": {"get": get_identity},
            "/v1/status": {"get": get_status},
            "/v1/archive": {"get": get_archive},
            "/v1/threads/{thread_id}": {"get": get_thread},
            "/v1/threads/{thread_id}/rollouts": {"get": get_rollouts},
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
