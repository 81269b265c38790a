"""The tap in front of a real server that speaks WebSocket."""

import itertools
import os
import stat
import subprocess
import tempfile
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from pathlib import Path

import aiohttp
import pytest

from tests.capture.oracle import Agent
from tests.capture.support import fold, histories, of_type
from tests.support.appserver import DEFAULT_MODEL, AppServer, codex_binary
from tests.support.deployment import ITEMFOLD, itemfold
from tests.support.waiting import free_port, wait_until

pytestmark = pytest.mark.codex


class Machine:
    def __init__(self, stack, folder):
        self._stack, self.folder, self.out = stack, folder, folder / "out.jsonl"
        self.model = stack.enter_context(Agent(DEFAULT_MODEL))
        (folder / "config.toml").write_text(self.model.config)
        self.env = {"PATH": os.environ["PATH"], "HOME": str(folder), "CODEX_HOME": str(folder)}

    def start(self, *command, **options):
        log = self._stack.enter_context((self.folder / "log").open("ab"))
        process = subprocess.Popen(list(map(str, command)), env=self.env, cwd=self.folder, stderr=log, **options)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def wait_for_log(self, text):
        wait_until(lambda: text in (self.folder / "log").read_text(), (self.folder / "log").read_text)

    def serve(self, listen, upstream, *flags, tap=()):
        self.start(codex_binary(), "app-server", "--listen", upstream, *flags)
        if upstream.startswith("unix"):
            path = upstream.removeprefix("unix://") or self.folder / "app-server-control/app-server-control.sock"
            wait_until(Path(path).exists, "the server's socket")
        else:
            self.wait_for_log(upstream)
        tap = self.start(ITEMFOLD, "tap", "--out", self.out, "--listen", listen, "--upstream", upstream, *tap)
        self.wait_for_log('"listening on')
        return tap


@pytest.fixture
def machine():
    with ExitStack() as stack:  # A socket's path has to be short.
        yield Machine(stack, Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))))


class Client:
    def __init__(self, link):
        self._link, self._ids = link, itertools.count()

    async def until(self, matches):
        while not matches(message := await self._link.receive_json()):
            pass
        return message

    async def request(self, method, **params):
        await self._link.send_json({"id": (number := next(self._ids)), "method": method, "params": params})
        reply = await self.until(lambda message: "method" not in message)
        assert reply["id"] == number
        return reply.get("result", reply)

    async def start_thread(self, session):
        config = {"itemfold": {"session": session}}
        return (await self.request("thread/start", config=config, approvalPolicy="never"))["thread"]["id"]

    async def start_turn(self, thread, text):
        await self.request("turn/start", threadId=thread, input=[{"type": "text", "text": text}])

    async def finish_turn(self):
        await self.until(lambda message: message.get("method") == "turn/completed")


@asynccontextmanager
async def connect(url, token="sesame"):
    is_unix = url.startswith("unix")
    connector = aiohttp.UnixConnector(url.removeprefix("unix://")) if is_unix else None
    async with (
        aiohttp.ClientSession(connector=connector, headers={"Authorization": f"Bearer {token}"}) as session,
        session.ws_connect("ws://localhost" if is_unix else url) as link,
    ):
        client = Client(link)
        await client.request("initialize", clientInfo={"name": "itemfold-tests", "version": "1"})
        await link.send_json({"method": "initialized"})
        yield client


@pytest.mark.parametrize("transport", ["ws", "unix"])
async def test_several_clients_run_turns_at_once_and_each_item_comes_once(machine, transport):
    places = [f"127.0.0.1:{free_port()}" if transport == "ws" else machine.folder / name for name in ("tap", "server")]
    listen, upstream = (f"{transport}://{place}" for place in places)
    tap = machine.serve(listen, upstream)
    assert transport == "ws" or stat.S_IMODE(places[0].stat().st_mode) == 0o600

    async with AsyncExitStack() as stack:
        ann, bob, watcher = [await stack.enter_async_context(connect(listen)) for _ in range(3)]
        threads = {ann: await ann.start_thread("ann"), bob: await bob.start_thread("bob")}
        for client, text in ((ann, "from ann"), (bob, "from bob")):
            await client.start_turn(threads[client], text)
        for client in threads:
            await client.finish_turn()
        await watcher.request("thread/resume", threadId=threads[ann])
        await watcher.start_turn(threads[ann], "from the watcher")
        for client in (watcher, ann):
            await client.finish_turn()
    tap.terminate()
    assert tap.wait(30) == 0

    events = fold(machine.out)
    assert sorted(histories(events)) == [["from ann", "ok", "from the watcher", "ok"], ["from bob", "ok"]]
    assert sorted(event["session"] for event in of_type("turn.completed", events)) == ["ann", "ann", "bob"]
    assert of_type("timeline.incomplete", events) == []


