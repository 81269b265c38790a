"""`itemfold fold` as a process, with its output checked."""

import tempfile
from collections import Counter
from pathlib import Path

from tests.bench.contenders import event_type, verify_itemfold
from tests.bench.meter import cost_of
from tests.support.deployment import ITEMFOLD


def fold(path):
    """What it cost, and how many events of each type came out."""
    with tempfile.TemporaryDirectory(dir=path.parent) as out:
        cost = cost_of([ITEMFOLD, "fold", path, "--out", out, "--json"])
        types = Counter()
        for output in Path(out).glob("*.jsonl"):
            with output.open("rb") as events:
                types.update(map(event_type, events))
    return cost, types


def cost_of_fold(path, counts):
    cost, types = fold(path)
    verify_itemfold(types, counts)
    return cost
