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

from msgspec.json import decode, encode

from itemfold.capture.owners import OwnerError
from itemfold.capture.traffic import Message
from itemfold.capture.transports.model_list import ModelListRequest
from itemfold.capture.transports.transport_check import check_command, is_other_protocol

log = logging.getLogger("itemfold")

STDIN, STDOUT = 0, 1
INVALID_PARAMS = -32602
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

    def __init__(self, command: Sequence[str], model_list: ModelListRequest) -> None:
        check_command(command)
        env = {name: value for name, value in os.environ.items() if name not in OWN_SECRETS}
        self._server = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, close_fds=False, env=env
        )
        assert self._server.stdin and self._server.stdout
        self._input, self._output, self._model_list = self._server.stdin, self._server.stdout, model_list
        self._to_server, self._to_client = _LineWriter(self._input.fileno()), _LineWriter(STDOUT)
        self._writing = threading.Lock()
        self._is_other_protocol = False

    def run(self, from_client: Watcher, from_server: Watcher, edit: Editor | None = None) -> int:
        """Return the status as `Popen` gives it. The client's lines go whole, and `edit` may change them."""
        server = self._server
        for number in FORWARDED:
            signal.signal(number, lambda number, _: server.send_signal(number))
        exited, announce_exit = os.pipe()
        threading.Thread(target=self._pass_requests, args=[from_client, edit], daemon=True).start()
        output = threading.Thread(target=self._pass_replies, args=[from_server, exited], daemon=True)
        output.start()
        status = server.wait()
        os.close(announce_exit)
        for number in FORWARDED:
            signal.signal(number, signal.SIG_DFL)
        output.join()
        return status

    def inject_reply(self, line: bytes, may: Callable[[], bool]) -> None:
        """Write a line between two of the client's, if `may` says so then."""
        with self._writing, suppress(ConnectionError):
            if not self._input.closed and may():
                self._to_server.insert(line)

    def _pass_requests(self, watch: Watcher, edit: Editor | None) -> None:
        try:
            chunks = _chunks(STDIN)
            first = next(chunks, b"")
            self._is_other_protocol = is_other_protocol(first)
            chunks = chain([first], chunks)
            pieces = ((chunk, None) for chunk in chunks) if self._is_other_protocol else _pieces(chunks, lambda: True)
            with suppress(ConnectionError):
                for data, line in pieces:
                    with self._writing:
                        if line is not None and len(data) == len(line):
                            self._pass_request(watch, edit(line) if edit else line)
                            continue
                        if line is not None:
                            show(watch, line)
                        self._to_server.write(data)
        finally:
            with self._writing:  # Closing the server's pipe shows it what the client did: end the input.
                self._input.close()

    def _pass_request(self, watch: Watcher, line: bytes) -> None:
        if refusal := show(watch, line):
            self._to_client.insert(refusal)
            return
        if model_list := self._model_list.before(line):
            show(watch, model_list)
            self._to_server.insert(model_list)
            self._model_list.wait()
        self._to_server.write(line)

    def _pass_replies(self, watch: Watcher, exited: int) -> None:
        # The pipe is closed here too, which shows the server that the client has stopped reading.
        with self._output, suppress(ConnectionError):
            for data, line in _pieces(_chunks(self._output.fileno(), exited), lambda: self._model_list.is_open):
                if line is not None and not self._is_other_protocol:
                    show(watch, line)
                if line is None or not self._model_list.take_answer(line):
                    self._to_client.write(data)


class _LineWriter:
    """Writes one side's bytes, and puts the tap's own lines between that side's."""

    def __init__(self, target: int) -> None:
        self._target, self._lock = target, threading.RLock()
        self._is_mid_line, self._waiting = False, b""

    def write(self, data: bytes) -> None:
        with self._lock:
            _write(self._target, data)
            self._is_mid_line = not data.endswith(b"\n") if data else self._is_mid_line
            if self._waiting and not self._is_mid_line:
                waiting, self._waiting = self._waiting, b""
                _write(self._target, waiting)

    def insert(self, line: bytes) -> None:
        with self._lock:
            self._waiting += line + b"\n"
            self.write(b"")


def exit_as(status: int) -> None:
    """End this process as the server ended: with its code, or by its signal."""
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    raise SystemExit(status)


def show(watch: Watcher, line: bytes) -> bytes | None:
    """Show a line to its watcher. Return the reply for the client if it is a request that must not be passed on."""
    try:
        watch(line)
    except OwnerError as error:
        log.error("refusing a request: %s", error)
        refusal = {"code": INVALID_PARAMS, "message": f"itemfold refused the request: {error}"}
        return encode({"id": decode(line, type=Message).id, "error": refusal})
    except Exception as error:  # The agent goes on, whatever happens to its recording.
        log.error("could not capture a line of %d bytes: %s", len(line), type(error).__name__)
    return None


def _chunks(source: int, exited: int | None = None) -> Iterator[bytes]:
    """What arrives until the end, or until the server has gone: a child of its own may keep the pipe open."""
    watched = [source] if exited is None else [source, exited]
    while source in select.select(watched, [], [])[0] and (chunk := os.read(source, CHUNK_BYTES)):
        yield chunk


def _pieces(chunks: Iterator[bytes], holds: Callable[[], bool]) -> Iterator[Piece]:
    """An unfinished line is passed on at once, unless `holds` says that it may have to be changed or left out."""
    pending, passed, overlong = bytearray(), 0, False
    for chunk in chunks:
        *endings, rest = chunk.split(b"\n")
        for ending in endings:
            line = b"".join((pending, ending, b"\n"))
            yield line[passed:], None if overlong else line
            pending, passed, overlong = bytearray(), 0, False
        if overlong:
            yield rest, None
            continue
        pending += rest
        if len(pending) > MAX_LINE_BYTES:
            log.error("not capturing a line of more than %d bytes", MAX_LINE_BYTES)
            yield bytes(pending[passed:]), None
            yield b"", bytes(pending[:1024])  # Its start tells the operator of the loss.
            pending, passed, overlong = bytearray(), 0, True
        elif rest and not holds():
            yield bytes(pending[passed:]), None
            passed = len(pending)
    if pending:
        yield bytes(pending[passed:]), bytes(pending)


def _write(target: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(target, rest) :]
        except BlockingIOError:
            select.select([], [target], [])
