"""The client's requests whose replies matter. Nothing else adds to them or takes from them."""

from collections.abc import Callable, Container
from enum import StrEnum

from itemfold.core.model.open_work import ClientRequest, push
from itemfold.wire.codex import methods

RequestKey = tuple[int | str | None, str | None]
"""A JSON-RPC id, and the connection on which it means something."""


class Ask(StrEnum):
    """What a client can ask for. The values are stored."""

    TURN = methods.START_TURN
    INJECTION = methods.INJECT
    FORK = methods.FORK
    REVERT = methods.REVERT
    ROLLBACK = methods.ROLLBACK
    SAMPLE = methods.SAMPLE


class PendingRequests:
    __slots__ = ("_requests",)

    def __init__(self, stored: list[ClientRequest]) -> None:
        self._requests = stored

    def add(self, request: ClientRequest) -> ClientRequest | None:
        """Return the oldest, if it had to make room."""
        self.note_id_in_use((request.rpc_id, request.connection), Ask(request.method))
        return push(self._requests, request)

    def note_id_in_use(self, key: RequestKey, ask: Ask) -> None:
        """Forget the requests that had this id.

        An id that comes again belongs to a new server. Only the parts of a split injection share one.
        """
        if key[0] is not None:
            self._forget(lambda r: (r.rpc_id, r.connection) == key and not (r.method == ask == Ask.INJECTION))

    def take_answered(self, key: RequestKey) -> ClientRequest | None:
        """Latest first: the parts of a split injection are undone in reverse."""
        return self._take(next((r for r in reversed(self._requests) if (r.rpc_id, r.connection) == key), None))

    def take_fork_of(self, thread: int) -> ClientRequest | None:
        return self._take(next((r for r in self._requests if r.method == Ask.FORK and r.thread == thread), None))

    def source_of_fork(self, connection: str | None) -> int | None:
        return next((r.thread for r in self._requests if r.method == Ask.FORK and r.connection == connection), None)

    def forget_fork(self, key: RequestKey) -> None:
        self._forget(lambda r: r.method == Ask.FORK and (r.rpc_id, r.connection) == key)

    def forget_connection(self, connection: str | None) -> None:
        self._forget(lambda r: r.connection == connection)

    def forget(self, asks: Container[str], of_thread: Callable[[int], bool]) -> None:
        self._forget(lambda r: r.method in asks and of_thread(r.thread))

    def _take(self, request: ClientRequest | None) -> ClientRequest | None:
        if request:
            self._requests.remove(request)
        return request

    def _forget(self, is_over: Callable[[ClientRequest], bool]) -> None:
        if self._requests:
            self._requests[:] = [request for request in self._requests if not is_over(request)]
