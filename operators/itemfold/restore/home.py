"""Comparing a thread's log with what a Codex home has, and writing it there."""

import fcntl
import os
import sqlite3
import tomllib
import uuid
from collections.abc import Callable
from contextlib import closing, suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal, NamedTuple

from filelock import FileLock
from msgspec.json import decode

from itemfold.capture.lines import is_object
from itemfold.capture.owners import OwnerFiles, draft, owners_folder
from itemfold.capture.rollouts.files import FOLDERS, REPLACED, Home, Rollout
from itemfold.capture.rollouts.logs import MAX_LINE_BYTES, BrokenLog, LogReader
from itemfold.restore.sources import RestoreError
from itemfold.wire.chunks import START
from itemfold.wire.codex.headers import as_one_file, placeholder
from itemfold.wire.codex.log import Log, LogLine
from itemfold.wire.codex.rollouts import UNREADABLE, Header
from itemfold.wire.restoring import ThreadLog

Change = Literal["kept", "written", "extended", "replaced"]

_FORGET = "DELETE FROM threads WHERE id = ?"
"""Codex takes a thread's file and model from its index, and looks at the files only for a thread that is not there."""
_LINK_TO_PARENT = (
    "INSERT OR IGNORE INTO thread_spawn_edges (parent_thread_id, child_thread_id, status) VALUES (?, ?, 'open')"
)
"""Codex finds a thread's sub-agents through its index alone."""


class LocalCopy(NamedTuple):
    files: list[Rollout]
    digest: str
    """The digest of the copy's whole log."""
    digests: set[str]
    turns: set[str | None]


class Plan(NamedTuple):
    log: ThreadLog
    change: Change
    local: LocalCopy
    header: Header
    lines: list[bytes]
    """The lines to write."""


