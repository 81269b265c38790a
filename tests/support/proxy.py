"""A loopback relay in front of a real broker, which can hold up requests and cut connections.

It puts its own port in the broker's answers, so a client that starts here makes every connection through it.
"""

import socket
import struct
import threading
from contextlib import contextmanager, suppress

PRODUCE, FETCH, METADATA, OFFSET_FETCH, FIND_COORDINATOR, CREATE_TOPICS, END_TXN = 0, 1, 3, 9, 10, 19, 26


class Link:
    """One client's connection, and the one to the broker that carries it on."""

    def __init__(self, client, broker):
        self.client, self.broker = client, broker
        self.loses_answers = False

    def cut(self):
        hang_up(self.client)


def lose_request(link):
    raise ConnectionResetError


def lose_answer(link):
    link.loses_answers = True


def hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def api_of(request):
    return int.from_bytes(request[4:6])


def frames(connection):
    with connection.makefile("rb") as stream:
        while len(size := stream.read(4)) == 4:
            yield size + stream.read(int.from_bytes(size))


class Proxy:
    def __init__(self, broker_address):
        host, port = broker_address.rsplit(":", 1)
        self._broker = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        own_port = self._listener.getsockname()[1]
        self._rename = [host.encode() + struct.pack(">i", number) for number in (int(port), own_port)]
        self._rules = {}
        self.address = f"127.0.0.1:{own_port}"
        self.env = {"ITEMFOLD_BOOTSTRAP_SERVERS": self.address}
        self.fetched_bytes = 0

    @contextmanager
    def intercepting(self, api, rule):
        """Call `rule(link, request)` before each such request is passed on. It may block."""
        self._rules[api] = rule
        try:
            yield
        finally:
            del self._rules[api]

    @contextmanager
    def holding(self, api, containing=b""):
        """Hold up these requests until the block ends. Gives the list of those held so far."""
        held, released = [], threading.Event()

        def hold(_, request):
            if containing in request:
                held.append(request)
                released.wait()

        try:
            with self.intercepting(api, hold):
                yield held
        finally:
            released.set()

    @contextmanager
    def once(self, api, action):
        """Call `action(link)` before the next such request is passed on. Gives an event that says it has come."""
        first, struck = threading.Lock(), threading.Event()

        def rule(link, _):
            if first.acquire(blocking=False):
                struck.set()
                action(link)

        with self.intercepting(api, rule):
            yield struck

    def deliver(self, request):
        """Send a request that was kept back, and return the broker's answer."""
        with socket.create_connection(self._broker, 60) as broker:
            broker.sendall(request)
            return next(frames(broker))

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=self._listener.accept()[:1], daemon=True).start()

    def _relay(self, client):
        with client, suppress(OSError), socket.create_connection(self._broker) as broker:
            for connection in (client, broker):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link, asked = Link(client, broker), {}
            answers = threading.Thread(target=self._relay_answers, args=(link, asked), daemon=True)
            answers.start()
            with suppress(OSError):
                for request in frames(client):
                    api = asked[request[8:12]] = api_of(request)
                    if rule := self._rules.get(api):
                        rule(link, request)
                    broker.sendall(request)
            with suppress(OSError):
                broker.shutdown(socket.SHUT_WR)
            answers.join()

    def _relay_answers(self, link, asked):
        with suppress(OSError):
            for answer in frames(link.broker):
                api = asked.pop(answer[4:8], None)
                if link.loses_answers:
                    break
                if api in (METADATA, FIND_COORDINATOR):
                    answer = answer.replace(*self._rename)
                self.fetched_bytes += len(answer) * (api == FETCH)
                link.client.sendall(answer)
        link.cut()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        hang_up(self._listener)
        self._listener.close()