async def test_the_servers_own_authentication_decides(machine):
    (machine.folder / "token").write_text("sesame")
    listen, upstream = (f"ws://127.0.0.1:{free_port()}" for _ in range(2))
    machine.serve(listen, upstream, "--ws-auth", "capability-token", "--ws-token-file", machine.folder / "token")
    async with connect(listen) as client:
        await client.start_thread("ann")
    with pytest.raises(aiohttp.WSServerHandshakeError, match="401"):
        async with connect(listen, "wrong"):
            pass
    assert "sesame" not in machine.out.read_text() + (machine.folder / "log").read_text()


def test_it_listens_beyond_loopback_only_when_told_to(tmp_path):
    done = itemfold("tap", "--out", tmp_path / "out", "--listen", "ws://tap.invalid:1", "--upstream", "unix://server")
    assert (done.returncode, "--beyond-loopback" in done.stderr) == (2, True)


def test_under_the_proxy_the_tap_says_that_it_is_other_protocol_and_hangs_nothing(machine):
    path = machine.folder / "server"
    machine.start(codex_binary(), "app-server", "--listen", f"unix://{path}")
    wait_until(path.exists, "the server's socket")
    command = "tap", "--out", machine.out, "--raw-events", "--", codex_binary(), "app-server", "proxy", "--sock", path
    tap = machine.start(ITEMFOLD, *command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    headers = "Host: localhost", "Upgrade: websocket", "Connection: Upgrade", "Sec-WebSocket-Version: 13"
    tap.stdin.write("\r\n".join(["GET / HTTP/1.1", *headers, f"Sec-WebSocket-Key: {'A' * 22}==", "", ""]).encode())
    assert b" 101 " in tap.stdout.readline()
    while tap.stdout.readline().strip():
        pass

    tap.stdin.write(b"\x89\x80\0\0\0\0")  # A ping, with no line ending in it.

    assert tap.stdout.read(2) == b"\x8a\0"
    machine.wait_for_log("NOT CAPTURING")


async def test_a_refusal_comes_back_and_the_taps_own_question_does_not(machine):
    listen = f"unix://{machine.folder}/tap"
    tap = machine.serve(listen, "unix://")

    async with connect(listen) as ann, connect(listen) as bob:
        opened = await ann.request("thread/start", serviceTier="priority", config={"itemfold": {"session": "ann"}})
        await ann.start_turn(thread := opened["thread"]["id"], "hello")
        await ann.finish_turn()
        refusal = await bob.request("thread/resume", threadId=thread, config={"itemfold": {"session": "bob"}})
    tap.terminate()
    assert tap.wait(30) == 0

    assert "another session" in refusal["error"]["message"]
    assert b'"tap/serviceTiers"' in machine.out.read_bytes()


async def test_a_client_resumes_a_thread_that_another_machine_ran(machine):
    recorder = ITEMFOLD, "tap", "--out", machine.out, "--"
    with AppServer(machine.folder / "elsewhere", machine.model, wrapper=recorder, raw=False) as elsewhere:
        elsewhere.turn(thread := elsewhere.start_thread(), "from elsewhere")
        elsewhere.stop()
    listen, upstream = (f"ws://127.0.0.1:{free_port()}" for _ in range(2))
    machine.serve(listen, upstream, tap=["--restore-from", machine.out])

    async with connect(listen) as client:
        assert (await client.request("thread/resume", threadId=thread[:-4] + "0000"))["error"]["code"] == -32050
        await client.request("thread/resume", threadId=thread)
        await client.start_turn(thread, "from here")
        await client.finish_turn()

    assert "from elsewhere" in str(machine.model.inputs[-1])
    assert histories(fold(machine.out)) == [["from elsewhere", "ok", "from here", "ok"]]