class CodexHome:
    def __init__(self, folder: Path, server_config: Callable[[], dict[str, Any]] = dict) -> None:
        """`server_config` asks a running server for its settings, which its flags may have changed."""
        self._server_config = server_config
        self.folder, self._home = folder, Home(folder, MAX_LINE_BYTES)
        self.owners = OwnerFiles([owners_folder(folder)])
        self.replaced_folder = folder / FOLDERS[0] / REPLACED

    def lock(self, session: str) -> FileLock:
        """Keep other restores of a session out. Sessions share 256 locks, so that the files do not pile up."""
        _make_private(folder := self.folder / "itemfold" / "locks")
        return FileLock(folder / sha256(session.encode()).hexdigest()[:2], mode=0o600, fallback_to_soft=False)

    def has(self, thread: str) -> bool:
        return bool(self._home.rollouts_of(thread))

    def lineage(self, thread: str) -> list[str]:
        return self._home.lineage(thread)

    def copy_of(self, thread: str) -> LocalCopy:
        files, digest, digests, turns = self._home.rollouts_of(thread), START, set(), set()
        with suppress(BrokenLog):
            for line in LogReader(files[-1], self._home.base_of).read() if files else ():
                digests.add(digest := line.digest)
                turns.add(line.turn)
        return LocalCopy(files, digest, digests, turns)

    def plan(self, log: ThreadLog) -> Plan:
        """Work out what it takes for the home to have a log. A copy that has all of it, and more, is kept."""
        local = self.copy_of(log.thread_id)
        if log.lines is None:
            return Plan(log, "kept", local, local.files[-1].header, [])
        lines = _parsed([line.encode() for line in log.lines])
        header, flat = _as_one_file(log.thread_id, lines, self._provider)
        recorded = next((count for count, line in enumerate(lines) if line.digest == log.digest), None)
        has_lines = recorded is None or not local.digests.isdisjoint([lines[recorded].digest, flat[recorded].digest])
        # A file from before Codex named its turns cannot show which it has.
        has_turns = log.unrecorded_turn_id in (None, *local.turns) or (recorded is None and not any(local.turns))
        if local.files and has_lines and has_turns:
            return Plan(log, "kept", local, header, [])
        for whole in (lines, flat) if local.files and local.files[-1].path.suffix != ".zst" else ():
            count = next((n for n, line in enumerate(whole, 1) if line.digest == local.digest), 0)
            if count and all(line.line.type != "session_meta" for line in whole[count:]):
                return Plan(log, "extended", local, header, [line.text for line in whole[count:]])
        return Plan(log, "replaced" if local.files else "written", local, header, [line.text for line in flat])

    def carry_out(self, plan: Plan) -> None:
        """Write a thread's lines and its entry in the index. Raises OSError and RestoreError."""
        thread = plan.log.thread_id
        if plan.change == "kept":
            return
        if self.is_loaded(thread):
            raise RestoreError("in_use", f"a running Codex has an older copy of {thread} open. Stop it first")
        text = b"".join(line + b"\n" for line in plan.lines)
        was_known = self._update_index(_FORGET, thread) or plan.local.files
        if plan.change == "extended":
            path = plan.local.files[-1].path
            whole, newline, torn = path.read_bytes().rpartition(b"\n")
            _write_whole(path, whole + newline + (torn + b"\n" if is_object(torn) else b"") + text)
            return
        # Codex indexes turns by a file's name, so other lines need another name.
        suffix = f"_{uuid.uuid4()}" if was_known and b'"ordinal"' in plan.lines[0] else ""
        began = plan.header.timestamp
        folder = self.replaced_folder / uuid.uuid4().hex
        for old in plan.local.files:
            _make_private(folder)
            old.path.rename(folder / old.path.name)
        name = f"{began:%Y/%m/%d}/rollout-{began:%Y-%m-%dT%H-%M-%S}-{thread}{suffix}.jsonl"
        _write_whole(self.folder / "sessions" / name, text)
        if parent := plan.header.spawned_by:
            self._update_index(_LINK_TO_PARENT, parent, thread)

    def is_loaded(self, thread: str) -> bool:
        """Return whether a Codex holds the lock that it takes to write a thread."""
        try:
            with (self.folder / "thread-writer-locks" / f"{thread}.lock").open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, FileNotFoundError) as error:
            return isinstance(error, BlockingIOError)
        return False

    def _config(self) -> dict[str, Any]:
        with suppress(OSError, ValueError):
            return tomllib.loads((self.folder / "config.toml").read_text(encoding="utf-8-sig"))
        return {}

    def _provider(self) -> str:
        return str((self._server_config() or self._config()).get("model_provider") or "openai")

    def _update_index(self, statement: str, *values: str) -> bool:
        """Change Codex's index of threads, if it has one yet, and return whether any row was changed."""
        folder = self.folder / (self._config().get("sqlite_home") or os.environ.get("CODEX_SQLITE_HOME") or "")
        count = 0
        for path in folder.glob("state_*.sqlite"):
            try:
                with closing(sqlite3.connect(path, timeout=10)) as database, database:
                    count += database.execute(statement, values).rowcount
            except sqlite3.Error as error:
                raise RestoreError("unwritable", f"cannot update Codex's index, {path}: {error}") from None
        return count > 0


def _parsed(texts: list[bytes]) -> list[LogLine]:
    lines = list(filter(None, map(Log().add, texts)))
    if len(lines) < len(texts) or any(b"\n" in text for text in texts):
        raise RestoreError("incomplete", "what was recorded of the thread is no rollout")
    return lines


def _as_one_file(thread: str, lines: list[LogLine], provider: Callable[[], str]) -> tuple[Header, list[LogLine]]:
    """Return the log as a file that goes on from no other, since only then does Codex list its inherited turns."""
    headers: dict[int, Header] = {}
    for number, line in enumerate(lines):
        with suppress(*UNREADABLE):
            if line.line.type == "session_meta":
                headers[number] = decode(line.line.payload, type=Header)
    if 0 not in headers or not (own := [number for number, header in headers.items() if header.id == thread]):
        raise RestoreError("incomplete", "what was recorded of the thread has no header")
    texts = [line.text for line in lines]
    later = [number for number, header in headers.items() if number and header.history_base]
    last = max({own[0], *later}.intersection(own))
    texts[0] = as_one_file(texts[own[0]], texts[last], str(Path.cwd()), provider)
    for number in later:
        texts[number] = placeholder(texts[number])
    return headers[own[0]], _parsed(texts) if later or texts[0] != lines[0].text else lines


def _make_private(folder: Path) -> None:
    for each in reversed([folder, *folder.parents]):
        if not each.exists():
            each.mkdir(mode=0o700, exist_ok=True)


def _write_whole(path: Path, content: bytes) -> None:
    _make_private(path.parent)
    with draft(path.parent, content) as whole:
        whole.replace(path)
