"""Finding rollout files, and reading their headers."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from fnmatch import fnmatchcase
from itertools import chain, islice
from pathlib import Path

from msgspec import convert
from msgspec.json import decode

from itemfold.capture.lines import LineReader, NumberedLine, Opener, open_binary
from itemfold.capture.owners import OwnerError, OwnerFiles, owners_folder
from itemfold.wire.codex.headers import as_header
from itemfold.wire.codex.rollouts import LINE_TYPES, UNREADABLE, BareLine, Header, RolloutLine, start_ms

FOLDERS = ("archived_sessions", "sessions")
REPLACED = "replaced-by-itemfold"
"""The folder, in Codex's archive, of the files that a restore has replaced. Only a fork of them still reads them."""
_FIRST_TURN = re.compile(rb'"type":"task_started","turn_id":"[^"]+"')
_THREAD_IN_NAME = re.compile(r"rollout-.*?([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})")


def default_home() -> Path:
    return Path(os.environ.get("CODEX_HOME") or os.path.expanduser("~/.codex"))  # noqa: PTH111 (Path's can raise)


def home_around(rollout: Path) -> Path | None:
    return next((parent.parent for parent in rollout.absolute().parents if parent.name in FOLDERS), None)


def thread_named_by(file_name: str) -> str | None:
    found = _THREAD_IN_NAME.match(file_name)
    return found[1] if found else None


@dataclass(eq=False)
class Rollout:
    """A rollout file of which only the start has been read."""

    header: Header
    path: Path
    limit: int
    home: Path | None = None
    opener: Opener = open_binary
    is_bare: bool = False
    """It has the layout of mid-2025: a bare header, and then bare items."""
    stream: Iterator[NumberedLine] | None = None
    """Its lines, if they can be read only once, as from a pipe."""

    @property
    def key(self) -> tuple[datetime, str]:
        """What all copies of the file have in common. It sorts files by age."""
        return self.header.timestamp, self.header.id

    def is_base_of(self, later: "Rollout") -> bool:
        """Return whether a fork's or a reverted thread's file goes on from this one."""
        base = later.header.history_base
        return base is not None and self.path.name.removesuffix(".zst").endswith(f"{base.thread_id}.jsonl")

    def lines(self) -> Iterator[NumberedLine]:
        return LineReader(self.limit).read_path(self.path)


def is_rollout_name(name: str) -> bool:
    return name.startswith("rollout-") and name.endswith((".jsonl", ".jsonl.zst"))


def files_below(folder: Path, pattern: str, skip: Callable[[Path], bool] | None = None) -> list[Path]:
    """List the matching files under a folder, sorted. It follows links, and passes over a removed folder."""
    found, entered = list[Path](), set[str]()
    for parent, folders, names in os.walk(folder, onerror=_raise_unless_out_of_sight, followlinks=True):
        if (real := os.path.realpath(parent)) in entered:
            folders.clear()
            continue
        entered.add(real)
        # Codex's own folders go first, so that a file is found under the path that shows its home.
        folders[:] = sorted(
            (name for name in folders if not (skip and skip(Path(parent, name)))), key=lambda n: (n not in FOLDERS, n)
        )
        found += (Path(parent, name) for name in names if fnmatchcase(name, pattern))
    return sorted(found)


def _raise_unless_out_of_sight(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError):
        raise error


def find_rollouts(*folders: Path, thread: str = "", skip: Callable[[Path], bool] | None = None) -> list[Path]:
    """List the rollouts under these folders: all of them, or those that are named after one thread."""

    def is_left_out(folder: Path) -> bool:
        return folder.name == REPLACED or bool(skip and skip(folder))

    found = (path for folder in folders for path in files_below(folder, "rollout-*", is_left_out))
    return [p for p in found if is_rollout_name(p.name) and (not thread or thread_named_by(p.name) == thread)]


def open_rollout(path: Path, limit: int, opener: Opener = open_binary) -> Rollout | None:
    """Return the rollout at this path, or None if the file does not begin with a header. Raises OSError."""
    header = read_header(list(islice(LineReader(limit).read_path(path), 2)))
    rollout = Rollout(header, path, limit, home_of(path), opener) if header else None
    if rollout and rollout.header.is_review and not rollout.header.parent:
        rollout.header.parent_thread_id = _reviewed_thread(rollout)
    return rollout


def _reviewed_thread(reviewer: Rollout) -> str | None:
    """Find the tapped thread whose file repeats a reviewer's `task_started`. On Codex 0.133, no header names it.

    The reviewer of any other thread stays a session of its own, as it may have been published as one.
    """
    turn = _FIRST_TURN.search(b"".join(text for _, text, _ in islice(reviewer.lines(), 1, 3)))
    if not (turn and reviewer.home and (owners := owners_folder(reviewer.home)).is_dir()):
        return None
    for folder in (reviewer.path.parent, *(reviewer.home / name for name in FOLDERS)):
        for path in reversed(find_rollouts(folder)):
            with suppress(OSError, OwnerError):
                thread = thread_named_by(path.name) or reviewer.header.id
                was_open = path.stat().st_mtime >= reviewer.header.timestamp.timestamp() - 1
                # A later fork repeats the line too. Thread ids sort by time.
                is_tapped = was_open and thread < reviewer.header.id and OwnerFiles([owners]).find(thread)
                if is_tapped and any(turn[0] in text for _, text, _ in LineReader(reviewer.limit).read_path(path)):
                    return thread
    return None


