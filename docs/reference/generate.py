"""`python -m docs.reference.generate` writes the pages in this folder. It fails if anything lacks a description."""

import inspect
import re
from importlib import import_module
from pathlib import Path
from typing import get_args

import click
import yaml

from itemfold.analytics.columns import COLUMNS, DOLLAR_DIGITS, DOLLAR_PLACES
from itemfold.cache import history, repairs
from itemfold.cache.http import openapi
from itemfold.cli.commands.status import status
from itemfold.cli.main import TASKS, main
from itemfold.observe import metrics
from itemfold.wire import events, records, vocabulary
from schemas import asyncapi, docstrings, json_schema, tables

FOLDER = Path(__file__).parent
RULES = FOLDER.parents[1] / "dashboards/prometheus/rules.yaml"
NOTICE = "<!-- Generated from the code by `python -m docs.reference.generate`. Do not edit. -->"
PYTHON = {
    "itemfold": "api",
    "itemfold.sdk": "resuming",
    "itemfold.capture.publisher": "recording",
    "itemfold.executor": "executors",
    "itemfold.consumer": "consumers",
}
"""Each public module, and the page that shows its use."""
INHERITED = {"Publisher": ("offer", "labels", "session_closed", "flush", "close")}
INTERNAL = {"trace", "take_mixed_sessions", "mark_input_gap", "topic", "ssl_context"}
"""Public names that only itemfold itself calls."""


class Undescribed(Exception):
    """Something that a page lists has no help text, docstring or description."""


def described(name, text):
    """Return a description without its indentation, or raise Undescribed."""
    if not text:
        raise Undescribed(name)
    return inspect.cleandoc(text)


def table(headings, rows):
    """Lay out rows whose last cell is a description. A row that only repeats the one above is joined to it."""
    joined = []
    for name, *rest, meaning in rows:
        cells = [*rest, described(name, meaning)]
        if joined and joined[-1][1:] == cells:
            joined[-1][0] += f", {name}"
        else:
            joined.append([name, *cells])
    lines = [headings, ["---"] * len(headings), *joined]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def code(words, between=", "):
    return between.join(f"`{word}`" for word in words)


def words_table(heading, module, name):
    meanings = docstrings.split(docstrings.of_variable(module, name))[1]
    return table([heading, "Meaning"], [(f"`{word}`", meanings.get(word)) for word in get_args(getattr(module, name))])


def type_of(schema):
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return f"[{name}](#{name.lower()})"
    if "anyOf" in schema:
        return " or ".join(sorted(set(map(type_of, schema["anyOf"])), key=lambda name: (name == "null", name)))
    if 0 < len(schema.get("enum", ())) <= 6:
        return code(schema["enum"])
    if schema.get("type") == "array":
        return f"list of {type_of(schema['items'])}"
    return schema.get("type", "string" if "enum" in schema else "any")


def fields_table(properties, meanings):
    """Lay out a type's fields. Those that share a description share a row."""
    groups = {}
    for name, field in properties.items():
        groups.setdefault(described(name, meanings.get(name)), {})[name] = type_of(field)
    rows = []
    for meaning, types in groups.items():
        distinct = set(types.values())
        rows.append((code(types), "; ".join(distinct if len(distinct) == 1 else types.values()), meaning))
    return table(["Field", "Type", "Meaning"], rows)


def with_flags_as_code(text):
    return re.sub(r"(`[^`]*`)|(--[a-z][a-z-]+|\b(?:ITEMFOLD|AWS)_[A-Z_*]+)", lambda m: m[1] or f"`{m[2]}`", text or "")


def options_table(options):
    def row(option):
        context, default = click.Context(main), option.to_info_dict()["default"]
        value = "" if option.is_flag else " " + re.sub(r"(\w+) RANGE", r"\1", option.make_metavar(context))
        flags = ", ".join(option.opts + option.secondary_opts)
        if option.required or option.is_flag:
            default = "required" if option.required else "on" if default else "off"
        elif default is not None:
            default = code(default if isinstance(default, list) else [default])
        meaning = with_flags_as_code(described(flags, option.help))
        if (most := getattr(option.type, "max", None)) is not None and most < 65535:
            meaning += f" It is from {option.type.min:,} to {most:,}."
        return f"`{flags}{value}`", code([option.envvar] if option.envvar else []), default or "", meaning

    return table(["Option", "Variable", "Default", "Meaning"], map(row, options))


