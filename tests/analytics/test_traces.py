"""`itemfold export --otlp`."""

import json
import random
import time
from unittest.mock import patch

import pytest
from openai_codex import Sandbox
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from itemfold.analytics.masking import Masker
from itemfold.analytics.traces.outbox import KEPT_SECONDS, QUIET_SECONDS, open_outbox
from itemfold.analytics.traces.sending import Sender
from itemfold.analytics.traces.spans import SpanWriter
from itemfold.cli.outputs import EventFiles
from itemfold.observe.metrics import ExportMetrics
from itemfold.pricing.prices import LIST_PRICES
from tests.analytics.receiver import TAKEN, Receiver
from tests.analytics.support import recording
from tests.analytics.test_tables import TimedChat, eventful, events_of
from tests.analytics.test_usage import ROLLOUTS, usage
from tests.cache.stories import assistant, call, output, user
from tests.cli.support import run
from tests.core.chat import USAGE
from tests.restore.support import Assistant
from tests.restore.workers import Workers
from tests.support.appserver import DEFAULT_MODEL
from tests.support.deployment import RECORDINGS
from tests.support.disk import files_with
from tests.support.waiting import wait_until

START = 1_700_000_000_000
SUB_AGENT = RECORDINGS / "sub-agent-v169.jsonl"


@pytest.fixture
def receiver():
    with Receiver() as running:
        yield running


def sent(receiver, path, *flags):
    done = run("export", path, "--otlp", receiver.url, *flags)
    assert (done.exit_code, done.stdout) == (0, f"sent {len(receiver.spans)} spans\n"), done.stderr
    return receiver.take()


def step(receiver, folder, events, *, later=0, send=True):
    """Start an export on a state directory, commit these events, and send what is due so many seconds later."""
    with open_outbox(folder, Masker()) as outbox:
        outbox.commit(events, {})
        sender = Sender(receiver.url, outbox, SpanWriter(LIST_PRICES, with_text=True), ExportMetrics())
        with patch("time.time", return_value=time.time() + later):
            if send:
                sender.deliver(0, is_last=False)
    return receiver.take()


def total(spans, name):
    return sum(span.attributes.get(f"gen_ai.usage.{name}", 0) for span in spans)


def check_trees(spans):
    by_id = {span.id: span for span in spans}
    assert len(by_id) == len(spans)
    assert all(by_id[span.parent].trace == span.trace for span in spans if span.parent)
    assert len({span.trace for span in spans}) == sum(not span.parent for span in spans)


def test_a_turn_is_a_trace_with_its_times_labels_and_failures_and_text_only_if_asked(receiver, tmp_path):
    chat = TimedChat(restoring=False)
    chat.harness("labels", labels={"tenant": "acme"})
    chat.new_thread(model="gpt-5.1")
    chat.start_turn(user("my password: hunter22"), call("c", '{"cmd": "false"}', name="exec_command"))
    chat.end_response(usage=USAGE)
    chat.show("commandExecution", "c", command="false", status="failed", exitCode=1)
    chat.raw(output("c", "no luck"), assistant("Sorry"))
    chat.end_response(usage=USAGE)
    chat.end_turn()
    source = recording(tmp_path / "in.jsonl", chat)

    turn, asking, tool, answering = spans = sent(receiver, source)
    assert [(span.name, span.parent, [ms - START for ms in span.ms], span.has_failed) for span in spans] == [
        ("invoke_agent codex", "", [200, 1100], False),
        ("chat gpt-5.1", turn.id, [300, 400], False),
        ("execute_tool exec_command", turn.id, [400, 700], True),
        ("chat gpt-5.1", turn.id, [800, 900], False),
    ]
    assert all(span.trace == span.attributes["itemfold.turn.id"].replace("-", "") for span in spans)
    assert {(s.attributes["itemfold.label.tenant"], s.attributes["gen_ai.conversation.id"]) for s in spans} == {
        ("acme", "chat")
    }
    assert (asking.attributes["gen_ai.usage.cost"], tool.attributes["process.exit.code"]) == (0.0000625, 1)
    assert not any(text in repr(spans) for text in ("password", "cmd", "luck", "Sorry"))

    turn, asking, tool, answering = spans = sent(receiver, source, "--text", "--mask", "luck")
    prompt = {"role": "user", "parts": [{"type": "text", "content": "my password: [masked]"}]}
    answer = {"role": "assistant", "parts": [{"type": "text", "content": "Sorry"}], "finish_reason": "stop"}
    assert [json.loads(span.attributes["gen_ai.input.messages"]) for span in (turn, asking)] == [[prompt]] * 2
    assert [json.loads(span.attributes["gen_ai.output.messages"]) for span in (turn, answering)] == [[answer]] * 2
    assert [tool.attributes[f"gen_ai.tool.call.{n}"] for n in ("arguments", "result")] == [
        '{"cmd": "false"}',
        "no [masked]",
    ]
    names = {name for span in spans for name in span.attributes if name.startswith("gen_ai.")}
    # The conventions have no cost, and have renamed `cache_creation` since this list was made.
    assert names - {v for v in vars(gen_ai_attributes).values() if type(v) is str} == {
        "gen_ai.usage.cost",
        "gen_ai.usage.cache_write.input_tokens",
    }


