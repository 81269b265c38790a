"""Standing in front of a server that speaks WebSocket, over TCP or a unix socket."""

import asyncio
import errno
import itertools
import logging
import socket
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, web
from multidict import CIMultiDict
from yarl import URL

from itemfold.capture.holding import POLL_SECONDS, IsReady
from itemfold.capture.pipeline import Pipeline
from itemfold.capture.rollouts.files import default_home
from itemfold.capture.transports.clients import Clients
from itemfold.capture.transports.interceptor import MAX_LINE_BYTES, Editor, Interceptor, NewGate, Refusal, Wires
from itemfold.capture.transports.outlet import Outlet, ThreadOf
from itemfold.errors import ItemfoldError
from itemfold.observe.http import quiet_runner

log = logging.getLogger("itemfold")

CONNECT_SECONDS = 10
CONTROL_SOCKET = "app-server-control/app-server-control.sock"
"""What Codex means by a bare `unix://`, in its home."""
_OF_ONE_HOP = ("connection", "upgrade", "host", "content-length", "transfer-encoding", "sec-websocket-")

Upstream = aiohttp.ClientWebSocketResponse[bool]


class Address(NamedTuple):
    url: URL
    socket_path: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Address":
        if text.startswith("unix://"):
            return cls(URL("ws://localhost"), text.removeprefix("unix://") or str(default_home() / CONTROL_SOCKET))
        with suppress(ValueError):
            if (url := URL(text)).scheme in ("ws", "wss") and url.host and url.explicit_port is not None:
                return cls(url.origin())
        raise ItemfoldError("an address is ws://HOST:PORT, unix://PATH or unix://")


class SocketRelay:
    """Passes clients to the server, which does all authentication: it gets their headers, and they its refusal."""

    def __init__(
        self, upstream: Address, pipeline: Pipeline, edit: Editor | None = None, gate: NewGate | None = None
    ) -> None:
        self._upstream, self._pipeline, self._clients, self._edit = upstream, pipeline, Clients(pipeline), edit
        self._gate, self._numbers = gate, itertools.count()
        self._links: dict[int, Upstream] = {}

    @asynccontextmanager
    async def listening(self, address: Address) -> AsyncIterator[None]:
        path = self._upstream.socket_path
        connector = aiohttp.UnixConnector(path, limit=0) if path else aiohttp.TCPConnector(limit=0)
        timeout = aiohttp.ClientTimeout(total=CONNECT_SECONDS)
        async with aiohttp.ClientSession(
            connector=connector, timeout=timeout, cookie_jar=aiohttp.DummyCookieJar()
        ) as s:
            app = web.Application()
            app.router.add_get("/{path:.*}", partial(self._serve, s))
            async with quiet_runner(app) as runner:
                await _listen(runner, address)
                log.info("listening on %s", address.socket_path or f"port {runner.addresses[0][1]}")
                yield

    async def inject_reply(self, thread: str, line: bytes, may: Callable[[], bool]) -> None:
        source = self._clients.source_of(thread)
        if source is not None and (link := self._links.get(source)) and may():
            with suppress(ConnectionError):
                await link.send_frame(line, WSMsgType.TEXT)

    async def _serve(self, session: aiohttp.ClientSession, request: web.Request) -> web.StreamResponse:
        headers = CIMultiDict((k, v) for k, v in request.headers.items() if not k.lower().startswith(_OF_ONE_HOP))
        url = self._upstream.url.with_path(request.rel_url.raw_path, encoded=True).with_query(request.query)
        offered = [name.strip() for name in request.headers.get("Sec-WebSocket-Protocol", "").split(",") if name]
        try:
            if not web.WebSocketResponse().can_prepare(request):
                async with session.get(url, headers=headers, allow_redirects=False) as answer:
                    return web.Response(status=answer.status, body=await answer.read())
            link = await session.ws_connect(
                url, headers=headers, protocols=offered, max_msg_size=MAX_LINE_BYTES, decode_text=False
            )
        except aiohttp.WSServerHandshakeError as refusal:
            return web.Response(status=refusal.status if refusal.status >= 400 else 502)
        except (aiohttp.ClientError, TimeoutError) as error:
            log.error("cannot reach the server: %s", type(error).__name__)
            return web.Response(status=502)
        chosen = [link.protocol] if link.protocol else []
        client = web.WebSocketResponse(protocols=chosen, max_msg_size=MAX_LINE_BYTES, compress=False, decode_text=False)
        number = next(self._numbers)
        self._links[number] = link
        try:
            await client.prepare(request)
            await self._relay(number, client, link)
        finally:
            del self._links[number]
            await link.close()
            self._clients.leave(number)
        return client

    async def _relay(self, number: int, client: web.WebSocketResponse[bool], link: Upstream) -> None:
        """Pass messages both ways. A turn goes on when its client leaves, so the link stays until that turn ends."""
        interceptor = Interceptor(self._pipeline, self._edit, partial(self._clients.offer, number))
        to_server = _FrameWriter(link, interceptor.thread_of_client_line)
        to_client = _FrameWriter(client, interceptor.thread_of_server_line)

        async def forward(line: bytes, kind: WSMsgType = WSMsgType.TEXT) -> None:
            try:
                own_request, line, is_ready = interceptor.from_client(line)
            except Refusal as refusal:
                await to_client.write(refusal.reply)
                return
            if own_request:
                await to_server.write(own_request)
            await to_server.write(line, kind, is_ready)

        gate = self._gate and self._gate(Wires(*map(_for_other_threads, (forward, to_server.write, to_client.write))))

        async def requests() -> None:
            async for message in client:
                if message.type in (WSMsgType.TEXT, WSMsgType.BINARY) and not (gate and gate.holds(message.data)):
                    await forward(message.data, message.type)
            if gate:
                await asyncio.to_thread(gate.drain)
            await to_server.drain()
            if not self._clients.is_needed(number):
                await link.close()

        sending = asyncio.create_task(requests())
        try:
            async for message in link:
                if message.type in (WSMsgType.TEXT, WSMsgType.BINARY):
                    is_ready = interceptor.offer("server", message.data)
                    if not (interceptor.is_own_reply(message.data) or (gate and gate.hides(message.data))):
                        await to_client.write(message.data, message.type, is_ready)
                if client.closed and not self._clients.is_needed(number):
                    break
            await to_client.drain()
        finally:
            sending.cancel()
            await client.close(code=WSCloseCode.OK if link.close_code == WSCloseCode.OK else WSCloseCode.GOING_AWAY)


