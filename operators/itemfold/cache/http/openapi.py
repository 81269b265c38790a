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
ABOUT = (
    "If the cache has a token or a signing key, send `Authorization: Bearer TOKEN` to every route but "
    "`/metrics`, `/healthz`, `/readyz` and the inspector's files. To a tenant's token, any other session "
    "looks like one that does not exist. The cache drops a client that reads nothing for 30 seconds."
)
FAILURES = {
    "400": ("`bad_request`: A parameter is unknown or out of range."),
    "401": ("`unauthorized`: The request has no token, or one that is wrong or has expired."),
    "403": (
        "`forbidden_host`: The cache has no token, and the Host header does not name loopback. `forbidden`: The route "
        "is not for a tenant's token."
    ),
    "404": (
        "`unknown_session`, `unknown_timeline` and so on: It was never seen, has been erased, or is beyond what "
        "the token allows. `no_feed`: The cache does not read `activity`."
    ),
    "410": ("`events_lost`: It is unknown, but may be lost: records left the topics unread, or could not be read."),
    "503": (
        "`cache_behind`: The cache has not caught up with Kafka. `archive_unavailable`: It cannot read the "
        "session from its archive. `busy`: It has 10,000 feeds open, or is sending 32 answers of over 1 MiB. Ask "
        "again after `Retry-After` seconds."
    ),
}


