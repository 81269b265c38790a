"""A history as an HTTP body. A large one is built in a thread, and waits for its client in a file."""

import asyncio
import hashlib
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import BinaryIO, NamedTuple

from aiohttp import web

from itemfold.cache.database import snapshot
from itemfold.cache.history import CacheReason, Histories, History, Repairs, View
from itemfold.wire.jsontext import encode

CHUNK_BYTES = 256 * 1024
CHUNK_SECONDS = 30
"""How long a client may take over one chunk."""
MOST_LARGE_AT_ONCE = 32


class Busy(Exception):
    pass


class Wanted(NamedTuple):
    session: str
    timeline: str
    view: View
    repairs: Repairs


class Body(NamedTuple):
    judged: History
    etag: str
    content: bytes | BinaryIO


def etag_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


class Bodies:
    def __init__(self, histories: Histories) -> None:
        self._histories = histories
        self._builder = ThreadPoolExecutor(1, "itemfold-history")
        self._large = 0

    async def build(self, wanted: Wanted, doubts: list[CacheReason], files: ExitStack) -> Body:
        """Raises Unknown or Busy. What it opens lasts until `files` is closed."""
        path = self._histories.file
        if path is None or not self._histories.is_large(wanted.session, wanted.timeline):
            history = self._histories.history(wanted.session, wanted.timeline, doubts, wanted.view, wanted.repairs)
            content = encode(history)
            return Body(history, etag_of(content), content)
        if self._large >= MOST_LARGE_AT_ONCE:
            raise Busy
        self._large += 1
        files.callback(self._count_out)
        file = files.enter_context(tempfile.TemporaryFile(dir=path.parent))  # noqa: SIM115
        # Taken now, while the doubts still describe it.
        database = files.enter_context(snapshot(path))
        building = asyncio.get_running_loop().run_in_executor(
            self._builder, _write, Histories(database, self._histories.blobs), file, wanted, doubts
        )
        try:
            return await asyncio.shield(building)
        finally:
            await asyncio.wait([building])
            database.close()

    def _count_out(self) -> None:
        self._large -= 1


def _write(histories: Histories, file: BinaryIO, wanted: Wanted, doubts: list[CacheReason]) -> Body:
    judged = histories.write_history(file.write, wanted.session, wanted.timeline, doubts, wanted.view, wanted.repairs)
    file.seek(0)
    return Body(judged, hashlib.file_digest(file, "sha256").hexdigest()[:32], file)  # type: ignore[call-overload]


async def respond(request: web.Request, etag: str, content: bytes | BinaryIO) -> web.StreamResponse:
    unchanged = any(known.value in (etag, "*") for known in request.if_none_match or ())
    headers = {"ETag": f'"{etag}"', "Cache-Control": "private, no-cache"}
    if unchanged:
        return web.Response(status=304, headers=headers)
    if isinstance(content, bytes):
        return web.Response(body=content, content_type="application/json", headers=headers)
    response = web.StreamResponse(headers=headers | {"Content-Type": "application/json"})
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
