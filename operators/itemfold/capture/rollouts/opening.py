"""How a thread begins: as a fork, as a sub-agent with its parent's items, or on its own."""

from msgspec import Raw

from itemfold.capture.rollouts.lineage import Lineage
from itemfold.capture.rollouts.messages import Outbox
from itemfold.wire.codex import methods
from itemfold.wire.codex.rollouts import Header
from itemfold.wire.positions import RolloutPosition

OUTSIDE_ANY_TURN = f"{methods.REPLAY_TURN_PREFIX}0"


class ThreadOpening:
    """Announces a thread at its first line of its own. Until then, its file is a copy of its parent's."""

    def __init__(self, header: Header, lineage: Lineage, out: Outbox) -> None:
        self._header, self._lineage, self._out = header, lineage, out
        self.is_announced = False
        self.model: str | None = None
        """The one that the file has named last."""
        self.inherits = bool(header.spawned_by and header.forked_from_id and not header.is_helper)
        self.inherited: list[tuple[Raw, str | None, bool]] = []
        """The parent's items that a sub-agent begins with, each with its turn and whether it was typed."""

    def announce(self) -> None:
        """Start the thread, as a fork or a sub-agent if its parent is known."""
        if self.is_announced:
            return
        self.is_announced, lineage, thread = True, self._lineage, {"id": self._header.id, "model": self.model}
        inherited = [turn for turn in lineage.standing if turn.thread != self._header.id]
        if fork := lineage.fork_request(inherited):
            params, items = fork
            cut = RolloutPosition(by="backfill", after=inherited[-1].id if inherited else None, after_items=items)
            self._out.request(methods.FORK, cut, **params)
            thread["forkedFromId"] = params["threadId"]
        elif lineage.parent:
            thread |= {"parentThreadId": self._header.spawned_by, **self._header.agent()}
        at = RolloutPosition(by="backfill", review=lineage.review_id, inherited=lineage.lacks_parent)
        self._out.send({"method": methods.THREAD_STARTED, "params": {"thread": thread}}, at)

    def send_inherited(self) -> None:
        """Send the parent's items as the sub-agent's opening, as if they had been injected."""
        for item, _, typed in self.inherited:
            at = self._lineage.position(self._lineage.opening, typed=typed)
            self._out.notify(methods.RAW_ITEM, at, turnId=OUTSIDE_ANY_TURN, item=item)
            self._lineage.opening.item_ordinals.append(0)
        self.inherited.clear()
