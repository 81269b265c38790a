"""Standing between a client and a server's command, unnoticed by either."""

import logging
import os
import select
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, pairwise
from pathlib import Path

from itemfold.capture.holding import POLL_SECONDS, IsReady, wait_until
from itemfold.capture.transports.interceptor import Interceptor, NewGate, Refusal, Wires
from itemfold.capture.transports.outlet import Outlet, ThreadOf

log = logging.getLogger("itemfold")

STDIN, STDOUT = 0, 1
CHUNK_BYTES = 64 * 1024
"""What a pipe holds. For a larger buffer, each read would map and unmap memory."""
REST_SECONDS = 0.02
"""How long the start of a line waits for its rest. Only a whole line can be held back without the others."""
MAX_LINE_BYTES = 1024 * 1024 * 1024
FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_SOCKETS = "`itemfold tap --listen URL --upstream URL` stands in front of a socket"

Piece = tuple[bytes, bytes | None]
"""Bytes to pass on, and the line that they complete, if they do."""


class Relay:
    """Runs a command on this process's standard input and output.

    The interceptor sees each line before its receiver has all of it, so nobody can act on a line that was not seen.
    """

    def __init__(
        self, command: Sequence[str], env: dict[str, str], interceptor: Interceptor, gate: NewGate | None
    ) -> None:
        _check_command(command)
        self._server = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, close_fds=False, env=env
        )
        assert self._server.stdin and self._server.stdout
        self._input, self._output, self._interceptor = self._server.stdin, self._server.stdout, interceptor
        self._to_server = _LineWriter(self._input.fileno(), interceptor.thread_of_client_line)
        self._to_client = _LineWriter(STDOUT, interceptor.thread_of_server_line)
        self.was_terminated = False
        self._writing = threading.Lock()
        self._is_other_protocol = False
        self._gate = gate and gate(Wires(self._pass_held, self._insert_request, self._to_client.insert))

    def run(self) -> int:
        """Relay until the server ends, and return its status."""
        server = self._server
        for number in FORWARDED:
            signal.signal(number, self._forward)
        exited, announce_exit = os.pipe()
        threading.Thread(target=self._pass_requests, daemon=True).start()
        output = threading.Thread(target=self._pass_replies, args=[exited], daemon=True)
        output.start()
        status = server.wait()
        os.close(announce_exit)
        for number in FORWARDED:
            signal.signal(number, signal.SIG_DFL)
        output.join()
        return status

    def _forward(self, number: int, _frame: object) -> None:
        self.was_terminated |= number == signal.SIGTERM
        self._server.send_signal(number)

    async def inject_reply(self, _thread: str, line: bytes, may: Callable[[], bool]) -> None:
        """Write a line between two of the client's, if `may` says so then."""
        with self._writing, suppress(ConnectionError):
            if not self._input.closed and may():
                self._to_server.insert(line)

    def _pass_requests(self) -> None:
        writer = self._to_server
        try:
            chunks = _chunks([STDIN], writer.outlet)
            first = next(chunks, b"")
            if first.startswith(b"GET "):  # No more of it is lines.
                log.error("NOT CAPTURING: the client speaks WebSocket. %s", _SOCKETS)
                self._is_other_protocol = True
            chunks = chain([first], chunks)
            pieces = ((chunk, None) for chunk in chunks) if self._is_other_protocol else _pieces(chunks, lambda: True)
            with suppress(ConnectionError):
                for data, line in pieces:
                    with self._writing:
                        if line is not None and len(data) == len(line):
                            if not (self._gate and self._gate.holds(line)):
                                self._pass_request(line)
                        else:
                            writer.pass_part(data, None if line is None else self._interceptor.offer("client", line))
                if self._gate:
                    self._gate.drain()
                writer.drain()
        finally:
            with self._writing:  # Closing the server's pipe shows it what the client did: end the input.
                self._input.close()

    def _pass_held(self, line: bytes) -> None:
        with self._writing, suppress(ConnectionError):
            self._pass_request(line)
            self._to_server.drain()

    def _insert_request(self, line: bytes) -> None:
        with self._writing:
            self._to_server.insert(line)

    def _pass_request(self, line: bytes) -> None:
        try:
            own_request, line, is_ready = self._interceptor.from_client(line)
        except Refusal as refusal:
            self._to_client.insert(refusal.reply)
            return
        if own_request:
            self._to_server.insert(own_request)
        self._to_server.pass_line(line, is_ready)

    def _pass_replies(self, exited: int) -> None:
        writer, source, interceptor = self._to_client, self._output.fileno(), self._interceptor

        gate = self._gate

        def holds() -> bool:
            if self._is_other_protocol:
                return False
            is_due = writer.outlet.is_holding or interceptor.own_requests or (gate and gate.is_asking)
            return bool(is_due or select.select([source], [], [], REST_SECONDS)[0])

        # The pipe is closed here too, which shows the server that the client has stopped reading.
        with self._output, suppress(ConnectionError):
            for data, line in _pieces(_chunks([source, exited], writer.outlet), holds):
                is_ready = None if line is None or self._is_other_protocol else interceptor.offer("server", line)
                if line is None or len(data) < len(line) or not data.endswith(b"\n"):
                    writer.pass_part(data, is_ready)
                elif not (interceptor.is_own_reply(line) or (gate and gate.hides(line))):
                    writer.pass_line(line, is_ready)
            writer.drain()