def test_real_rollouts_give_the_bill_of_usage_and_the_same_spans_again_and_from_the_output_of_fold(receiver, tmp_path):
    check_trees(spans := sent(receiver, ROLLOUTS))
    billed = usage(ROLLOUTS)["total"]
    assert (total(spans, "input_tokens"), total(spans, "cost")) == pytest.approx(
        (billed["input_tokens"], billed["dollars"])
    )
    assert [span.name for span in spans if span.parent and "invoke" in span.name] == [
        "invoke_agent Banach",
        "invoke_agent Cicero",
    ]
    run("fold", ROLLOUTS, "--out", tmp_path)
    assert sent(receiver, ROLLOUTS) == sent(receiver, tmp_path) == spans


@pytest.mark.parametrize("seed", range(4))
def test_the_spans_are_the_same_however_the_topics_interleave_and_wherever_it_restarts(receiver, tmp_path, seed):
    chance, emitted = random.Random(seed), list(EventFiles.at([SUB_AGENT], ["items", "activity"]).events())
    whole = step(receiver, tmp_path / "whole", [event for _, event in emitted])
    topics, spans = [[event for topic, event in emitted if topic == name] for name in ("items", "activity")], []
    while any(topics):
        own, count = chance.choice(topics), chance.randint(1, 12)
        spans += step(receiver, tmp_path / "pieces", own[:count])
        del own[:count]
    assert sorted(spans, key=lambda span: span.id) == sorted(whole, key=lambda span: span.id)
    check_trees(whole)
    assert sum(span.name.startswith("invoke") for span in whole) == len({span.trace for span in whole}) + 1


def test_an_inline_reviewers_call_is_in_its_own_turn_alone(receiver):
    check_trees(spans := sent(receiver, RECORDINGS / "served/branch-inline-review.jsonl"))
    (call,) = (span for span in spans if span.name.startswith("execute_tool"))
    assert [span.name for span in spans if span.id == call.parent] == ["invoke_agent review"]


def test_a_closed_session_that_is_told_again_adds_only_its_new_turn(receiver, tmp_path):
    chat = TimedChat(restoring=False)
    for turns in (["one"], ["one", "two"]):
        for chat.turn in turns:
            chat.notify("turn/started", turn={"id": chat.turn})
            chat.raw(user(chat.turn), call("c"))
            chat.end_response(usage=USAGE)
            chat.end_turn()
        chat.harness("sessionClosed")
    spans = sent(receiver, recording(tmp_path / "in.jsonl", chat))
    assert (len(spans), len({span.trace for span in spans}), total(spans, "input_tokens")) == (6, 2, 20)


def test_a_turn_that_never_ends_is_sent_after_a_day_and_what_follows_joins_its_trace(receiver, tmp_path):
    chat = TimedChat(restoring=False)
    chat.start_turn(user("pay"), call("c"))
    chat.end_response(usage=USAGE)
    before = events_of(chat)
    assert step(receiver, tmp_path, before, later=QUIET_SECONDS - 60) == []
    first = step(receiver, tmp_path, [], later=QUIET_SECONDS)
    assert [span.attributes["itemfold.status"] for span in first] == ["unfinished", "completed", "unfinished"]
    chat.raw(output("c"), assistant("paid"))
    chat.end_response(usage=USAGE)
    chat.end_turn()
    (late,) = step(receiver, tmp_path, events_of(chat)[len(before) :], later=60)
    assert (late.name, late.trace, late.parent) == ("chat", first[0].trace, first[0].id)
    assert not files_with("pay", tmp_path) and not files_with("paid", tmp_path)
    with patch("time.time", return_value=time.time() + KEPT_SECONDS + 60):
        step(receiver, tmp_path, [])
    assert not files_with(late.attributes["itemfold.turn.id"], tmp_path)


