"""The archive's objects, and how each is named, written and read. None is ever changed. Every failure is an OSError."""

import io
import secrets
import sys
from collections.abc import Iterable, Iterator
from hashlib import sha256
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from itemfold.blobs.backends import open_backend
from itemfold.cache.archive.rows import Batch
from itemfold.cache.migrations import VERSION
from itemfold.errors import ItemfoldError
from itemfold.wire.decoding import CachedTopic

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

LOG, CATALOG = "log", "catalog"
SESSION_FOLDERS = [f"sessions/{number:02x}" for number in range(256)]
_ZSTD: dict[int, int] = {zstd.CompressionParameter.compression_level: 3, zstd.CompressionParameter.checksum_flag: 1}


class Damaged(OSError):
    """Raised for an object that is not what was written."""


class Position(Struct, frozen=True, array_like=True):
    """A row of `offsets`."""

    topic: str
    partition: int
    topic_id: str
    offset: int


class Gap(Struct, frozen=True):
    """Records that no cache has read: those from this position to what the topic still had."""

    start: Position
    found_at: float


class Manifest(Struct, kw_only=True):
    """The whole archive at one set of offsets. The one with the highest number counts."""

    format: int = VERSION
    """That of the database whose rows it has."""
    archive_id: str = ""
    number: int = 0
    commit_id: str = ""
    time: float = 0
    offsets: list[Position] = []
    gaps: list[Gap] = []
    segments: list[str] = []
    """The parts of the catalog. Each session has its entry in one of them."""

    def continues(self, earlier: "Manifest") -> bool:
        return self.archive_id == earlier.archive_id and self.number >= earlier.number


class Entry(Struct, array_like=True):
    """What a cache knows of a session without loading it."""

    session: str
    version: str
    origin: str
    """It changes when a cache puts in a copy that the others cannot have made from the topics."""
    objects: list[str]
    """A snapshot of its rows, and then batches of later events. Empty if the resident rows are all that it has."""
    snapshot_bytes: int
    event_bytes: int
    resident: list[Batch]
    wholeness: tuple[bool, int, int] = (True, 0, 0)
    summaries: bytes = b""
    id_digests: bytes = b""
    thread_digests: list[bytes] = []


class Event(NamedTuple):
    topic: CachedTopic
    partition: int
    body: bytes


def folder_of(session: str) -> str:
    return SESSION_FOLDERS[sha256(session.encode()).digest()[0]]


def new_name(number: int) -> str:
    """Name an object for the manifest with this number. If that manifest leaves it out, no later one will have it."""
    return f"{number:012}-{secrets.token_hex(8)}"


def number_in(name: str) -> int | None:
    return int(name[:12]) if name.isascii() and name[:12].isdigit() and len(name) >= 12 else None


def pack(values: Iterable[object]) -> tuple[bytes, int]:
    """Compress values one after another, and return them with their size before that."""
    compressor, parts, size = zstd.ZstdCompressor(options=_ZSTD), [], 0
    for value in map(msgspec.msgpack.encode, values):
        parts += [compressor.compress(len(value).to_bytes(4)), compressor.compress(value)]
        size += len(value)
    return b"".join([*parts, compressor.flush()]), size


def unpack(content: bytes, kind: Any) -> Iterator[Any]:
    try:
        with zstd.ZstdFile(io.BytesIO(content)) as file:
            while length := file.read(4):
                yield msgspec.msgpack.decode(file.read(int.from_bytes(length)), type=kind)
    except (zstd.ZstdError, EOFError, ValueError):
        raise Damaged("an object of the archive is damaged") from None


class Objects:
    def __init__(self, location: str) -> None:
        self.location, self.backend = location, open_backend(location, "the archive goes")
        self._is_checked = False

    def head(self) -> Manifest:
        """Return the latest manifest. That of an empty archive has the number 0."""
        names = [name for name in self.backend.written(LOG) if name.endswith(".json") and number_in(name)]
        if not names:
            return Manifest()
        name = max(names)
        try:
            content = self.backend.get(LOG, name)
            if (written := msgspec.json.decode(content, type=dict).get("format")) != VERSION:
                raise ItemfoldError(
                    f"{self.location} has format {written}, and this itemfold reads {VERSION}. Upgrade itemfold"
                )
            return msgspec.json.decode(content, type=Manifest)
        except ValueError:
            raise Damaged(f"{LOG}/{name} is damaged") from None

    def commit(self, manifest: Manifest) -> None:
        """Write a manifest, unless another replica has written one with its number. Read the head to know which."""
        name, content = f"{manifest.number:012}.json", msgspec.json.encode(manifest)
        if self.backend.create(LOG, name, content) and not self._is_checked:
            if self.backend.create(LOG, name, content):
                raise ItemfoldError(
                    f"{self.location} cannot be an archive: its server ignores If-None-Match. Use another server"
                )
            self._is_checked = True

    def entries(self, segment: str) -> list[Entry]:
        return list(unpack(self.backend.get(CATALOG, segment), Entry))

    def contents(self, session: str, names: Iterable[str]) -> list[bytes]:
        return [self.backend.get(folder_of(session), name) for name in names]
