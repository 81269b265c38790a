"""Waiting on conditions, and finding ports."""

import socket
import time


def wait_until(condition, what, seconds=60):
    """Return the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up after {seconds} s waiting for {what() if callable(what) else what}")
        time.sleep(0.02)
    return value


def free_port():
    """Left in TIME_WAIT: a server can listen on it, but for a minute the kernel gives it to nobody else."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        server.accept()[0].close()
        return server.getsockname()[1]
