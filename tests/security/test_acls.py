"""The table of ACLs in docs/security.md, against the broker's authorizer: all suffice, and each is needed."""

import asyncio
import json
import os
import re
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import pytest
from confluent_kafka import admin

from itemfold.errors import ItemfoldError
from itemfold.executor import Connection, Executor
from itemfold.wire.events import OUTPUT_TOPICS, Activity, ResultAccepted
from tests.cache.service import Publisher, eventually
from tests.cache.stories import Story
from tests.capture.journey import Journey
from tests.capture.support import request
from tests.deploy.traffic import SAMPLE, SESSION, traffic
from tests.support.deployment import ITEMFOLD
from tests.support.waiting import wait_until

MANUAL = Path(__file__).parents[2] / "docs/security.md"
RESOURCES = {
    "Topic": admin.ResourceType.TOPIC,
    "Group": admin.ResourceType.GROUP,
    "TransactionalId": admin.ResourceType.TRANSACTIONAL_ID,
}


ASKED = {"id": 0, "method": "item/tool/call", "params": {"threadId": "t", "callId": "c"}}


class Acl(NamedTuple):
    operation: str
    resource: str
    name: str


def documented():
    table = {}
    for commands, operation, resource, names in re.findall(
        rf"^\| (`.*`) \| (\w+) \| ({'|'.join(RESOURCES)}) \| (.*) \|$", MANUAL.read_text(), re.M
    ):
        for command in re.findall("`(.*?)`", commands):
            table.setdefault(command, []).extend(Acl(operation, resource, n) for n in re.findall("`(.*?)`", names))
    return table


def user_with(acls, cluster, deployment):
    """The environment of a new user who has these ACLs and no others."""
    user, settings = cluster.new_restricted_user()
    allow_only(user, acls, cluster, deployment)
    return settings


def allow_only(user, acls, cluster, deployment):
    allow, patterns = admin.AclPermissionType.ALLOW, admin.ResourcePatternType
    bindings = [
        admin.AclBinding(
            RESOURCES[acl.resource],
            acl.name.replace("PREFIX", deployment.prefix).removesuffix("*"),
            patterns.PREFIXED if acl.name.endswith("*") else patterns.LITERAL,
            f"User:{user}",
            "*",
            admin.AclOperation[re.sub(r"\B(?=[A-Z])", "_", acl.operation).upper()],
            allow,
        )
        for acl in acls
    ]
    anything = (admin.ResourceType.ANY, None, patterns.ANY, f"User:{user}", None, admin.AclOperation.ANY, allow)
    granted = admin.AclBindingFilter(*anything)
    for had in set(cluster.admin.describe_acls(granted).result(30)).difference(bindings):
        exactly = had.restype, had.name, had.resource_pattern_type, had.principal, had.host, had.operation, allow
        (deleted,) = cluster.admin.delete_acls([admin.AclBindingFilter(*exactly)]).values()
        deleted.result(30)
    if bindings:
        for created in cluster.admin.create_acls(bindings).values():
            created.result(30)
    wait_until(lambda: len(cluster.admin.describe_acls(granted).result(30)) == len(acls), "the ACLs to apply")


# Each of these uses one command for its whole job, and returns None or else what it complained of.


def complaint(done):
    return done.stderr if done.returncode else None


def until_done_or_exit(service, done):
    wait_until(lambda: service.process.poll() is not None or done(), service.output, 30)
    return service.output() if service.process.poll() else None


def create_topics(deployment, env):
    fresh = {"ITEMFOLD_PREFIX": f"{deployment.prefix}.fresh"}
    return complaint(deployment.itemfold("topics", "create", "--partitions", 1, env=env | fresh))


def run(deployment, env):
    """Fold, and then restore on an empty disk."""
    records = traffic()
    deployment.produce(records)
    first = deployment.start_operator(env=env)
    if said := until_done_or_exit(first, lambda: first.metric("itemfold_records_total") == len(records)):
        return said
    first.stop()
    second = deployment.start_operator(env=env, name="empty")
    return until_done_or_exit(second, lambda: ready(second))


def publish(deployment, env):
    return complaint(deployment.itemfold("publish", SAMPLE, env=env))


def tap(deployment, env):
    """Resume a thread twice, with `cat` for a server. The second time, the tap asks whether the session is open."""
    thread = Journey(deployment.directory, 0).run(steps=0).thread
    reply = {"id": 1, "result": {"thread": {"id": thread.id, "path": str(thread.path)}}}
    lines = "".join(json.dumps(each) + "\n" for each in (request(1, "thread/resume", threadId=thread.id), reply))
    options = ("--spool-dir", deployment.directory, "--flush-seconds", 3)
    said = "".join(deployment.itemfold("tap", *options, "cat", env=env, input=lines).stderr for _ in range(2))
    return None if any(b"rollout/caughtUp" in record.value() for record in deployment.read("raw")) else said


def restore(deployment, env):
    """The operator and the cache have every right."""
    thread = Journey(deployment.directory, 0).run(steps=0).thread
    deployment.itemfold("publish", thread.path)
    deployment.start_operator()
    url = f"http://127.0.0.1:{deployment.start('cache', '--state-dir', deployment.state_dir('cache')).ready().port}"
    options = "--thread", thread.id, "--codex-home", deployment.directory / "new", "--restore-seconds", 100
    return complaint(deployment.itemfold("restore", url, *options, env=env))