def description() -> dict[str, Any]:
    references, schemas = msgspec.json.schema_components(
        (History, Identity, Problem, Page, Transcript, ArchiveStatus, ThreadOwner, ThreadRollouts, Changes, Freshness),
        ref_template="#/components/schemas/{name}",
    )
    history, identity, problem, page, transcript, archive, owner, rollouts, changes, freshness = references
    failures = {status: _json(meaning, problem) for status, meaning in FAILURES.items()}
    failures["304"] = {"description": "The answer has not changed: `If-None-Match` has its current `ETag`."}
    wait = {"type": "integer", "minimum": 0, "maximum": MAX_WAIT_MS, "default": DEFAULT_WAIT_MS}
    epoch = _parameter("epoch", "query", "If several owners have used the id, an epoch of the conversation.", TEXT)
    session = _parameter("id", "path", "The session id, percent-encoded.", TEXT)
    limit = {"type": "integer", "minimum": 1, "maximum": MAX_LIMIT, "default": DEFAULT_LIMIT}
    list_sessions = {
        "operationId": "listSessions",
        "description": (
            "A session matches a `search` if its items have every word, or if the whole query is a part of its id, of"
            " a label's value or of its `first_prompt`. Search covers prompts, answers, commands, the names of "
            "changed files and the arguments of other calls, on all timelines, up to four million characters of an "
            "item. It covers long strings if the cache has `--blobs`. It leaves out reasoning, tools' output and "
            "reverted turns.\n\nWords match whole, whatever their case, accents or width, so `refund` does not find "
            "`refunded`. Words with no space between them, such as `src/app.py`, must appear as written. In Chinese, "
            "Japanese, Korean and Thai, any run of characters matches. Quotes, `*` and `OR` are text like any other. "
            "A session is indexed about 30 seconds after it changes, or sooner if somebody searches."
        ),
        "summary": "The sessions, newest first",
        "parameters": [
            _parameter("session", "query", "List only the session with this id.", TEXT),
            _parameter("label", "query", "KEY=VALUE. All that you give must match.", {"type": "array", "items": TEXT}),
            _parameter(
                "requested_id", "query", "List the sessions that have this id, or were kept apart from it.", TEXT
            ),
            _parameter("verdict", "query", "List only this verdict.", TEXT | {"enum": list(get_args(HistoryVerdict))}),
            _parameter("search", "query", "Words that were said, or part of an id or of a label's value.", TEXT),
            _parameter(
                "since",
                "query",
                "Last active at this time or later, in ISO 8601 (UTC if it names no zone) or milliseconds since 1970.",
                TEXT,
            ),
            _parameter("until", "query", "Last active before this time.", TEXT),
            _parameter("limit", "query", "The most sessions on a page.", limit),
            _parameter("after", "query", "The previous page's `next`.", TEXT),
        ],
        "responses": {"200": _json("A page.", page), **failures},
    }
    as_asked = _json("The transcript.", transcript)
    as_asked["content"]["text/markdown"] = {"schema": TEXT}
    get_transcript = {
        "operationId": "getTranscript",
        "summary": "What a person saw",
        "parameters": [session, epoch, _parameter("format", "query", "How to write it.", _one_of(Format))],
        "responses": {"200": as_asked, **failures},
    }
    get_changes = {
        "operationId": "getChanges",
        "summary": "What has changed in a timeline's transcript",
        "parameters": [
            session,
            epoch,
            _parameter("timeline", "query", "`main`, or a branch's name.", TEXT | {"default": MAIN}),
            _parameter("after", "query", "The last answer's `cursor`. Without it, all of the timeline comes.", TEXT),
        ],
        "responses": {"200": _json("The changes.", changes), **failures},
    }
    get_status = {
        "operationId": "getStatus",
        "summary": "Whether answers are up to date",
        "responses": {"200": _json("The status.", freshness), **failures},
    }
    events = "Server-sent events, each of which is an event of `activity`."
    follow = {
        "operationId": "followActivity",
        "description": (
            "Read the transcript, and follow from its `cursor`. Each event's id is a cursor too, at any replica. With"
            " `after=start` or no cursor, the feed waits for a session that has not begun. A session that was erased,"
            " or that the token does not open, looks like one that has not begun, and any other cursor into it gets "
            "404.\n\n`turn/started` and `turn/completed` gain `provider_turn_id`, which is the turn's id in OpenAI's "
            "SDK. A client that was away for over 10 seconds may get `item/completed`, with the whole text, in place "
            "of the fragments that it missed. Long strings stay references to blobs.\n\nA last event named `reload` "
            "means that the cursor is over 10,000 events behind, before a gap, or of an earlier epoch, so read the "
            "transcript again. `closed` means that the session has closed, and `expired` that the token has expired. "
            "A cache also ends its feeds while it is catching up or cut off from Kafka."
        ),
        "summary": "A session's activity, live",
        "parameters": [
            session,
            epoch,
            _parameter("after", "query", "A transcript's `cursor`, or `start`. By default, from now on.", TEXT),
            _parameter("Last-Event-ID", "header", "The last event's id. It wins over `after`.", TEXT),
        ],
        "responses": {"200": _stream(events), **failures},
    }
    runs = _stream("Server-sent events, each of which is an AG-UI event.")
    follow_ag_ui = {
        "operationId": "followAgUi",
        "description": (
            "The feed begins with a `MESSAGES_SNAPSHOT`, so it needs no cursor, and each turn is one run. It waits "
            "for a session that has not begun. A last `RUN_ERROR` with the code `expired` means that you need a new "
            "token. With `behind`, connect again in a second. With `gone`, the conversation was erased or removed, or"
            " the turn that you asked for was reverted."
        ),
        "summary": "A timeline's past and its turns, as AG-UI events",
        "parameters": [
            session,
            epoch,
            _parameter("timeline", "query", "A branch's name. By default, `main`.", TEXT),
            _parameter("turn", "query", "Wait for this turn, and end with it. Its public id or the provider's.", TEXT),
        ],
        "responses": {"200": runs, **failures},
    }
    run_ag_ui = follow_ag_ui | {"operationId": "runAgUi", "description": "The same as GET. The body is not used."}
    get_history = {
        "operationId": "getHistory",
        "description": (
            "The cache is always a little behind the App Server, so pass the last turn that you saw end as "
            "`after_turn`. If `wait_ms` passes first, you get what there is, marked `incomplete`. A turn whose server"
            " died ends only when its thread is resumed or rebuilt, so until then name the turn before it. "
            "`after_turn` does not wait for `harness/*` messages that were sent after the turn ended. If several "
            "threads have used one provider's turn id, it means the latest, so give the public id there."
        ),
        "summary": "A timeline's items, ready for thread/inject_items",
        "parameters": [
            session,
            epoch,
            _parameter("timeline", "query", "`main`, or a branch's name.", TEXT | {"default": MAIN}),
            _parameter("after_turn", "query", "Wait for this turn's end. Its public id or the provider's.", TEXT),
            _parameter("wait_ms", "query", "How long to wait for that turn, or for the rest of a transaction.", wait),
            _parameter(
                "view",
                "query",
                "`model` gives the last compaction's result and what followed it. Rebuild long sessions from that.",
                _one_of(View),
            ),
            _parameter(
                "repairs",
                "query",
                "`openai` repairs what the Responses API would refuse. `none` changes nothing.",
                _one_of(Repairs),
            ),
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
        "responses": {"200": _json("Its state. A tenant's token gets 403.", archive), **failures},
    }
    thread = [
        _parameter("thread_id", "path", "The provider's id of the thread.", TEXT),
        _parameter("session", "query", "Its session, if several have the thread.", TEXT),
    ]
    failures_of_threads = failures | {
        "409": _json("`ambiguous_thread`: Several sessions have the thread. Give `session`.", problem)
    }
    get_thread = {
        "operationId": "getThread",
        "summary": "The session and labels of a thread",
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
            _parameter("wait_ms", "query", "How long to wait for the barrier and the turn.", wait),
            _parameter("have", "query", "The digest of the caller's log. If that is current, no lines come.", TEXT),
        ],
        "responses": {"200": _json("The logs. Check their reasons.", rollouts), **failures_of_threads},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "itemfold cache", "description": ABOUT, "version": version("itemfold")},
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
            "/readyz": _open_route(
                "Readiness", {"200": "The cache has caught up.", "503": "It is catching up, or cut off."}
            ),
        },
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _one_of(words: Any) -> dict[str, Any]:
    return TEXT | {"enum": list(get_args(words)), "default": get_args(words)[0]}


def _parameter(name: str, place: str, meaning: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"name": name, "in": place, "required": place == "path", "description": meaning, "schema": schema}


def _json(meaning: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"description": meaning, "content": {"application/json": {"schema": schema}}}


def _stream(meaning: str) -> dict[str, Any]:
    return {"description": meaning, "content": {"text/event-stream": {"schema": TEXT}}}


def _open_route(summary: str, statuses: dict[str, str]) -> dict[str, Any]:
    responses = {status: {"description": meaning} for status, meaning in statuses.items()}
    return {"get": {"summary": summary, "security": [], "responses": responses}}
