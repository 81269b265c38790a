"""Where blobs lie: in a folder, or on S3. Every failure is an OSError."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Protocol

from itemfold.errors import ItemfoldError


class Place(Protocol):
    def put(self, folder: str, name: str, content: bytes) -> None:
        """One that is there already counts as written now."""

    def get(self, folder: str, name: str) -> bytes: ...

    def written(self, folder: str) -> dict[str, float]:
        """When each of a folder's blobs was last written, in seconds since 1970."""

    def delete(self, folder: str, names: list[str]) -> None: ...


class Folder:
    def __init__(self, root: Path) -> None:
        self._root = root

    def put(self, folder: str, name: str, content: bytes) -> None:
        path = self._root / folder / name
        with suppress(FileNotFoundError):
            if path.stat().st_size == len(content):
                os.utime(path)
                return
        self._root.mkdir(0o750, parents=True, exist_ok=True)
        path.parent.mkdir(exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent) as draft:
            draft.write(content)
            draft.flush()
            os.fchmod(draft.fileno(), 0o640)
            os.fsync(draft.fileno())
            path.unlink(missing_ok=True)
            with suppress(FileExistsError):
                path.hardlink_to(draft.name)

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


class Bucket:
    """Credentials, the region and the endpoint come from the usual AWS_* variables."""

    def __init__(self, url: str) -> None:
        try:
            from obstore.store import S3Store
        except ImportError:
            raise ItemfoldError("blobs on S3 need the extra: pip install 'itemfold[s3]'") from None
        with _as_os_error():
            self._store = S3Store.from_url(url, retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=10)})

    def put(self, folder: str, name: str, content: bytes) -> None:
        with _as_os_error():
            self._store.put(f"{folder}/{name}", content, use_multipart=False)

    def get(self, folder: str, name: str) -> bytes:
        with _as_os_error():
            return bytes(self._store.get(f"{folder}/{name}").bytes())

    def written(self, folder: str) -> dict[str, float]:
        with _as_os_error():
            found = self._store.list(folder).collect()
        return {blob["path"].rpartition("/")[2]: blob["last_modified"].timestamp() for blob in found}

    def delete(self, folder: str, names: list[str]) -> None:
        with _as_os_error():
            self._store.delete([f"{folder}/{name}" for name in names])


@contextmanager
def _as_os_error() -> Iterator[None]:
    from obstore.exceptions import BaseError

    try:
        yield
    except BaseError as error:
        raise OSError(f"S3: {type(error).__name__}") from None  # Its text may quote a signed request.


def place_at(location: str | Path) -> Place:
    if str(location).startswith("s3://"):
        return Bucket(str(location))
    if "://" in str(location):
        raise ItemfoldError("blobs go in a folder, or under s3://BUCKET/PREFIX")
    return Folder(Path(location).absolute())