def commands_page():
    shared = {option.name: option for option in status.params if option.name != "as_json"}
    yield "# Commands"
    yield "If you set both an option and its variable, the option wins."
    yield "No option takes a secret, since `ps` would show it. Give a file, or set the variable that the option names."
    for task, summaries in TASKS.items():
        yield table([task, ""], [(f"[`{name}`](#itemfold-{name})", summary) for name, summary in summaries.items()])
    for name in main.list_commands(None):
        yield f"## itemfold {name}"
        group = main.get_command(None, name)
        for command in getattr(group, "commands", {name: group}).values():
            path = name if command is group else f"{name} {command.name}"
            yield f"```text\nitemfold {path} {' '.join(command.collect_usage_pieces(click.Context(command)))}\n```"
            yield with_flags_as_code(described(path, command.help))
            options = [each for each in command.params if isinstance(each, click.Option)]
            has_shared = shared.keys() <= {option.name for option in options}
            if own := [option for option in options if not (has_shared and option.name in shared)]:
                yield options_table(own)
            if has_shared:
                yield "It also takes the [Kafka and logging options](#kafka-and-logging-options)."
    yield "## Kafka and logging options"
    yield "[Security](../security.md) shows which of these each kind of cluster needs."
    yield options_table(shared.values())
    yield "## Exit statuses"
    yield table(
        ["Status", "Meaning"],
        [
            ("0", "All is well."),
            ("1", "The command finished, but left something out, as its section says. Or you interrupted it."),
            ("2", "The command could not run, or had to stop. Its last line says why."),
        ],
    )
    yield "Once its server has started, `tap` exits as that server does."


def metric_rows(process):
    for collector in process.registry._collector_to_names:
        for family in collector.collect():
            if family.name.startswith("itemfold_"):
                name = family.name + {"counter": "_total", "info": "_info"}.get(family.type, "")
                labels = []
                for label in collector._labelnames:
                    values = list(dict.fromkeys(sample.labels[label] for sample in family.samples))
                    labels.append(f"`{label}`" + (f" ({', '.join(values)})" if 0 < len(values) <= 9 else ""))
                yield f"`{name}`", family.type, ", ".join(labels), family.documentation


def metrics_page():
    yield """# Metrics and alerts

The operator (port 9464), the cache (8464) and the export (9465) each serve these routes, with no token.

| Route | Answer |
| --- | --- |
| `/metrics` | The metrics below and, on Linux, Prometheus's usual `process_*` metrics. |
| `/healthz` | 200 while the process works. The operator gives 503 when a loop is stuck for `--stuck-seconds`. |
| `/readyz` | 503, with the reason, while the process waits for partitions, catches up, or is cut off from Kafka. |

No label holds an id or any other text from a user, and counters start at zero. The operator counts records and events
only when their transaction commits. Its series with a `partition` label exist on that partition's owner."""
    common, headings = list(metric_rows(metrics.ProcessMetrics())), ["Metric", "Type", "Labels", "Meaning"]
    yield from ("## Every process", table(headings, common))
    for name in ("Operator", "Cache", "Export"):
        rows = [row for row in metric_rows(getattr(metrics, f"{name}Metrics")()) if row not in common]
        yield from (f"## The {name.lower()}", table(headings, rows))
    yield from ("## Why an item is an echo", words_table("`reason`", vocabulary, "EchoReason"))
    text = RULES.read_text()
    comments = {name: comment for comment, name in re.findall(r"# (.*)\n *- (?:alert|record): (\S+)", text)}
    rules = [rule for group in yaml.safe_load(text)["groups"] for rule in group["rules"]]
    alerts = [(rule["alert"], rule["labels"]["severity"]) for rule in rules if "alert" in rule]
    yield """## Alerts

Load [`rules.yaml`](../../dashboards/prometheus/rules.yaml), or set `prometheusRule.enabled` in the chart. Give each
kind of process a job of its own, with `itemfold` in its name. The thresholds are starting points, and the
[runbook](../runbook.md) says what to do about each alert."""
    yield table(["Alert", "Severity", "Fires when"], [(f"`{n}`", level, comments.get(n)) for n, level in alerts])
    yield "## Recorded series"
    recorded = [rule["record"] for rule in rules if "record" in rule]
    yield table(["Series", "Meaning"], [(f"`{name}`", comments.get(name)) for name in recorded])


def parameter_row(parameter):
    schema, name = parameter["schema"], parameter["name"]
    values = f"{schema['minimum']:,} to {schema['maximum']:,}" if "maximum" in schema else type_of(schema)
    default = code([schema["default"]] if "default" in schema else [])
    return f"`{name}`", parameter["in"], values, default, parameter["description"]


