"""Runs a server's command, and relays the lines between it and the client on standard input and output."""

import logging
import os
import select
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from itemfold.capture.holding import POLL_SECONDS, IsReady, wait_until
from itemfold.capture.transports.interceptor import Interceptor, NewGate, Refusal, Wires
from itemfold.capture.transports.outlet import Outlet, ThreadOf

log = logging.getLogger("itemfold")

STDIN, STDOUT = 0, 1
CHUNK_BYTES = 64 * 1024
"""What a pipe holds. For a larger buffer, each read would map and unmap memory."""
FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_SOCKETS = "`itemfold tap --listen URL --upstream URL` stands in front of a socket"


class Relay:
    """Runs a command on this process's standard input and output.

    The interceptor sees each line before its receiver does, so nobody can act on a line that was not recorded.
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
        self._is_websocket = False
        self._gate = gate and gate(Wires(self._pass_held, self._to_server.insert, self._to_client.insert))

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
        with self._to_server.lock, suppress(ConnectionError):
            if not self._input.closed and may():
                self._to_server.insert(line)

    def _pass_requests(self) -> None:
        writer, gate = self._to_server, self._gate
        try:
            with suppress(ConnectionError):
                for line in self._lines([STDIN], writer):
                    with writer.lock:
                        if not (gate and gate.holds(line)):
                            self._pass_request(line)
                if gate:
                    gate.drain()
                writer.drain()
        finally:
            with writer.lock:  # Closing the server's pipe shows it that the client has ended its input.
                self._input.close()

    def _pass_held(self, line: bytes) -> None:
        with self._to_server.lock, suppress(ConnectionError):
            self._pass_request(line)
            self._to_server.drain()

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
        writer, interceptor, gate = self._to_client, self._interceptor, self._gate
        # The pipe is closed here too, which shows the server that the client has stopped reading.
        with self._output, suppress(ConnectionError):
            for line in self._lines([self._output.fileno(), exited], writer):
                is_ready = interceptor.offer("server", line)
                if not (interceptor.is_own_reply(line) or (gate and gate.hides(line))):
                    writer.pass_line(line, is_ready)
            writer.drain()

    def _lines(self, watched: list[int], writer: "_LineWriter") -> Iterator[bytes]:
        """Yield the lines that one side sends. The bytes of a WebSocket are no lines, and go straight to the writer."""
        pending = bytearray()
        for number, chunk in enumerate(_chunks(watched, writer)):
            if number == 0 and chunk.startswith(b"GET ") and writer is self._to_server:
                log.error("NOT CAPTURING: the client speaks WebSocket. %s", _SOCKETS)
                self._is_websocket = True
            if self._is_websocket:
                writer.write(chunk)
                continue
            *endings, rest = chunk.split(b"\n")
            for ending in endings:
                yield b"".join((pending, ending, b"\n"))
                pending.clear()
            pending += rest
        if pending:
            writer.drain()  # No line may follow one that has no end.
            yield bytes(pending)


class _LineWriter:
    """Writes lines to one side, each as soon as its thread lets it go. It is safe for threads."""

    def __init__(self, target: int, thread_of: ThreadOf) -> None:
        self._target, self.lock, self.outlet = target, threading.RLock(), Outlet[None](thread_of)

    def pass_line(self, line: bytes, is_ready: IsReady | None) -> None:
        with self.lock:
            if not self.outlet.holds(line, None, is_ready):
                self.write(line)
            if self.outlet.is_holding:
                self.release()

    def insert(self, line: bytes) -> None:
        """Write a line of the tap's own, ahead of any that are held back."""
        self.write(line + b"\n")

    def release(self) -> bool:
        """Write the lines that have become due, and return whether that was all of them."""
        with self.lock:
            for line, _ in self.outlet.due():
                self.write(line)
            return not self.outlet.is_holding

    def drain(self) -> None:
        wait_until(self.release)

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        with self.lock:
            while rest:
                try:
                    rest = rest[os.write(self._target, rest) :]
                except BlockingIOError:
                    select.select([], [self._target], [])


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


def _chunks(watched: list[int], writer: _LineWriter) -> Iterator[bytes]:
    """Yield what the first descriptor gives, and meanwhile let the writer's held lines go as they become due.

    A second descriptor ends it when the server has gone, since a child of the server may keep the first one open.
    """
    while True:
        if not (ready := select.select(watched, [], [], POLL_SECONDS if writer.outlet.is_holding else None)[0]):
            writer.release()
        elif watched[0] in ready and (chunk := os.read(watched[0], CHUNK_BYTES)):
            yield chunk
        else:
            return
