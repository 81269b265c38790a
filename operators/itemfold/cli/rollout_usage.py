"""Counts the usage in rollouts straight from the reader's responses, which is several times quicker than folding.

A session with anything out of the ordinary is folded instead, so that the core alone has the rules for such cases.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from msgspec.structs import astuple

from itemfold.analytics.headings import Headings, note_item
from itemfold.analytics.table_buffer import Row
from itemfold.analytics.usage import UsageRecord, usage_in_events
from itemfold.capture.lines import open_binary
from itemfold.capture.owners import Owner
from itemfold.capture.rollouts.families import Family, OwnerOptions
from itemfold.capture.rollouts.files import is_rollout_name
from itemfold.capture.rollouts.messages import RolloutMessage
from itemfold.capture.rollouts.names import name_message
from itemfold.capture.rollouts.reader import RolloutReader
from itemfold.cli.ordering import by_session, rollouts_of
from itemfold.cli.outputs import EventFiles, Events
from itemfold.core.turn.responses import response_key
from itemfold.errors import ItemfoldError
from itemfold.wire.codex import methods
from itemfold.wire.events import Usage
from itemfold.wire.jsontext import decode_object, encode
from itemfold.wire.shapes import MAX_ID_LENGTH

_MOST_TOKENS = 2**40


class _NeedsFolding(Exception):
    """The session has several owners, two copies of a file, a damaged line, or an odd response."""


def usage_in_files(files: EventFiles, headings: Headings | None = None) -> list[UsageRecord]:
    """Collect the usage of each response, as a fold of the files would give it, and fill in any `headings`."""

    def in_events(events: Events) -> list[UsageRecord]:
        return usage_in_events((event for _, event in events), headings)

    sessions, others = by_session(files.inputs)
    if not all(is_rollout_name(path.name) for path in others):  # A recording can add to any session.
        return in_events(files.events())
    found = in_events(files.stored_events())
    for families in sessions.values():
        rollouts = rollouts_of(families)
        for rollout in rollouts:
            rollout.opener = files.progress.open
        try:
            records = list(_in_families(families))
            if headings:
                _note_heading(families, headings)
            found += records
        except (_NeedsFolding, ItemfoldError, OSError):
            found += in_events(files.fold([[rollout.path for rollout in rollouts]]))
    return found + in_events(files.fold([others]))


def _note_heading(families: list[Family], headings: Headings) -> None:
    """Read each family's first thread only as far as the session's folder and its first request."""
    owner, found = families[0].owner(OwnerOptions()), Row()
    for family in families:
        if named := name_message(family.root):
            found["name"] = decode_object(named)["params"]["threadName"]
        own = [replace(each, opener=open_binary) for each in family.rollouts if each.header.id == family.root.header.id]
        for message in RolloutReader(own).read(finish=True):
            if found.get("folder") and found.get("first_prompt"):
                break
            if message.method == methods.RAW_RESPONSE and not found.get("first_prompt"):
                raise _NeedsFolding  # Only the core can tell a request that reads like context.
            if isinstance(body := message.body, dict) and message.method == methods.RAW_ITEM:
                with suppress(ValueError, RecursionError):
                    note_item(found, decode_object(encode(body["params"]["item"])), False, str)
    headings.epoch(owner.session, "").update(found, labels=owner.labels)


def _in_families(families: list[Family]) -> Iterator[UsageRecord]:
    (owner, *others), rollouts = {family.owner(OwnerOptions()) for family in families}, rollouts_of(families)
    if others or len({rollout.key for rollout in rollouts}) < len(rollouts):
        raise _NeedsFolding
    for family in families:
        for message in RolloutReader(family.rollouts, with_items=False).read(finish=True):
            if isinstance(body := message.body, bytes):
                raise _NeedsFolding
            if body["method"] == methods.RAW_RESPONSE and (counts := body["params"]["usage"]):
                yield _record(owner, message, body["params"]["responseId"], counts.as_usage())


def _record(owner: Owner, message: RolloutMessage, response_id: str | None, usage: Usage) -> UsageRecord:
    at, counts = message.position, astuple(usage)
    if not (at and at.model and min(counts) >= 0 and max(counts) < _MOST_TOKENS):
        raise _NeedsFolding
    names = owner.session, message.thread, at.turn, at.model, at.service_tier or "", response_id or ""
    if max(map(len, names)) > MAX_ID_LENGTH:
        raise _NeedsFolding
    key = response_key(message.thread, at.turn, at.run, at.repeat, usage)
    return UsageRecord(key, owner.session, message.time_ms, at.model, at.service_tier, owner.labels, usage)