def routes_page():
    document = openapi.description()
    common = document["paths"]["/v1/status"]["get"]["responses"].keys() - {"200"}
    yield "# HTTP routes"
    yield "`itemfold cache` serves these routes, the inspector at `/`, and this description at `/openapi.json`."
    yield document["info"]["description"]
    yield "## Routes"
    for path, methods in document["paths"].items():
        route = methods["get"]
        yield f"### {' or '.join(map(str.upper, methods))} {path}"
        yield described(path, route["summary"]) + "."
        yield route.get("description")
        yield from (f"{method.upper()}: {each['description']}" for method, each in methods.items() if method != "get")
        if parameters := route.get("parameters"):
            yield table(["Parameter", "In", "Values", "Default", "Meaning"], map(parameter_row, parameters))
        own = []
        for number, answer in route["responses"].items():
            body = answer.get("content", {}).get("application/json")
            if number not in common or not route.get("security", True):
                own.append((number, type_of(body["schema"]) if body else "", answer["description"]))
        yield table(["Status", "JSON", "Meaning"], own)
    answers = document["paths"]["/v1/status"]["get"]["responses"]
    yield "## Errors"
    yield "Any route under `/v1` can give these. An error's body is a [Problem](#problem), with the code shown here."
    yield table(["Status", "Meaning"], [(number, answers[number]["description"]) for number in sorted(common)])
    yield "## Answers"
    for name, schema in document["components"]["schemas"].items():
        text, meanings = docstrings.split(schema.get("description"))
        yield from (f"### {name}", described(name, text), fields_table(schema["properties"], meanings))
    yield from ("## Repairs", docstrings.split(docstrings.of_variable(repairs, "RepairReason"))[0])
    yield words_table("Reason", repairs, "RepairReason")
    yield "## Why a history is incomplete"
    yield "A history can have any of [the operator's reasons](events.md#incomplete-timelines), and these."
    yield words_table("Reason", history, "CacheReason")


def struct_section(title, definition, left_out=()):
    own = {name: field for name, field in definition["properties"].items() if name not in left_out}
    yield from (title, definition["description"])
    if own:
        yield fields_table(own, {name: field["description"] for name, field in own.items()})


def headers_table(headers):
    return table(["Header", "Meaning"], [(f"`{name}`", each["description"]) for name, each in headers.items()])


def methods_table(*prefixes):
    names = [name for name in json_schema.messages.PARAMS if name.startswith(prefixes)]
    return table(["Method", "Meaning"], [(f"`{name}`", json_schema.OWN_METHODS.get(name)) for name in names])


def events_page():
    yield """# Events

This page describes what the operator reads and writes. The [glossary](../glossary.md) defines its words, and
[`schemas/`](../../schemas/README.md) has the same as JSON Schema and AsyncAPI.

## Input

Each record of the topic `PREFIX.raw` is one JSON-RPC message, as it was on the wire. Its key is the session id, and it
is partitioned by murmur2. A record with no key belongs to a session named after its thread. The client's requests are
optional, except for those that revert or roll back turns. All headers are optional."""
    yield headers_table(asyncapi.INPUT_HEADERS | asyncapi.TRACE_HEADERS)
    yield """In a file, each line is a bare message or `{"session": "...", "message": {...}}`.
The headers are further keys. A bare message belongs to `--session`, or else to a session named after the file.
A tap adds the key `sent` for its own use. Files are UTF-8. A byte order mark, CRLF,
blank lines and a missing last newline change nothing.

### Messages from the harness

The harness is your program that drives Codex. The first three of its messages are about `main`, unless their params
have a `threadId`."""
    yield methods_table("harness/")
    yield "### Messages from the tap"
    yield "A message that was made from a rollout has a further key, `rollout`, with its place in that file."
    yield methods_table("rollout/", "tap/")
    yield from ("### Verdicts", "Each input record gets one verdict.", words_table("Verdict", vocabulary, "Verdict"))
    yield """## Output

Each event goes to the partition number of its input, under the session's key. Read the topics with
`isolation.level=read_committed`. `itemfold fold --out DIR` writes the same events to `DIR/TOPIC.jsonl`."""
    tags = {topic: [kind.__struct_config__.tag for kind in kinds] for topic, kinds in json_schema.EVENTS.items()}
    yield table(["Topic", "Events", "Purpose"], [(f"`{t}`", code(tags[t]), asyncapi.PURPOSES[t]) for t in tags])
    definitions = {}
    for topic in tags:
        definitions |= json_schema.output(topic)["definitions"]
    common = docstrings.fields(events.SessionEvent)
    yield "Every event but a dead letter has these fields. In any event, a value that is not known is null."
    yield table(["Field", "Meaning"], [(f"`{name}`", meaning) for name, meaning in common.items()])
    kinds = dict.fromkeys(kind for kinds in json_schema.EVENTS.values() for kind in kinds)
    for kind in kinds:
        definition, title = definitions.pop(kind.__name__), f"### {kind.__struct_config__.tag}"
        left_out = {events.ItemRevised: definition["properties"], events.DeadLetter: ()}.get(kind, common)
        yield from struct_section(title, definition, left_out)
        if kind is events.ItemAdded:
            yield words_table("`class`", events, "ItemClass")
    for name, definition in definitions.items():
        yield from struct_section(f"### {name}", definition)
    yield from ("### Output headers", headers_table(asyncapi.CLOUDEVENTS_HEADERS))
    for title, event, module, name in (
        ("Incomplete timelines", "timeline.incomplete", events, "IncompleteReason"),
        ("Rejected results", "result.rejected", events, "RejectReason"),
        ("Dead letters", "dead_letter", records, "DeadLetterReason"),
    ):
        yield f"## {title}"
        yield f"A [`{event}`](#{event.replace('.', '')}) event has one of these reasons."
        yield words_table("`reason`", module, name)