def home_of(path: Path) -> Path | None:
    """Find a rollout's home. If the file or its folder is a link, either end of the link may be in one."""
    return home_around(path.resolve()) or home_around(path)


def read_header(start: Sequence[NumberedLine]) -> Header | None:
    """Return the header of a file that begins with these lines, if it has one."""
    header, repeated, *_ = [*(as_header(line) for _, line, _ in start[:2]), None, None]
    if header and repeated and not header.parent and repeated.timestamp < header.timestamp:
        header.forked_from_id = repeated.id  # An early fork names its parent only by repeating its header.
    return header


def recognize(path: Path, start: list[NumberedLine], limit: int) -> Rollout | None:
    """Recognize a rollout by its first lines, even if its header is bare, damaged or gone."""
    unknown = Header(thread_named_by(path.name) or path.name, datetime.fromtimestamp(0, UTC))
    with suppress(*UNREADABLE):
        bare = decode(start[0][1], type=BareLine)
        if bare.method is None and bare.result is None:
            header = convert({"id": bare.id, "timestamp": bare.timestamp}, Header)
            return Rollout(header, path, limit, home_of(path), is_bare=True)
    for at, (_, text, _) in enumerate(start):
        with suppress(*UNREADABLE):
            is_bare = decode(text, type=BareLine).record_type == "state"
            if is_bare or decode(text, type=RolloutLine).type in LINE_TYPES:
                return Rollout(read_header(start[at:]) or unknown, path, limit, home_of(path), is_bare=is_bare)
    return None


class Home:
    """The rollouts of a running server. Codex files each under the day on which it began."""

    def __init__(self, folder: Path, max_record_bytes: int) -> None:
        self.folder, self._limit = folder, max_record_bytes
        self._days: set[date] = set()

    def is_visible(self) -> bool:
        """Return whether the home can be read. The server may run in another container, or as another user."""
        return os.access(self.folder, os.R_OK | os.X_OK)

    def recent_files(self) -> list[Path]:
        """List the rollouts that began today, or on any earlier day on which this was called."""
        self._days.add(date.today())
        return find_rollouts(*(self.folder / "sessions" / f"{day:%Y/%m/%d}" for day in sorted(self._days)))

    def open(self, path: Path) -> Rollout | None:
        """Return the rollout at this path. Codex makes the file only when it has something to write."""
        with suppress(FileNotFoundError):
            if rollout := open_rollout(path, self._limit):
                rollout.home = self.folder
                return rollout
        return None

    def rollouts_of(self, thread: str, *, recent: bool = False) -> list[Rollout]:
        """Return a thread's rollouts, oldest first."""
        paths = [p for p in self.recent_files() if thread_named_by(p.name) == thread] if recent else self._find(thread)
        return sorted(filter(None, map(self.open, paths)), key=lambda rollout: rollout.key)

    def base_of(self, rollout: Rollout) -> Rollout | None:
        """Return the file that this one goes on from."""
        replaced = filter(None, map(self.open, find_rollouts(self.folder / FOLDERS[0] / REPLACED)))
        return next(
            (each for each in chain(self.with_ancestors(rollout.header.id), replaced) if each.is_base_of(rollout)), None
        )

    def _find(self, thread: str) -> list[Path]:
        folders, sessions = [self.folder / name for name in FOLDERS], self.folder / "sessions"
        first_day = _day_before(thread)

        def is_earlier(folder: Path) -> bool:
            day = folder.parts[len(sessions.parts) :]
            return folder.is_relative_to(sessions) and day < first_day[: len(day)]

        paths = find_rollouts(*folders, thread=thread, skip=is_earlier)
        has_first_file = any(f"{thread}." in path.name for path in paths)
        return paths if has_first_file else find_rollouts(*folders, thread=thread)

    def with_ancestors(self, thread: str, *, recent: bool = False) -> list[Rollout]:
        """Return the rollouts of a thread, and then of those that it was forked or spawned from."""
        found, wanted = list[Rollout](), [thread]
        for member in wanted:
            found += (own := self.rollouts_of(member, recent=recent))
            if own and (parent := own[0].header.parent) and parent not in wanted:
                wanted.append(parent)
        return found

    def lineage(self, thread: str, *, recent: bool = False) -> list[str]:
        """Name a thread and its ancestors, as far as their headers say. Empty if it has no rollout."""
        headers = [rollout.header for rollout in self.with_ancestors(thread, recent=recent)]
        return list(dict.fromkeys(name for header in headers for name in (header.id, header.parent) if name))


def _day_before(thread: str) -> tuple[str, ...]:
    """Name the folders of the day before a thread began, in any time zone."""
    if (began := start_ms(thread)) is None:
        return ()
    return tuple(f"{datetime.fromtimestamp(began / 1000, UTC) - timedelta(days=1):%Y %m %d}".split())
