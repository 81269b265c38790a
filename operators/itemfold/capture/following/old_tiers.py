"""The service tier that a rollout's turn ran at."""

from pathlib import Path

from itemfold.capture.catalogue import catalogue_in
from itemfold.capture.rollouts.entries import Header, SettingsApplied


class TierLines:
    """A turn keeps the tier that was set when it began. A thread's first turn writes that just ahead of its prompt."""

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
        """A fork's file may repeat its parent's settings, but a fork does not take the tier."""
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