def tables_page():
    types = {"text": "string", "number": "long", "flag": "boolean", "time": "timestamp", "labels": "map of strings"}
    types["dollars"] = f"decimal({DOLLAR_DIGITS}, {DOLLAR_PLACES})"
    yield "# Tables"
    yield "`itemfold export --tables` writes these Delta Lake tables. The first column of each is its key."
    yield "Times are UTC. [Analytics](../analytics.md) shows how to query the tables."
    for name, columns in COLUMNS.items():
        text, own = docstrings.split(tables.TABLES.get(name))
        meanings = docstrings.fields(events.Usage) | docstrings.split(tables.SHARED)[1] | own
        yield from (f"## {name}", described(name, text))
        rows = [(f"`{column}`", types[kind], meanings.get(column)) for column, kind in columns.items()]
        yield table(["Column", "Type", "Meaning"], rows)


def signature(name, function):
    """Return a call's signature, with names and defaults. The package has the types, for editors and checkers."""
    found = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in found if each.name != "self"]
    text = f"{'await ' * inspect.iscoroutinefunction(function)}{name}{inspect.Signature(bare)}".replace("'", '"')
    if len(text) > 100:
        text = text.replace("(", "(\n    ", 1).removesuffix(")") + ",\n)"
        text = re.sub(r", (?=[a-z*])", ",\n    ", text)
    return text


def python_entry(module, name):
    thing = getattr(module, name)
    if inspect.ismodule(thing):
        yield from (f"### {name}", described(name, thing.__doc__), "[Events](events.md) describes their fields.")
    elif inspect.isbuiltin(thing):
        text = docstrings.of_variable(import_module("itemfold.wire.jsontext"), name)
        yield from (f"### {name}", f"```python\n{name}(value)\n```", described(name, text))
    elif inspect.isclass(thing) or inspect.isfunction(thing):
        yield f"### {name}"
        if not (inspect.isclass(thing) and issubclass(thing, Exception)):
            yield f"```python\n{signature(name, thing)}\n```"
        yield described(name, thing.__doc__)
    else:
        yield from (f"### {name}", described(name, docstrings.of_variable(module, name)))
    for member in [*vars(thing), *INHERITED.get(name, ())] if inspect.isclass(thing) else ():
        found, title = getattr(thing, member, None), f"{name}.{member}"
        is_public = not member.startswith("_") and member not in INTERNAL
        if is_public and isinstance(found, property):
            yield from (f"#### {title}", described(title, found.__doc__))
        elif is_public and (inspect.isfunction(found) or inspect.ismethod(found)):
            yield from (f"#### {title}", f"```python\n{signature(member, found)}\n```", described(title, found.__doc__))


def python_page():
    yield "# Python API"
    yield "These are the public names of the package, which has type annotations for all of them."
    first_in = {}
    for path, page in PYTHON.items():
        module = import_module(path)
        yield from (f"## {path}", f"{module.__doc__.splitlines()[0]} The manual has [an example](../{page}.md).")
        for name in module.__all__:
            if (earlier := first_in.setdefault(id(getattr(module, name)), path)) == path:
                yield from python_entry(module, name)
            else:
                yield from (f"### {name}", f"The same as [`{earlier}.{name}`](#{name.lower()}).")


def pages():
    writers = (commands_page, metrics_page, routes_page, events_page, tables_page, python_page)
    return {
        f"{write.__name__.removesuffix('_page')}.md": "\n\n".join(filter(None, (NOTICE, *write()))) + "\n"
        for write in writers
    }


if __name__ == "__main__":
    for name, text in pages().items():
        (FOLDER / name).write_text(text, encoding="utf-8")
