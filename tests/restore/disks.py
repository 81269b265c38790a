"""Real servers that each have a disk of their own, and restore from one recording."""

from itemfold.capture.publisher import Publisher
from tests.capture.oracle import Folded, text_of
from tests.support.appserver import NEWEST, AppServer
from tests.support.deployment import ITEMFOLD


class Disks:
    def __init__(self, folder, model):
        self.folder, self.model, self.out = folder, model, folder / "out.jsonl"

    def server(self, name, *, restores=True, raw=True):
        tap = ITEMFOLD, "tap", "--session", "s", "--out", self.out, *["--restore-from", self.out] * restores, "--"
        return AppServer(self.folder / name, self.model, NEWEST, wrapper=tap, raw=raw)

    def close_session(self):
        with Publisher(self.out) as publisher:
            publisher.session_closed("s")

    def said(self, *homes, **branch):
        folded = Folded(self.out, *homes)
        history = folded.served(folded.branch(**branch) if branch else "main")
        assert history["verdict"] != "incomplete"
        return [text_of(item) for item in history["items"] if item.get("role") == "user"]