def _for_other_threads(send: Callable[[bytes], Coroutine[object, object, None]]) -> Callable[[bytes], None]:
    loop = asyncio.get_running_loop()
    return lambda line: asyncio.run_coroutine_threadsafe(send(line), loop).result()


class _FrameWriter:
    """Writes frames to one side, each as soon as its thread lets it go."""

    def __init__(self, target: Upstream | web.WebSocketResponse[bool], thread_of: ThreadOf) -> None:
        self._target, self._outlet = target, Outlet[WSMsgType](thread_of)
        self._releasing: asyncio.Task[None] | None = None
        self._writing = asyncio.Lock()

    async def write(self, line: bytes, kind: WSMsgType = WSMsgType.TEXT, is_ready: IsReady | None = None) -> None:
        if not self._outlet.holds(line, kind, is_ready):
            await self._send([(line, kind)])
        elif self._releasing is None or self._releasing.done():
            self._releasing = asyncio.create_task(self._release())

    async def drain(self) -> None:
        if self._releasing:
            await self._releasing

    async def _release(self) -> None:
        while self._outlet.is_holding:
            await asyncio.sleep(POLL_SECONDS)
            await self._send(self._outlet.due())

    async def _send(self, frames: list[tuple[bytes, WSMsgType]]) -> None:
        async with self._writing:
            with suppress(ConnectionError):
                for line, kind in frames:
                    await self._target.send_frame(line, kind)


async def _listen(runner: web.AppRunner, address: Address) -> None:
    path, url = address.socket_path, address.url
    try:
        await (web.SockSite(runner, _private_socket(path)) if path else web.TCPSite(runner, url.host, url.port)).start()
    except OSError as error:
        raise ItemfoldError(f"cannot listen on {address.socket_path or address.url}: {error.strerror}") from None


def _private_socket(path: str) -> socket.socket:
    """Bind a socket that only its owner may connect to. Nobody can connect before it listens."""
    if Path(path).is_symlink() and not Path(path).exists():  # A server that has gone left it.
        Path(path).unlink()
    if Path(path).is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(path) == errno.ECONNREFUSED:  # A killed tap left it.
                Path(path).unlink()
    if path.endswith(CONTROL_SOCKET):
        Path(path).parent.mkdir(mode=0o700, exist_ok=True)
    bound = socket.socket(socket.AF_UNIX)
    bound.bind(path)
    Path(path).chmod(0o600)
    return bound
