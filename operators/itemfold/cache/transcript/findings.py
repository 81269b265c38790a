"""Finds what is wrong with a timeline's history: why it is incomplete, and which items its repairs change."""

from collections import defaultdict
from typing import NamedTuple

from itemfold.cache.history import CacheReason, Histories, HistoryVerdict, Reason, verdict_of
from itemfold.cache.repairs import RULES, RepairReason
from itemfold.cache.scope import NotFound


class Findings(NamedTuple):
    verdict: HistoryVerdict | None
    reasons: list[Reason]
    incomplete: set[Reason]
    repairs: dict[str, list[str]]
    """By the public id of the call, or of any other item."""


NO_FINDINGS = Findings(None, [], set(), {})


def findings_of(
    histories: Histories, session: str, timeline: str, caller_reasons: list[CacheReason], whole_blobs: set[str]
) -> Findings:
    try:
        entries, incomplete = histories.skeleton(session, timeline, caller_reasons, whole_blobs)
    except NotFound:
        return NO_FINDINGS
    repairs, applied = defaultdict[str, list[str]](list), list[RepairReason]()
    before = {id(entry): (entry, entry.item.copy()) for entry in entries}
    for reason, rule in RULES.items():
        if rule(entries):
            applied.append(reason)
            after = {id(entry): (entry, entry.item.copy()) for entry in entries}
            changed = (
                (before.get(key) or after[key])[0] for key in before | after if before.get(key) != after.get(key)
            )
            for name in {entry.call or entry.public_id or "" for entry in changed}:
                repairs[name].append(reason)
            before = after
    return Findings(*verdict_of(incomplete, applied), incomplete, dict(repairs))
