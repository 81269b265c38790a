"""Finds the owner of each of a server's messages."""

from itemfold.capture.owners import Owner
from itemfold.capture.registry import Registry
from itemfold.capture.traffic import Request, Selected
from itemfold.wire.codex import methods

MAX_HELD = 1000

Placed = list[tuple[Owner, Selected]]


class ThreadSessions:
    """Gives each message its thread's owner.

    A sub-agent can send messages before its parent names it. The header of its rollout then shows its parent. With no
    rollout, its messages are held until the parent names it. If the server has only the tap's default owner, they go
    to that owner at once.
    """

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._guesses: dict[str, Owner] = {}
        """The likely owners of threads that nothing has introduced. They are never saved, and a known owner wins."""
        self._in_turn: dict[str, Owner] = {}
        self._held: dict[str, list[Selected]] = {}
        self._latest = registry.new_owner("")
        self._is_shared = False

    def owner_of(self, thread: str) -> Owner | None:
        return self._registry.owner_of(thread) or self._guesses.get(thread)

    def guessed_for(self, owner: Owner) -> set[str]:
        return {thread for thread in self._guesses if owner.shares_session_with(self.owner_of(thread) or owner)}

    def place(self, message: Selected, open_requests: list[Request]) -> Placed:
        """Return the messages that can be published now, with their owners."""
        thread, registry, binding = message.thread, self._registry, any(each.binding for each in open_requests)
        self._is_shared |= binding
        if thread is None:
            # It is a marker of a loss, which could belong to any running turn.
            return [(owner, message) for owner in dict.fromkeys(self._in_turn.values()) or [self._latest]]
        if message.announced:
            self._introduce(thread, message, binding)
        elif not (self.owner_of(thread) or registry.look_up(thread, recent=thread in self._held)):
            if message.method == methods.THREAD_NAMED:  # A thread can be renamed while no server has it loaded.
                return []
            self._guess(thread, message, bool(open_requests))
        if self.owner_of(thread) is None:
            self._held.setdefault(thread, []).append(message)
            return []
        earlier = self._held.pop(thread, [])
        # An announcement goes first: it tells the operator which timeline the rest belong to.
        return self._release(thread, [message, *earlier] if message.announced else [*earlier, message])

    def _introduce(self, thread: str, message: Selected, binding: bool) -> None:
        registry, is_reply = self._registry, message.method is None
        parent = message.parent if message.source in (None, thread) else message.source
        if not (registry.owner_of(thread) or (parent and registry.look_up(parent))) and binding and not is_reply:
            return  # The reply will say whose it is.
        registry.add(thread, parent, message.binding)
        if (message.opening is None or message.opening.path is not None) if is_reply else message.is_sub_agent:
            registry.remember(thread)

    def _guess(self, thread: str, message: Selected, opening: bool) -> None:
        own, known = self._registry.new_owner(thread), self._registry.all_owners()
        has_waited = message.method == methods.TURN_COMPLETED or len(self._held.get(thread, ())) >= MAX_HELD
        only = next(iter(known), own)
        is_unbound = not self._is_shared and len(known) <= 1 and only == self._registry.new_owner(only.session)
        if message.direction == "client" or (is_unbound and only == own):
            self._guesses[thread] = own
        elif is_unbound and not opening:
            self._guesses[thread] = only
        elif has_waited:
            self._give_up(thread)

    def _give_up(self, thread: str) -> None:
        self._guesses[thread] = Owner(thread, self._registry.new_owner(thread).pairs)

    def release_all(self) -> Placed:
        """Give up waiting: each thread still held becomes a session of its own."""
        placed: Placed = []
        while self._held:
            thread = next(iter(self._held))
            self._give_up(thread)
            placed += self._release(thread, self._held.pop(thread))
        return placed

    def _release(self, thread: str, messages: list[Selected]) -> Placed:
        owner = self.owner_of(thread)
        assert owner is not None
        self._latest = owner
        placed: Placed = []
        for message in messages:
            placed.append((owner, message))
            if message.method == methods.TURN_STARTED:
                self._in_turn[thread] = owner
            elif message.method in (methods.TURN_COMPLETED, methods.THREAD_CLOSED):
                self._in_turn.pop(thread, None)
            for child in message.children:
                self._adopt(child, thread, owner)
                if child in self._held and self.owner_of(child):
                    placed += self._release(child, self._held.pop(child))
        return placed

    def _adopt(self, child: str, parent: str, owner: Owner) -> None:
        """Give a sub-agent its parent's owner, unless it has one. A model can name any thread, even another's."""
        registry = self._registry
        if self.owner_of(child) not in (None, owner) or registry.look_up(child):
            return
        if not registry.owner_of(parent):
            self._guesses[child] = owner
        elif not registry.is_in_the_home(child):
            registry.add(child, parent)
            registry.remember(child)
