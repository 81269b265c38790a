"""Standing between a client and a server's command, unnoticed by either."""

import logging
import os
import select
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import IO

from itemfold.capture.transports.blindness import check_command, is_other_protocol

log = logging.getLogger("itemfold")

STDIN, STDOUT = 0, 1
CHUNK_BYTES = 256 * 1024
MAX_LINE_BYTES = 1024 * 1024 * 1024
FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
OWN_SECRETS = ("ITEMFOLD_SASL_PASSWORD", "ITEMFOLD_SSL_KEY_PASSWORD", "ITEMFOLD_SIGNING_KEY")
"""The agent runs commands, which would inherit them."""

Watcher = Callable[[bytes], None]
Editor = Callable[[bytes], bytes]
Piece = tuple[bytes, bytes | None]
"""Bytes to pass on, and the line that they complete, if they do."""


class Relay:
    """Runs a command on this process's standard input and output.

    A watcher sees each line before its receiver has all of it, so nobody can act on a line that was not seen.
    """

    def __init__(self, command: Sequence[str]) -> None:
        check_command(command)
        env = {name: value for name, value in os.environ.items() if name not in OWN_SECRETS}
        self._server = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, close_fds=False, env=env
        )
        self._writing = threading.Lock()
        self._is_blind = False

    def run(self, from_client: Watcher, from_server: Watcher, edit: Editor | None = None) -> int:
        """Return the status as `Popen` gives it. With `edit`, which may change them, the client's lines go whole."""
        server = self._server
        assert server.stdin and server.stdout
        for number in FORWARDED:
            signal.signal(number, lambda number, _: server.send_signal(number))
        exited, announce_exit = os.pipe()
        replies = _pieces(_chunks(server.stdout.fileno(), exited))
        self._start_pump(self._requests(edit), from_client, server.stdin.fileno(), server.stdin, self._writing)
        output = self._start_pump(replies, from_server, STDOUT, server.stdout, threading.Lock())
        status = server.wait()
        os.close(announce_exit)
        for number in FORWARDED:
            signal.signal(number, signal.SIG_DFL)
        output.join()
        return status

    def interject(self, line: bytes, may: Callable[[], bool]) -> None:
        """Write a line between two of the client's, if `may` says so then. `run` must have an `edit`."""
        with self._writing, suppress(ConnectionError):
            if self._server.stdin and not self._server.stdin.closed and may():
                _write(self._server.stdin.fileno(), line + b"\n")

    def _requests(self, edit: Editor | None) -> Iterator[Piece]:
        chunks = _chunks(STDIN)
        first = next(chunks, b"")
        self._is_blind = is_other_protocol(first)
        chunks = chain([first], chunks)
        yield from ((chunk, None) for chunk in chunks) if self._is_blind else _pieces(chunks, edit)

    def _start_pump(
        self, pieces: Iterator[Piece], watch: Watcher, target: int, pipe: IO[bytes], turn: threading.Lock
    ) -> threading.Thread:
        def pump() -> None:
            try:
                with suppress(ConnectionError):
                    for data, line in pieces:
                        with turn:
                            if line is not None and not self._is_blind:
                                show(watch, line)
                            _write(target, data)
            finally:
                with turn:  # Closing the server's pipe shows it what the client did: end the input, or stop reading.
                    pipe.close()

        thread = threading.Thread(target=pump, daemon=True)
        thread.start()
        return thread


def exit_as(status: int) -> None:
    """End this process as the server ended: with its code, or by its signal."""
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    raise SystemExit(status)


def show(watch: Watcher, line: bytes) -> None:
    try:
        watch(line)
    except Exception as error:  # The agent goes on, whatever happens to its recording.
        log.error("could not capture a line of %d bytes: %s", len(line), type(error).__name__)


def _chunks(source: int, exited: int | None = None) -> Iterator[bytes]:
    """What arrives until the end, or until the server has gone: a child of its own may keep the pipe open."""
    watched = [source] if exited is None else [source, exited]
    while source in select.select(watched, [], [])[0] and (chunk := os.read(source, CHUNK_BYTES)):
        yield chunk


def _pieces(chunks: Iterator[bytes], edit: Editor | None = None) -> Iterator[Piece]:
    """An unfinished line is passed on at once, unless it may have to be edited."""
    pending, overlong = bytearray(), False
    for chunk in chunks:
        *endings, rest = chunk.split(b"\n")
        for ending in endings:
            ending += b"\n"
            yield (ending, None) if overlong else _finish(b"".join((pending, ending)), ending, edit)
            pending, overlong = bytearray(), False
        if overlong or not edit:
            yield rest, None
        if not overlong:
            pending += rest
        if len(pending) > MAX_LINE_BYTES:
            log.error("not capturing a line of more than %d bytes", MAX_LINE_BYTES)
            yield bytes(pending) if edit else b"", bytes(pending[:1024])  # Its start tells the operator of the loss.
            pending, overlong = bytearray(), True
    if pending:
        yield _finish(bytes(pending), b"", edit)


def _finish(line: bytes, ending: bytes, edit: Editor | None) -> Piece:
    return (edited := edit(line), edited) if edit else (ending, line)


def _write(target: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(target, rest) :]
        except BlockingIOError:
            select.select([], [target], [])
