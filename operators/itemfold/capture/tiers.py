"""Telling a session which service tiers its models have, so that it is billed for no other."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.json import encode

from itemfold.capture.catalogue import Catalogue, catalogue_in
from itemfold.capture.owners import Owner
from itemfold.capture.traffic import Selected
from itemfold.wire.codex import methods, views

_STANDARD = (None, "default")
_MAX_MODELS = 256
_CHOOSING = (methods.START_TURN, methods.SAMPLE, methods.SETTINGS_UPDATED, methods.THREAD_STARTED)


class _Choice(Struct, rename="camel"):
    """A model and a tier, at any of the depths at which a published message can name them."""

    model: str | None = None
    service_tier: str | None = None
    service_tier_for_turn: str | None = None
    params: "_Choice | None" = None
    result: "_Choice | None" = None
    thread: "_Choice | None" = None
    item: "_Choice | None" = None
    thread_settings: "_Choice | None" = None
    collaboration_mode: "_Choice | None" = None
    settings: "_Choice | None" = None

    def flattened(self) -> list["_Choice"]:
        inner = self.params, self.result, self.thread, self.item, self.thread_settings, self.collaboration_mode
        return [self, *(each for part in (*inner, self.settings) if part for each in part.flattened())]


class Tiers:
    def __init__(self) -> None:
        self._models: defaultdict[Owner, set[str]] = defaultdict(set)
        self._settings: dict[str, tuple[str | None, str | None]] = {}
        """Each thread's model and tier."""
        self._with_tier: set[Owner] = set()
        self._told: set[Owner] = set()
        self._home: Path | None = None
        self._version: str | None = None
        self._saved: Catalogue | None = None

    @property
    def is_in_play(self) -> bool:
        return bool(self._with_tier)

    def note_server(self, home: Path, version: str | None, catalogue: Catalogue | None) -> None:
        self._home, self._version = home, version
        if catalogue and catalogue is not self._saved:
            self._saved = catalogue
            self._told.clear()
            catalogue.save(home)

    def note(self, owner: Owner, message: Selected) -> None:
        """Note the models and tiers that a message brings into play."""
        if not (
            message.thread and (message.announced or message.method in _CHOOSING or message.view == views.SUB_AGENT)
        ):
            return
        choices: list[_Choice] = []
        with suppress(ValueError, RecursionError):
            choices = msgspec.json.decode(message.value, type=_Choice).flattened()
        models = [choice.model for choice in choices if choice.model]
        tier = next((choice.service_tier for choice in choices if choice.service_tier), None)
        known_model, known_tier = self._settings.get(message.thread, (None, None))
        if message.method in (None, methods.SETTINGS_UPDATED, methods.START_TURN):
            kept = known_tier if message.method == methods.START_TURN else None
            self._settings[message.thread] = models[-1] if models else known_model, tier or kept
        self._models[owner].update(filter(None, [*models, known_model]))
        if any(each not in _STANDARD for each in (tier, known_tier, *(c.service_tier_for_turn for c in choices))):
            self._with_tier.add(owner)
        self._told.discard(owner)  # Said again with each turn, as the session may have expired.

    def news(self, owner: Owner, thread: str, catalogue: Catalogue | None) -> Selected | None:
        """Return the message that the owner's session needs now, if it needs one."""
        if owner not in self._with_tier or owner in self._told:
            return None
        if not (catalogue := catalogue or (catalogue_in(self._home) if self._home else None)):
            return None
        self._told.add(owner)
        names = sorted(self._models[owner])[:_MAX_MODELS]
        models = {name: catalogue.tiers_of(name) for name in names if catalogue.speaks_for(name, self._version)}
        return _notification(methods.SERVICE_TIERS, thread, models=models)

    def settings_of(self, thread: str) -> Selected | None:
        """Return the message that gives a thread's model and tier to a session that has forgotten them."""
        model, tier = self._settings.get(thread, (None, None))
        settings = {"model": model, "serviceTier": tier}
        return _notification(methods.SETTINGS_UPDATED, thread, threadSettings=settings) if model else None


def _notification(method: str, thread: str, **params: object) -> Selected:
    return Selected("server", encode({"method": method, "params": {"threadId": thread, **params}}), method, thread)
