"""Standing between a client and a server's command, unnoticed by either."""

import logging
import os
import select
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import IO

log = logging.getLogger("itemfold")

STDIN, STDOUT = 0, 1
CHUNK_BYTES = 256 * 1024
MAX_LINE_BYTES = 1024 * 1024 * 1024
FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
OWN_SECRETS = ("ITEMFOLD_SASL_PASSWORD", "ITEMFOLD_SSL_KEY_PASSWORD")
"""The agent runs commands, which would inherit them."""

Watcher = Callable[[bytes], None]
Editor = Callable[[bytes], bytes]


def relay(command: Sequence[str], from_client: Watcher, from_server: Watcher, edit: Editor | None = None) -> int:
    """Run the command on this process's standard input and output, and return its status as `Popen` gives it.

    A watcher sees each line before its receiver has all of it, so nobody can act on a line that was not seen.
    `edit` may change the client's lines.
    """
    env = {name: value for name, value in os.environ.items() if name not in OWN_SECRETS}
    server = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, close_fds=False, env=env
    )
    assert server.stdin and server.stdout
    for number in FORWARDED:
        signal.signal(number, lambda number, _: server.send_signal(number))
    exited, announce_exit = os.pipe()
    requests = _pieces(_chunks(STDIN), edit)
    replies = _pieces(_chunks(server.stdout.fileno(), exited))
    _start_pump(requests, from_client, server.stdin.fileno(), server.stdin)
    output = _start_pump(replies, from_server, STDOUT, server.stdout)
    status = server.wait()
    os.close(announce_exit)
    for number in FORWARDED:
        signal.signal(number, signal.SIG_DFL)
    output.join()
    return status


def exit_as(status: int) -> None:
    """End this process as the server ended: with its code, or by its signal."""
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    raise SystemExit(status)


Piece = tuple[bytes, bytes | None]
"""Bytes to pass on, and the line that they complete, if they do."""


def _start_pump(pieces: Iterator[Piece], watch: Watcher, target: int, pipe: IO[bytes]) -> threading.Thread:
    def pump() -> None:
        # Closing the server's pipe shows it what the client did: end the input, or stop reading.
        with pipe, suppress(ConnectionError):
            for data, line in pieces:
                if line is not None:
                    _show(watch, line)
                _write(target, data)

    thread = threading.Thread(target=pump, daemon=True)
    thread.start()
    return thread


def _show(watch: Watcher, line: bytes) -> None:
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
