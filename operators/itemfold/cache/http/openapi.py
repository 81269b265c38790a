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
ABOUT_HISTORY = (
    "The cache is always a little behind the App Server, so pass the last turn that you saw end as "
    "`after_turn`. If `wait_ms` passes first, you get what there is, marked `incomplete`. A turn whose server"
    " died ends only when its thread is resumed or rebuilt, so until then name the turn before it. "
    "`after_turn` does not wait for `harness/*` messages that were sent after the turn ended. If several "
    "threads have used one provider's turn id, it means the latest, so give the public id there."
)
ABOUT_SEARCH = (
    "A session matches a `search` if its items have every word, or if the whole query is a part of its id, of"
    " a label's value or of its `first_prompt`. Search covers prompts, answers, commands, the names of "
    "changed files and the arguments of other calls, on all timelines, up to four million characters of an "
    "item. It covers long strings if the cache has `--blobs`. It leaves out reasoning, tools' output and "
    "reverted turns.\n\nWords match whole, whatever their case, accents or width, so `refund` does not find "
    "`refunded`. Words with no space between them, such as `src/app.py`, must appear as written. In Chinese, "
    "Japanese, Korean and Thai, any run of characters matches. Quotes, `*` and `OR` are text like any other. "
    "A session is indexed about 30 seconds after it changes, or sooner if somebody searches."
)
ABOUT_ACTIVITY = (
    "Read the transcript, and follow from its `cursor`. Each event's id is a cursor too, at any replica. With"
    " `after=start` or no cursor, the feed waits for a session that has not begun. A session that was erased,"
    " or that the token does not open, looks like one that has not begun, and any other cursor into it gets "
    "404.\n\n`turn/started` and `turn/completed` gain `provider_turn_id`, which is the turn's id in OpenAI's "
    "SDK. A client that was away for over 10 seconds may get `item/completed`, with the whole text, in place "
    "of the fragments that it missed. Long strings stay references to blobs.\n\nA last event named `reload` "
    "means that the cursor is over 10,000 events behind, before a gap, or of an earlier epoch, so read the "
    "transcript again. `closed` means that the session has closed, and `expired` that the token has expired. "
    "A cache also ends its feeds while it is catching up or cut off from Kafka."
)
ABOUT_AG_UI = (
    "The feed begins with a `MESSAGES_SNAPSHOT`, so it needs no cursor, and each turn is one run. It waits "
    "for a session that has not begun. A last `RUN_ERROR` with the code `expired` means that you need a new "
    "token. With `behind`, connect again in a second. With `gone`, the conversation was erased or removed, or"
    " the turn that you asked for was reverted."
)
_SHAPES = History, Identity, Problem, Page, Transcript, ArchiveStatus, ThreadOwner, ThreadRollouts, Changes, Freshness
_REFERENCE = "#/components/schemas/{name}"
Json = dict[str, Any]


