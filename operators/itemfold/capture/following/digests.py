"""Turning a rollout's messages into what is published, with a digest of all that has been."""

from collections import defaultdict
from contextlib import suppress

from itemfold.capture.markers import loss_marker, too_large_marker
from itemfold.capture.rollouts.messages import RolloutMessage
from itemfold.capture.sent import CONTENT, OpenSince, SentMark, ends_a_turn_for_good, fingerprint
from itemfold.capture.traffic import Selected
from itemfold.wire.codex import methods
from itemfold.wire.codex.rollouts import UNREADABLE


class Digests:
    """The running digest of each thread whose messages have gone through `select`."""

    def __init__(self, since: OpenSince | None = None) -> None:
        self._since = since or OpenSince()
        self._digests: dict[str, int] = defaultdict(int)

    def select(self, message: RolloutMessage, limit: int) -> Selected | None:
        """Return what to publish of a message. The end of a turn carries the mark of all that came before it."""
        thread, method = message.thread, message.method
        # A line that cannot be read may hold configuration, so none of it leaves the machine.
        if message.loses_item:
            marker = loss_marker(thread, "unreadable in its rollout")
            if message.defect and message.defect.reason == "too_large":
                marker = too_large_marker(marker, message.defect.size)
            return Selected("server", marker, methods.RAW_ITEM, thread)
        if isinstance(message.body, bytes):
            return None
        selected = Selected(message.direction, message.encoded(limit), method, thread)
        with suppress(*UNREADABLE):
            if method in CONTENT:
                self._digests[thread] ^= fingerprint(selected.value)
            elif method == methods.TURN_COMPLETED and ends_a_turn_for_good(selected.value):
                selected.mark = SentMark(self._digests[thread], self._since)
        return selected
