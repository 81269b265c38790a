"""HTTP bodies. A large one is built in a thread, and waits for its client in a file."""

import asyncio
import hashlib
import io
import os
import sqlite3
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import BinaryIO, NamedTuple

from aiohttp import web

from itemfold.cache.database import Result, file_of, in_thread, snapshot
from itemfold.cache.http.problems import Refusal
from itemfold.wire.jsontext import encode

CHUNK_BYTES = 256 * 1024
CHUNK_SECONDS = 30
"""How long a client may take over one chunk."""
MOST_LARGE_AT_ONCE = 32
JSON = "application/json"

Write = Callable[[bytes], object]


class Body(NamedTuple):
    etag: str
    content: bytes | BinaryIO
    content_type: str = JSON


def body_of(content: bytes, content_type: str = JSON) -> Body:
    return Body(hashlib.sha256(content).hexdigest()[:32], content, content_type)


class ResponseBuilder:
    """Builds one body at a time. Each kind of route has its own builder, so that no page delays a history."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database, self._path = database, file_of(database)
        self._builder = ThreadPoolExecutor(1, "itemfold-bodies")
        self._open = 0

    async def answer(
        self, request: web.Request, write: Callable[[sqlite3.Connection, Write], object], content_type: str = JSON
    ) -> web.StreamResponse:
        with ExitStack() as files:
            _, body = await self.build(write, files)
            return await respond(request, body._replace(content_type=content_type))

    async def build(
        self, write: Callable[[sqlite3.Connection, Write], Result], files: ExitStack
    ) -> tuple[Result, Body]:
        """Build a body in a thread, or raise Refusal when busy. What it opens lasts until `files` is closed."""
        if self._path is None:
            return _written(write, self._database, io.BytesIO())
        if self._open >= MOST_LARGE_AT_ONCE:
            raise Refusal(503, "busy", "too many large answers are being sent", {"Retry-After": "5"})
        self._open += 1
        files.callback(self._count_out)
        file = files.enter_context(tempfile.TemporaryFile(dir=self._path.parent))  # noqa: SIM115
        return await self.run(lambda database: _written(write, database, file))

    async def run(self, read: Callable[[sqlite3.Connection], Result]) -> Result:
        """Call a function in the thread, on a snapshot of the database."""
        if self._path is None:
            return read(self._database)
        # The snapshot is taken at once, so that what the caller knows of the cache's lag is true of it.
        with snapshot(self._path) as database:
            return await in_thread(self._builder, read, database)

    def _count_out(self) -> None:
        self._open -= 1


def _written(
    write: Callable[[sqlite3.Connection, Write], Result], database: sqlite3.Connection, file: BinaryIO
) -> tuple[Result, Body]:
    result = write(database, file.write)
    file.seek(0)
    return result, Body(hashlib.file_digest(file, "sha256").hexdigest()[:32], file)  # type: ignore[call-overload]


async def respond_json(request: web.Request, value: object) -> web.StreamResponse:
    return await respond(request, body_of(encode(value)))


async def respond(request: web.Request, body: Body) -> web.StreamResponse:
    etag, content, content_type = body
    unchanged = any(known.value in (etag, "*") for known in request.if_none_match or ())
    headers = {"ETag": f'"{etag}"', "Cache-Control": "private, no-cache"}
    if unchanged:
        return web.Response(status=304, headers=headers)
    if isinstance(content, bytes):
        return web.Response(body=content, headers=headers | {"Content-Type": content_type})
    response = web.StreamResponse(headers=headers | {"Content-Type": content_type})
    response.content_length = content.seek(0, os.SEEK_END)
    content.seek(0)
    try:
        await response.prepare(request)
        while request.method != "HEAD" and (chunk := content.read(CHUNK_BYTES)):
            async with asyncio.timeout(CHUNK_SECONDS):
                await response.write(chunk)
    except (TimeoutError, ConnectionError):
        if request.transport:
            request.transport.abort()
    return response