def tap_answering(deployment, env):
    """The server is `cat`, so it asks whatever it is sent, and shows the answer that it gets."""
    command = [ITEMFOLD, "tap", "--answer", "--spool-dir", deployment.directory, "--flush-seconds", "0", "cat"]
    out, log = deployment.directory / "out", deployment.directory / "log"
    with ExitStack() as stack:
        files = {"stdout": stack.enter_context(out.open("wb")), "stderr": stack.enter_context(log.open("wb"))}
        tap = subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | deployment.env | env, **files)
        stack.enter_context(tap)
        tap.stdin.write(json.dumps(ASKED).encode() + b"\n")
        tap.stdin.flush()
        wait_until(lambda: deployment.read("raw") or "allow this" in log.read_text(), log.read_text)
        for record in deployment.read("raw"):
            connection = dict(record.headers())["connection"].decode()
            ids = {"provider_thread_id": "t", "provider_turn_id": None, "provider_call_id": "c", "call_id": "c"}
            send(deployment, "results", ResultAccepted(connection=connection, reply={"id": 0, "result": 1}, **ids))
        wait_until(lambda: "result" in out.read_text() or "allow this" in log.read_text(), log.read_text)
    return None if "result" in out.read_text() else log.read_text()


def executor(deployment, env):
    async def answer(connection):
        async with Executor(connection) as running:
            with suppress(TimeoutError):  # No operator is there to say the outcome.
                await running.answer(await anext(aiter(running)), {}, seconds=2)

    send(deployment, "activity", Activity(session="s", method="item/tool/call", params={}, request_id=1))
    names = ("bootstrap_servers", "security_protocol", "sasl_mechanism", "sasl_username", "sasl_password")
    given = {name: value for name in names if (value := env.get(f"ITEMFOLD_{name.upper()}"))}
    try:
        asyncio.run(answer(Connection(prefix=deployment.prefix, **given)))
    except ItemfoldError as error:
        return str(error)
    return None if deployment.read("raw") else "nothing was sent"


def send(deployment, topic, event):
    producer = deployment.producer()
    producer.produce(deployment.topic(topic), msgspec.json.encode(event))
    producer.flush()


def cache(deployment, env, *flags):
    service = deployment.start("cache", *flags, "--state-dir", deployment.state_dir(), env=env)
    wait_until(lambda: service.process.poll() or "cut off" in service.output() or ready(service), service.output, 30)
    return None if ready(service) and "allow this" not in service.output() else service.output()


def ready(service):
    return service.get("/readyz")[0] == 200


def explain(deployment, env):
    deployment.produce(traffic())
    return complaint(deployment.itemfold("explain", "--session", SESSION, env=env))


def export(deployment, env):
    return complaint(deployment.itemfold("export", "--tables", deployment.directory / "tables", "--once", env=env))


def erase(deployment, env):
    """A session that is nowhere is looked for everywhere. No operator is there to answer."""
    for name in ("raw", *OUTPUT_TOPICS):
        send(deployment, name, {})
    said = complaint(deployment.itemfold("erase", "--session", "s", "--force", "--yes", "--wait-seconds", 0, env=env))
    return None if "has not erased" in said else said


def status(deployment, env):
    return complaint(deployment.itemfold("status", env=env))


def dead_letters(deployment, env):
    producer = deployment.producer()
    producer.produce(deployment.topic("dead-letters"), b"something to read")
    producer.flush()
    done = deployment.itemfold("dead-letters", env=env)
    return None if "is not a dead letter" in done.stderr else done.stderr


USES = {
    "topics create": create_topics,
    "run": run,
    "publish": publish,
    "tap": tap,
    "restore": restore,
    "tap --answer": tap_answering,
    "Executor": executor,
    "cache": cache,
    "cache --no-activity": lambda deployment, env: cache(deployment, env, "--no-activity"),
    "explain": explain,
    "export": export,
    "erase": erase,
    "status": status,
    "dead-letters": dead_letters,
}
TABLE = documented()


@pytest.mark.parametrize("command", USES)
def test_the_listed_acls_suffice(command, cluster, deployment):
    assert USES[command](deployment, user_with(TABLE[command], cluster, deployment)) is None


@pytest.mark.parametrize(
    ("command", "withheld"),
    [pytest.param(command, acl, id=" ".join((command, *acl))) for command, acls in TABLE.items() for acl in acls],
)
def test_without_any_one_the_command_says_that_it_is_not_allowed(command, withheld, cluster, deployment):
    others = [acl for acl in TABLE[command] if acl != withheld]

    said = USES[command](deployment, user_with(others, cluster, deployment))

    assert re.search("Authorization|allow this user|may not", said or "it worked"), said
    assert not re.search("^Traceback", said, re.M)


@pytest.mark.parametrize("besides", [[], [Acl("Describe", "Topic", "PREFIX.activity")]], ids=["hidden", "described"])
def test_a_cache_does_without_activity_for_as_long_as_it_may_not_read_it(besides, cluster, deployment):
    (user, env), story = cluster.new_restricted_user(), Story("chat")
    story.says("hello")
    Publisher(deployment).send(story.records())
    allow_only(user, fewer := TABLE["cache --no-activity"] + besides, cluster, deployment)
    service = deployment.start("cache", "--state-dir", deployment.state_dir(), env=env)

    def does_without():
        wait_until(lambda: service.metric("itemfold_cache_activity_unreadable") == 1, service.output)
        eventually(service, "chat", verdict="complete")
        status, problem, *_ = service.get("/v1/sessions/chat/activity")
        assert status == 404
        assert f"allow this user to read {deployment.topic('activity')}" in problem.decode()

    eventually(service, "chat", verdict="complete")
    does_without()
    allow_only(user, TABLE["cache"] + besides, cluster, deployment)
    wait_until(lambda: service.get("/v1/sessions/chat/activity?after=other:0")[0] == 200, service.output)
    allow_only(user, fewer, cluster, deployment)
    does_without()
