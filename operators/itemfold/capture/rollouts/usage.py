"""What a rollout is billed: each response's usage, once, and the service tier of its turn."""

from pathlib import Path

from itemfold.capture.catalogue import catalogue_in
from itemfold.wire.codex.rollouts import Header, SettingsApplied, TokenInfo
from itemfold.wire.events import Usage


class UsageCounter:
    """Tells a `token_count` that reports a response from one that only restates a running total.

    Codex restates its total whenever a rate limit changes. A file can have several totals: each server that writes it
    keeps its own, and a revert goes back to an earlier one. So a total that has been seen counts again only if the
    model has said something that no count has covered. Newer servers also write a record for each response, which wins.
    """

    def __init__(self, *, has_earlier_total: bool) -> None:
        self._has_earlier_total = self._may_restate_earlier = has_earlier_total
        self._totals: set[int] = set()
        self._latest: tuple[int, int] | None = None
        self._in_this_turn: set[tuple[int, int]] = set()
        self._recorded: Usage | None = None
        self._turn_has_records = self._has_uncounted_items = False
        self._in_doubt: Usage | None = None

    def start_turn(self) -> None:
        self._in_this_turn, self._in_doubt = set(), None
        self._turn_has_records = self._has_uncounted_items = False

    def note_revert(self) -> None:
        """Note that the total has gone back, perhaps to one that only a parent's file has."""
        self._may_restate_earlier = self._has_earlier_total

    def note_model_item(self) -> None:
        self._has_uncounted_items = True

    def note_record(self, usage: Usage) -> None:
        self._recorded, self._turn_has_records, self._has_uncounted_items = usage, True, False

    def count(self, info: TokenInfo) -> Usage | None:
        """Return the usage of a response that nothing has reported yet."""
        total, last = info.total_token_usage.total_tokens, info.last_token_usage
        is_known, self._may_restate_earlier = total in self._totals or self._may_restate_earlier, False
        if not last.input_tokens + last.output_tokens:  # An estimate of the context.
            self._totals.add(total)
            return None
        key = total, last.total_tokens
        is_new = not is_known or (self._has_uncounted_items and key not in self._in_this_turn)
        is_latest, is_recorded = key == self._latest, self._turn_has_records or last == self._recorded
        self._totals.add(total)
        self._in_this_turn.add(key)
        self._latest, self._recorded = key, None
        if not is_new or is_recorded:
            return None
        self._has_uncounted_items, self._in_doubt = False, last if is_latest else None
        return None if is_latest else last

    def complete_turn(self) -> Usage | None:
        """Return a count that equalled the one before it, if the turn's success shows that it was a response too."""
        usage, self._in_doubt = self._in_doubt, None
        return usage


class TierTracker:
    """Tracks a thread's tier. A turn keeps the one that is set by the time of its first request."""

    def __init__(self, header: Header) -> None:
        self._header = header
        self.home: Path | None = None
        self._setting: str | None = None
        self._of_turn: str | None = None
        self._is_fixed = self._is_inherited = False

    def note_setting(self, applied: SettingsApplied) -> None:
        if self._header.spawned_by or not (self._is_inherited or applied.thread_id not in (None, self._header.id)):
            self._setting = applied.thread_settings.service_tier
            self._of_turn = self._of_turn if self._is_fixed else self._setting

    def start_turn(self, *, is_inherited: bool) -> None:
        # A fork's file may repeat its parent's settings, but a fork does not take the tier.
        self._is_inherited = is_inherited
        if is_inherited and not self._header.spawned_by:
            self._setting = None
        self._of_turn, self._is_fixed = self._setting, False

    def note_request(self) -> None:
        self._is_fixed = True

    def end_turn(self) -> None:
        self._is_inherited = False

    def sent_for(self, model: str | None) -> str | None:
        """Return the turn's tier, unless the home's model list shows that Codex left it out."""
        tier = self._of_turn
        catalogue = catalogue_in(self.home) if tier and self.home else None
        if model and catalogue and catalogue.speaks_for(model, self._header.cli_version):
            return tier if tier in catalogue.tiers_of(model) else None
        return tier