class _LineWriter:
    """Writes one side's bytes as their threads let them go, and puts the tap's own lines between that side's."""

    def __init__(self, target: int, thread_of: ThreadOf) -> None:
        self._target, self._lock, self.outlet = target, threading.RLock(), Outlet[None](thread_of)
        self._is_mid_line, self._waiting = False, b""

    def pass_line(self, line: bytes, is_ready: IsReady | None) -> None:
        if not self.outlet.holds(line, None, is_ready):
            self._write(line)
        if self.outlet.is_holding:
            self._release()

    def pass_part(self, data: bytes, is_ready: IsReady | None) -> None:
        """Write part of a line, which nothing can overtake. With no data, write the lines that have become due."""
        if data:
            self.drain()
        else:
            self._release()
        wait_until(is_ready)
        self._write(data)

    def drain(self) -> None:
        wait_until(self._release)

    def _release(self) -> bool:
        for line, _ in self.outlet.due():
            self._write(line)
        return not self.outlet.is_holding

    def _write(self, data: bytes) -> None:
        with self._lock:
            _write(self._target, data)
            self._is_mid_line = not data.endswith(b"\n") if data else self._is_mid_line
            if self._waiting and not self._is_mid_line:
                waiting, self._waiting = self._waiting, b""
                _write(self._target, waiting)

    def insert(self, line: bytes) -> None:
        with self._lock:
            self._waiting += line + b"\n"
            self._write(b"")


def exit_as(status: int) -> None:
    """End this process as the server ended: with its code, or by its signal."""
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    logging.shutdown()
    os._exit(status)  # All is stored by now, and taking the interpreter apart would only cost time.


def _check_command(command: Sequence[str]) -> None:
    """Say at once if a tap on this command's standard input will see nothing."""
    words = [part for word in command for part in (word.split("=", 1) if word.startswith("--listen=") else [word])]
    if "app-server" in words:
        listens = any(flag == "--listen" and not url.startswith("stdio") for flag, url in pairwise(words))
        if listens or {"proxy", "daemon"} & set(words):
            log.error("NOT CAPTURING: this server's traffic is no JSON on standard input. %s", _SOCKETS)
    elif any(Path(word).name.startswith("codex") for word in words):
        advice = "`itemfold publish --follow CODEX_HOME` publishes from Codex's files"
        log.error("NOT CAPTURING: this command is no `codex app-server`. %s", advice)


def _chunks(watched: list[int], outlet: Outlet[None]) -> Iterator[bytes]:
    """Yield what the first descriptor gives until it ends or the second does, and nothing as a tick for the outlet.

    The second says that the server has gone. A child of its own may keep the pipe open.
    """
    while True:
        if not (ready := select.select(watched, [], [], POLL_SECONDS if outlet.is_holding else None)[0]):
            yield b""
        elif watched[0] in ready and (chunk := os.read(watched[0], CHUNK_BYTES)):
            yield chunk
        else:
            return


def _pieces(chunks: Iterator[bytes], holds: Callable[[], bool]) -> Iterator[Piece]:
    """Split chunks into lines. An unfinished line is passed on, unless `holds` says that it has to stay whole."""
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
        elif len(pending) > passed and (passed or not holds()):
            yield bytes(pending[passed:]), None
            passed = len(pending)
        elif not endings:
            yield b"", None
    if pending:
        yield bytes(pending[passed:]), bytes(pending)


def _write(target: int, data: bytes) -> None:
    rest: bytes | memoryview = data
    while rest:
        try:
            if (written := os.write(target, rest)) == len(rest):
                return
            rest = memoryview(rest)[written:]
        except BlockingIOError:
            select.select([], [target], [])