def description() -> Json:
    _, schemas = msgspec.json.schema_components(_SHAPES, ref_template=_REFERENCE)
    return {
        "openapi": "3.1.0",
        "info": {"title": "itemfold cache", "description": ABOUT, "version": version("itemfold")},
        "security": [{"token": []}, {}],
        "paths": _paths(),
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _paths() -> Json:
    wait = {"type": "integer", "minimum": 0, "maximum": MAX_WAIT_MS, "default": DEFAULT_WAIT_MS}
    limit = {"type": "integer", "minimum": 1, "maximum": MAX_LIMIT, "default": DEFAULT_LIMIT}
    timeline = _query("timeline", "`main`, or a branch's name.", TEXT | {"default": MAIN})
    session = (
        _parameter("id", "path", "The session id, percent-encoded."),
        _query("epoch", "If several owners have used the id, an epoch of the conversation."),
    )
    thread = (
        _parameter("thread_id", "path", "The provider's id of the thread."),
        _query("session", "Its session, if several have the thread."),
    )
    ambiguous = {"409": _json("`ambiguous_thread`: Several sessions have the thread. Give `session`.", Problem)}
    transcript = _json("The transcript.", Transcript)
    transcript["content"]["text/markdown"] = {"schema": TEXT}
    ag_ui = _get(
        "followAgUi",
        "A timeline's past and its turns, as AG-UI events",
        {"200": _stream("Server-sent events, each of which is an AG-UI event.")},
        *session,
        _query("timeline", "A branch's name. By default, `main`."),
        _query("turn", "Wait for this turn, and end with it. Its public id or the provider's."),
        description=ABOUT_AG_UI,
    )
    ag_ui["post"] = ag_ui["get"] | {"operationId": "runAgUi", "description": "The same as GET. The body is not used."}
    return {
        "/v1/sessions/{id}/history": _get(
            "getHistory",
            "A timeline's items, ready for thread/inject_items",
            {"200": _json("The history. Check its verdict.", History)},
            *session,
            timeline,
            _query("after_turn", "Wait for this turn's end. Its public id or the provider's."),
            _query("wait_ms", "How long to wait for that turn, or for the rest of a transaction.", wait),
            _query(
                "view",
                "`model` gives the last compaction's result and what followed it. Rebuild long sessions from that.",
                _one_of(View),
            ),
            _query(
                "repairs",
                "`openai` repairs what the Responses API would refuse. `none` changes nothing.",
                _one_of(Repairs),
            ),
            description=ABOUT_HISTORY,
        ),
        "/v1/sessions": _get(
            "listSessions",
            "The sessions, newest first",
            {"200": _json("A page.", Page)},
            _query("session", "List only the session with this id."),
            _query("label", "KEY=VALUE. All that you give must match.", {"type": "array", "items": TEXT}),
            _query("requested_id", "List the sessions that have this id, or were kept apart from it."),
            _query("verdict", "List only this verdict.", TEXT | {"enum": list(get_args(HistoryVerdict))}),
            _query("search", "Words that were said, or part of an id or of a label's value."),
            _query(
                "since",
                "Last active at this time or later, in ISO 8601 (UTC if it names no zone) or milliseconds since 1970.",
            ),
            _query("until", "Last active before this time."),
            _query("limit", "The most sessions on a page.", limit),
            _query("after", "The previous page's `next`."),
            description=ABOUT_SEARCH,
        ),
        "/v1/sessions/{id}/transcript": _get(
            "getTranscript",
            "What a person saw",
            {"200": transcript},
            *session,
            _query("format", "How to write it.", _one_of(Format)),
        ),
        "/v1/sessions/{id}/changes": _get(
            "getChanges",
            "What has changed in a timeline's transcript",
            {"200": _json("The changes.", Changes)},
            *session,
            timeline,
            _query("after", "The last answer's `cursor`. Without it, all of the timeline comes."),
        ),
        "/v1/sessions/{id}/activity": _get(
            "followActivity",
            "A session's activity, live",
            {"200": _stream("Server-sent events, each of which is an event of `activity`.")},
            *session,
            _query("after", "A transcript's `cursor`, or `start`. By default, from now on."),
            _parameter("Last-Event-ID", "header", "The last event's id. It wins over `after`."),
            description=ABOUT_ACTIVITY,
        ),
        "/v1/sessions/{id}/ag-ui": ag_ui,
        "/v1/identities/{public_id}": _get(
            "getIdentity",
            "What a public id stands for",
            {"200": _json("The mapping.", Identity)},
            _parameter("public_id", "path", "An id from any output topic."),
        ),
        "/v1/status": _get("getStatus", "Whether answers are up to date", {"200": _json("The status.", Freshness)}),
        "/v1/archive": _get(
            "getArchive",
            "How far the archive is behind, and what it lacks",
            {"200": _json("Its state. A tenant's token gets 403.", ArchiveStatus)},
        ),
        "/v1/threads/{thread_id}": _get(
            "getThread",
            "The session and labels of a thread",
            {"200": _json("Its session and labels.", ThreadOwner), **ambiguous},
            *thread,
            _query("wait_ms", "How long to wait for it.", wait | {"default": 0}),
        ),
        "/v1/threads/{thread_id}/rollouts": _get(
            "getRollouts",
            "The lines from which a thread and its sub-agents are restored",
            {"200": _json("The logs. Check their reasons.", ThreadRollouts), **ambiguous},
            *thread,
            _query("barrier", "Wait for the tap/barrier with this id."),
            _query("after_turn", "Wait for this turn's end."),
            _query("wait_ms", "How long to wait for the barrier and the turn.", wait),
            _query("have", "The digest of the caller's log. If that is current, no lines come."),
        ),
        "/metrics": _open_route("Prometheus metrics", {"200": "The metrics."}),
        "/healthz": _open_route("Liveness", {"200": "The process answers."}),
        "/readyz": _open_route(
            "Readiness", {"200": "The cache has caught up.", "503": "It is catching up, or cut off."}
        ),
    }


def _get(name: str, summary: str, answers: Json, *parameters: Json, **more: str) -> Json:
    """Describe a route that takes a token, and can fail in the usual ways."""
    failures = {status: _json(meaning, Problem) for status, meaning in FAILURES.items()}
    unchanged = {"304": {"description": "The answer has not changed: `If-None-Match` has its current `ETag`."}}
    route = {"operationId": name, "summary": summary, **more, "responses": answers | failures | unchanged}
    return {"get": route | {"parameters": list(parameters)} if parameters else route}


def _one_of(words: Any) -> Json:
    return TEXT | {"enum": list(get_args(words)), "default": get_args(words)[0]}


def _query(name: str, meaning: str, schema: Json = TEXT) -> Json:
    return _parameter(name, "query", meaning, schema)


def _parameter(name: str, place: str, meaning: str, schema: Json = TEXT) -> Json:
    return {"name": name, "in": place, "required": place == "path", "description": meaning, "schema": schema}


def _json(meaning: str, shape: type) -> Json:
    schema = {"$ref": _REFERENCE.format(name=shape.__name__)}
    return {"description": meaning, "content": {"application/json": {"schema": schema}}}


def _stream(meaning: str) -> Json:
    return {"description": meaning, "content": {"text/event-stream": {"schema": TEXT}}}


def _open_route(summary: str, statuses: dict[str, str]) -> Json:
    responses = {status: {"description": meaning} for status, meaning in statuses.items()}
    return {"get": {"summary": summary, "security": [], "responses": responses}}