@pytest.mark.parametrize("order", [("items", "activity"), ("activity", "items")])
def test_an_erasure_takes_one_tenants_unsent_turns(receiver, tmp_path, order):
    chat = TimedChat(restoring=False)
    for chat.thread in ("zoe", "bob"):
        chat.harness("labels", labels={"tenant": chat.thread})
        chat.start_turn(user(f"I am {chat.thread}"))
        chat.show("commandExecution", "c", command=f"echo {chat.thread}")
        chat.end_turn()
        chat.harness("sessionClosed")
    chat.harness("sessionErased", labels={"tenant": "zoe"})
    for name in order:
        step(receiver, tmp_path, [event for topic, event in chat.emitted if topic == name], send=False)
    assert files_with("I am bob", tmp_path) and not files_with("I am zoe", tmp_path) + files_with("echo zoe", tmp_path)
    spans = step(receiver, tmp_path, [], later=QUIET_SECONDS)
    assert [span.attributes["itemfold.label.tenant"] for span in spans] == ["bob"] * 2


def test_long_texts_are_cut_and_requests_stay_small(receiver, tmp_path):
    chat = TimedChat(restoring=False)
    chat.play(*(item for n in range(100) for item in (call(f"c{n}"), output(f"c{n}", "x " * 20_000))))
    assert len(step(receiver, tmp_path, events_of(chat))) == 201
    assert len(receiver.sizes) > 1 and max(receiver.sizes) < 1_000_000


@pytest.mark.parametrize("answer", [(401, "text/plain", b""), (302, "text/plain", b""), (200, "text/html", b"Log in")])
def test_what_the_receiver_does_not_take_stays(receiver, tmp_path, answer):
    receiver.answer = answer
    assert step(receiver, tmp_path, events_of(eventful("ann"))) == []
    done = run("export", SUB_AGENT, "--otlp", receiver.url)
    assert done.exit_code == 2 and "did not take" in done.stderr
    receiver.answer = TAKEN
    assert len({span.trace for span in step(receiver, tmp_path, [])}) == 3
    assert step(receiver, tmp_path, []) == []


def test_spans_that_the_receiver_drops_fail_the_command(receiver):
    answer = ExportTraceServiceResponse(partial_success={"rejected_spans": 1})
    receiver.answer = (*TAKEN[:2], answer.SerializeToString())
    assert run("export", SUB_AGENT, "--otlp", receiver.url).exit_code == 1


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ((), "either"),
        (("--otlp", "http://127.0.0.1:1"), "--state-dir"),
        ((SUB_AGENT, "--otlp", "127.0.0.1:1"), "such as http://"),
        ((SUB_AGENT, "--otlp", "http://127.0.0.1:port"), "such as http://"),
    ],
)
def test_wrong_options_get_advice(arguments, advice):
    done = run("export", *arguments)
    assert done.exit_code and advice in done.stderr


@pytest.mark.codex
def test_on_kafka_the_sdks_turns_outlast_a_dead_worker_an_absent_receiver_and_a_kill(deployment, receiver, tmp_path):
    deployment.create_topics(2).start_operator()
    receiver.answer = 503, "text/plain", b""
    command = "export", "--otlp", receiver.url, "--state-dir", tmp_path / "traces", "--commit-seconds", 0.1
    export = deployment.start(*command, env={"OTEL_EXPORTER_OTLP_TIMEOUT": "0.2"})
    with Assistant(DEFAULT_MODEL) as model:
        workers = Workers(tmp_path, model, session="s", labels={"tenant": "acme"})
        (config := workers.config()).env.update(deployment.env)
        with workers.on("a", config) as codex:
            thread = codex.thread_start(sandbox=Sandbox.full_access)
            thread.run("say one")
            thread.turn("pay")
            wait_until((workers.workspace / "paid").exists, "the payment")
            wait_until(lambda: "commandExecution" in str(deployment.events("activity")), "the command's start")
            workers.kill()
        with workers.on("a", config) as codex:
            codex.thread_resume(thread.id).run("say two")
    wait_until(lambda: export.metric("itemfold_export_unsent_turns") == 3, export.output)
    assert "another export" in deployment.itemfold(*command, "--once").stderr
    export.kill()

    receiver.answer = TAKEN
    for _ in range(2):
        assert deployment.itemfold(*command, "--once").returncode == 0
    check_trees(receiver.spans)
    assert [span.attributes["itemfold.status"] for span in receiver.named("invoke")] == [
        "completed",
        "interrupted",
        "completed",
    ]
    assert {span.name.split()[1] for span in receiver.named("execute")} == {"exec", "exec_command"}
    assert total(receiver.spans, "input_tokens") == 10 * len(model.requests) and total(receiver.spans, "cost")
    assert {span.attributes["itemfold.label.tenant"] for span in receiver.spans} == {"acme"}
