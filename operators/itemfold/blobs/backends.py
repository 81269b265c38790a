"""Stores blobs, and the archive's objects, in a folder or on S3. Every failure is an OSError."""

import asyncio
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol, cast

from itemfold.errors import ItemfoldError

if TYPE_CHECKING:
    from obstore.store import ClientConfig, RetryConfig

SILENCE_SECONDS = 3
PROBE_SECONDS = 1
SLOWEST_BYTES_A_SECOND = 64 * 1024
"""An upload that is slower than this counts as stalled."""
DELETES_AT_ONCE = 100
"""Few enough for the answer to come before it counts as silence."""
_CLIENT_OPTIONS = """allow_http allow_invalid_certificates connect_timeout default_content_type http1_only http2_only
http2_keep_alive_interval http2_keep_alive_timeout http2_keep_alive_while_idle http2_max_frame_size pool_idle_timeout
pool_max_idle_per_host proxy_url proxy_ca_certificate proxy_excludes randomize_addresses read_timeout timeout user_agent
"""


class Backend(Protocol):
    def put(self, folder: str, name: str, content: bytes) -> None:
        """Store a blob. One that is there already counts as written now."""

    def create(self, folder: str, name: str, content: bytes) -> bool:
        """Store an object unless one has its name, and return whether it did. Of two that try at once, one does."""

    def get(self, folder: str, name: str) -> bytes: ...

    def written(self, folder: str) -> dict[str, float]:
        """Return when each of a folder's blobs was last written, in seconds since 1970."""

    def delete(self, folder: str, names: list[str]) -> None: ...


class FolderBackend:
    def __init__(self, root: Path) -> None:
        self._root = root

    def put(self, folder: str, name: str, content: bytes) -> None:
        path = self._root / folder / name
        with suppress(FileNotFoundError):
            if path.stat().st_size == len(content):
                os.utime(path)
                return
        with self._draft(path, content) as draft:
            path.unlink(missing_ok=True)
            with suppress(FileExistsError):
                path.hardlink_to(draft)

    def create(self, folder: str, name: str, content: bytes) -> bool:
        path = self._root / folder / name
        with self._draft(path, content, prefix=f"{name}.") as draft:
            try:
                path.hardlink_to(draft)
            except FileExistsError:
                return False
        directory = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)
        return True

    @contextmanager
    def _draft(self, path: Path, content: bytes, prefix: str | None = None) -> Iterator[str]:
        self._root.mkdir(0o750, parents=True, exist_ok=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=prefix) as draft:
            draft.write(content)
            draft.flush()
            os.fchmod(draft.fileno(), 0o640)
            os.fsync(draft.fileno())
            yield draft.name

    def get(self, folder: str, name: str) -> bytes:
        return (self._root / folder / name).read_bytes()

    def written(self, folder: str) -> dict[str, float]:
        times = {}
        with suppress(FileNotFoundError), os.scandir(self._root / folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):  # It was a draft, or another replica has deleted it.
                    times[entry.name] = entry.stat().st_mtime
        return times

    def delete(self, folder: str, names: list[str]) -> None:
        for name in names:
            (self._root / folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            (self._root / folder).rmdir()


class S3Backend:
    """Stores blobs on S3. Credentials, the region and the endpoint come from the usual AWS_* variables."""

    def __init__(self, url: str) -> None:
        try:
            from obstore.store import S3Store
        except ImportError:
            raise ItemfoldError("S3 needs the extra: pip install 'itemfold[s3]'") from None
        silence, longest = timedelta(seconds=SILENCE_SECONDS), timedelta(hours=1)
        # An error that comes at once is retried, and silence is not.
        retries: RetryConfig = {"max_retries": 2, "retry_timeout": silence / 2}
        options: ClientConfig = {"connect_timeout": silence, "timeout": longest, **_client_variables()}
        with _as_os_error():
            self._store = S3Store.from_url(
                url, retry_config=retries, client_options={"read_timeout": silence, **options}
            )
            # A read timeout would count the whole upload as silence.
            self._uploads = S3Store.from_url(url, retry_config=retries, client_options=options)

    def put(self, folder: str, name: str, content: bytes) -> None:
        with _as_os_error(), ThreadPoolExecutor(1) as thread:  # The caller may be running an event loop.
            thread.submit(asyncio.run, self._upload(f"{folder}/{name}", content)).result()

    def create(self, folder: str, name: str, content: bytes) -> bool:
        from obstore.exceptions import AlreadyExistsError

        with _as_os_error(), suppress(AlreadyExistsError):
            asyncio.run(self._upload(f"{folder}/{name}", content, "create"))
            return True
        return False

    async def _upload(self, path: str, content: bytes, mode: Literal["create", "overwrite"] = "overwrite") -> None:
        """Upload for as long as the server answers other requests, since the client does not report progress."""
        upload = asyncio.ensure_future(self._uploads.put_async(path, content, mode=mode, use_multipart=False))
        watch = asyncio.create_task(self._until_silent(path))
        seconds = SILENCE_SECONDS + PROBE_SECONDS + len(content) / SLOWEST_BYTES_A_SECOND
        await asyncio.wait([upload, watch], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        watch.cancel()
        if upload.cancel():
            raise TimeoutError("S3 does not answer")
        upload.result()

    async def _until_silent(self, path: str) -> None:
        from obstore.exceptions import BaseError

        with suppress(TimeoutError):
            while True:
                await asyncio.sleep(PROBE_SECONDS)
                async with asyncio.timeout(SILENCE_SECONDS):
                    with suppress(BaseError, OSError):  # A refusal is an answer too.
                        await self._uploads.head_async(path)

    def get(self, folder: str, name: str) -> bytes:
        with _as_os_error():
            return bytes(self._store.get(f"{folder}/{name}").bytes())

    def written(self, folder: str) -> dict[str, float]:
        with _as_os_error():
            found = self._store.list(folder).collect()
        return {blob["path"].rpartition("/")[2]: blob["last_modified"].timestamp() for blob in found}

    def delete(self, folder: str, names: list[str]) -> None:
        with _as_os_error():
            for start in range(0, len(names), DELETES_AT_ONCE):
                self._store.delete([f"{folder}/{name}" for name in names[start : start + DELETES_AT_ONCE]])


def _client_variables() -> "ClientConfig":
    """Read the HTTP client's AWS_* variables. obstore drops them all once it is given any option."""
    given = {name: os.environ.get(f"AWS_{name.upper()}") for name in _CLIENT_OPTIONS.split()}
    return cast("ClientConfig", {name: value for name, value in given.items() if value})


@contextmanager
def _as_os_error() -> Iterator[None]:
    from obstore.exceptions import BaseError

    try:
        yield
    except FileNotFoundError:
        raise FileNotFoundError("S3: no such object") from None
    except BaseError as error:
        raise OSError(f"S3: {type(error).__name__}") from None  # Its text may quote a signed request.


def open_backend(location: str | Path, what: str = "blobs go") -> Backend:
    if str(location).startswith("s3://"):
        return S3Backend(str(location))
    if "://" in str(location):
        raise ItemfoldError(f"{what} in a folder, or under s3://BUCKET/PREFIX")
    return FolderBackend(Path(location).absolute())
